"""Score a run on new rows, and say why it does worse there."""
