"""One run: train, resume, final and predict, and the folder they share."""
