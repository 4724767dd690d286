"""A baseline and arms that each change it, over the same seeds and the same rows."""
