"""The guards on published Lightning libraries: a short program on each, healthy and with faults."""
