"""Fitting: the Trainer, its devices and processes, and a stop at any step."""
