"""Assigning rows to splits, and keeping them there."""
