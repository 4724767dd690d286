"""`heldout tune`. Start with run.py."""
