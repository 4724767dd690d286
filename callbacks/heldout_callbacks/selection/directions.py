"""Whether each monitor seeks the better value of its key.

The evidence is the metric object's `higher_is_better`, or else the key's name. Where the name is
silent or disagrees with the monitor, the score is measured with inputs and targets mismatched,
which must make it worse.
"""

import math
import statistics

from heldout_callbacks.findings import Reporter, Severity
from heldout_callbacks.leakage.usage import usage_of
from heldout_callbacks.observe.batches import batch_rows
from heldout_callbacks.observe.lightning_state import logged
from heldout_callbacks.observe.run import RunView
from heldout_callbacks.selection import metric_names
from heldout_callbacks.selection.monitors import Monitor, monitors, scores, wrong_direction
from heldout_callbacks.selection.replay import Replay, Scores, mismatched

MISMATCHES = 8
# How many of their standard deviations the true score must lie from the mismatched ones. By
# Student's t, a model that only guesses passes these about 1 time in 20, and 1 in 300.
WITH_THE_NAME, ALONE = 2, 4


class Directions:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._seen: list[Monitor] = []
        self._first: Scores = {}
        self.undecided: list[Monitor] = []

    def read(self, run: RunView) -> None:
        """Take in the latest scores, and judge each monitor whose key has appeared."""
        waiting = [m for m in monitors(run.trainer) if m not in self._seen and run.stage == "fit"]
        if not waiting and not self.undecided:
            return
        values = scores(run.trainer)
        self._first = values | self._first
        if run.trainer.sanity_checking:
            return
        for monitor in waiting:
            if monitor.key in values and monitor.owner.mode is not None:
                self._seen.append(monitor)
                self._judge_declared(run, monitor)
        for monitor in list(self.undecided):
            named = metric_names.direction(monitor.key)
            first, value = self._first[monitor.key], values.get(monitor.key, math.nan)
            borne_out = value > first if named == "max" else value < first
            # Below zero, it may be a score that was negated under its old name.
            if named and borne_out and min(first, value) >= 0:
                evidence = f"its name suggests so, and it went from {first:.3g} to {value:.3g}"
                self._decide(monitor, named, evidence)

    def _judge_declared(self, run: RunView, monitor: Monitor) -> None:
        own = (entry.metric for entry in logged(run.trainer) if monitor.key in entry.keys)
        metric = next((metric for metric in own if metric is not None), None)
        declared = None if metric is None else metric_names.declared_direction(metric)
        if declared or metric_names.direction(monitor.key) != monitor.owner.mode:
            self.undecided.append(monitor)
        if declared:
            self._decide(monitor, declared, f"it is a {type(metric).__name__}", "error")

    def measure(self, run: RunView, replay: Replay) -> None:
        """Judge the undecided monitors by their scores on mismatched targets."""
        names = {key: entry.name for entry in logged(run.trainer) for key in entry.keys}
        batches, true = replay.batches, replay.original
        waiting = [monitor for monitor in self.undecided if names.get(monitor.key) in true]
        if not waiting:
            return
        inputs, rows = usage_of(replay.trace).inputs, min(map(batch_rows, batches))
        shifts = sorted({1 + n * (rows - 2) // (MISMATCHES - 1) for n in range(MISMATCHES)})
        if len(shifts) < MISMATCHES:
            return
        trials = [
            replay.scores([mismatched(b, inputs, shift) for b in batches]) for shift in shifts
        ]
        for monitor in waiting:
            name = names[monitor.key]
            values = [trial.get(name, math.nan) for trial in trials]
            if not all(map(math.isfinite, values)):
                continue
            chance, spread = statistics.mean(values), statistics.stdev(values)
            better = "max" if true[name] > chance else "min"
            needed = WITH_THE_NAME if better == metric_names.direction(monitor.key) else ALONE
            differs = replay.differing({name: true[name]}, {name: chance})
            if differs and abs(true[name] - chance) > needed * spread:
                evidence = f"it is {true[name]:.3g}, and {chance:.3g} with the targets mismatched"
                self._decide(monitor, better, evidence)

    def conclude(self, run: RunView) -> None:
        self.read(run)
        for monitor in list(self.undecided):
            named = metric_names.direction(monitor.key)
            if named:
                evidence = "so its name suggests, though its values have not shown it"
                self._decide(monitor, named, evidence, "note")
            else:
                reason = f"nothing showed which way {monitor.key} improves"
                self._reporter.skip("monitor-wrong-direction", reason)

    def _decide(
        self, monitor: Monitor, better: str, evidence: str, severity: Severity = "warning"
    ) -> None:
        self.undecided.remove(monitor)
        if better != monitor.owner.mode:
            found = wrong_direction(monitor.who, monitor.key, better, evidence, severity)
            self._reporter.report(found)
