"""Where the runs of a study, a search or a diagnosis are trained: here, or on a cluster."""
