"""From a source to batches: read, split, fit the preprocessing, encode."""
