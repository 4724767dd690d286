"""`heldout compare`. Start with run.py."""
