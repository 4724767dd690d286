"""What a run folder holds, and how each part is written and read."""
