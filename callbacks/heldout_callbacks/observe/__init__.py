"""What is seen of a run: torch's hooks and operations, and Lightning's names for the phases.

`callback` follows Lightning's Trainer, and `patches`, `loop` and `loop_run` follow any other loop.
Both hand a `watcher` the events that `run` defines, and it tells the checks. For a few steps the
`tracer` records a `trace`, and the `sandbox` can run such a step again from a `snapshot`.
"""
