"""What is wrong with the data and its split, found before training."""
