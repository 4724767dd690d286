"""`heldout audit`. Start with run.py."""
