"""Observes a run through the hooks of torch and Lightning, on behalf of the checks.

`callback` follows Lightning's Trainer, and `patches`, `loop` and `loop_run` follow any other loop.
Both hand a `watcher` the events that `run` defines, and it tells the checks. For a few steps the
`tracer` records a `trace`, and the `sandbox` can run such a step again from a `snapshot`.
"""
