"""What a run adds to a fit: matched scores, the objective and checkpoints."""
