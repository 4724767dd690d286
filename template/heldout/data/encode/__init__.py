"""One class for each modality: how its sources are read, and how its rows become tensors."""
