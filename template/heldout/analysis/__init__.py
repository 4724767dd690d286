"""Questions answered with many runs or none: audit, study, diagnose, compare."""
