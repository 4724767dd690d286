"""A PyTorch Lightning template whose validation scores you can believe."""
