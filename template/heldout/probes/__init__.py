"""Measurements on the data that `train`, `audit`, `diagnose` and `evaluate` share."""
