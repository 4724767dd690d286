"""`heldout diagnose`. Start with run.py."""
