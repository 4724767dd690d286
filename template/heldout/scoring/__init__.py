"""Scores: metrics, per-row results, intervals, the threshold and the evaluation loop."""
