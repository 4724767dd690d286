"""Are held-out rows really held out, and like the training rows?

The `find_*` functions take arrays and return findings. `LeakageCheck` applies them to batches.
"""
