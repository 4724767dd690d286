"""`heldout evaluate`. Start with run.py."""
