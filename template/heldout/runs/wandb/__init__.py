"""What heldout sends to Weights & Biases. Runs reach it through runs/tracking.py."""
