"""Runs a LightningModule's evaluation hooks again on a few batches, to test its scores."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heldout_callbacks.observe.batches import batch_rows, leaves, map_tensors
from heldout_callbacks.observe.callback import call_hook
from heldout_callbacks.observe.lightning_state import logged
from heldout_callbacks.observe.run import RunView, Step
from heldout_callbacks.observe.sandbox import CannotExperiment, Sandbox
from heldout_callbacks.observe.snapshot import SavedState
from heldout_callbacks.selection import metric_names
from heldout_callbacks.selection.monitors import is_selecting, monitors

Scores = dict[str, float]  # by the name given to `self.log`
# The rounding of a sum in another order stays well below these, in full and in half precision.
TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-2


class Replay:
    """Reruns an evaluation that has just ended. `original` holds its scores on `batches` unchanged.

    Each call of `scores` begins from `start`, the module's state as the real pass began.
    """

    def __init__(self, run: RunView, step: Step, start: SavedState, batches: list[Any]) -> None:
        self._run, self._start, self._sandbox = run, start, Sandbox(run, step)
        assert step.trace is not None  # or the sandbox would have refused
        self._stage = "test" if run.trainer.testing else "validation"
        self._tolerance = HALF_TOLERANCE if "16" in str(run.trainer.precision) else TOLERANCE
        keys = {m.key for m in monitors(run.trainer)} if is_selecting(run.trainer) else set()
        entries = [entry for entry in logged(run.trainer) if entry.loop != "training"]
        self.monitored = {entry.name for entry in entries if entry.keys & keys}
        self.trace, self.batches = step.trace, batches
        self.original = self.scores(batches)

    def is_score(self, name: str) -> bool:
        """Whether it is surely a score, and no count or timing."""
        return name in self.monitored or metric_names.direction(name) is not None

    def scores(
        self,
        batches: Sequence[Any],
        arrange: Callable[[], None] | None = None,
        same_draws: bool = True,
    ) -> Scores:
        """What the module logs for a pass over these batches, reduced as Lightning would."""

        def begin() -> None:
            self._start.restore()
            if arrange:
                arrange()

        copies = [map_tensors(torch.clone, batch) for batch in batches]
        return self._sandbox.call(lambda: self._evaluate(copies), begin, same_draws)

    def differing(self, ours: Scores, theirs: Scores) -> list[str]:
        """The names of the scores that are finite in both, and differ by more than rounding."""
        return [
            name
            for name, value in ours.items()
            if math.isfinite(value) and math.isfinite(theirs.get(name, math.nan))
            if not math.isclose(value, theirs[name], rel_tol=self._tolerance, abs_tol=1e-6)
        ]

    def _evaluate(self, batches: list[Any]) -> Scores:
        run, stage, calls = self._run, self._stage, self._sandbox.logged
        series: dict[str, list[tuple[float, int]]] = defaultdict(list)  # values and their weights
        metrics = {}

        def collect(rows: int) -> None:
            for name, value, options in calls:
                is_mean = options.get("reduce_fx", "mean") in ("mean", torch.mean)
                if hasattr(value, "compute"):
                    metrics[name] = value
                elif is_mean and options.get("on_epoch") is not False:
                    series[name].append((float(value), options.get("batch_size") or rows))
            calls.clear()

        for index, batch in enumerate(batches):
            call_hook(run, f"on_{stage}_batch_start", batch, index, 0)
            output = call_hook(run, f"{stage}_step", batch, index, 0)
            call_hook(run, f"on_{stage}_batch_end", output, batch, index, 0)
            collect(batch_rows(batch))
        getattr(run.model, f"on_{stage}_epoch_end")()
        collect(1)
        found = {name: float(metric.compute()) for name, metric in metrics.items()}
        for name, pairs in series.items():
            found[name] = sum(v * weight for v, weight in pairs) / sum(w for _, w in pairs)
        return found


def regrouped(first: Any, second: Any) -> list[Any]:
    """The same rows in other batches: with their halves exchanged, or else each cut in two."""
    rows = batch_rows(first)
    shapes = [[tuple(part.shape) for _, part in leaves(batch)] for batch in (first, second)]
    _require_rows(first)
    _require_rows(second)
    halves = slice(rows // 2), slice(rows // 2, None)
    if shapes[0] == shapes[1]:
        return [
            map_tensors(lambda a, b, h=h: torch.cat([a[h], b[h]]), first, second) for h in halves
        ]
    return [_cut(batch, half) for batch in (first, second) for half in (0, 1)]


def mismatched(batch: Any, inputs: set[str], shift: int) -> Any:
    """The batch with its `inputs` rolled by `shift` rows, so that they meet the wrong targets."""
    _require_rows(batch)
    moving = {id(part) for name, part in leaves(batch, tensors_only=True) if name in inputs}
    return map_tensors(lambda part: part.roll(shift, 0) if id(part) in moving else part, batch)


def _cut(batch: Any, half: int) -> Any:
    return map_tensors(lambda part: part.tensor_split(2)[half], batch)


def _require_rows(batch: Any) -> None:
    reached: list[Tensor] = []
    map_tensors(reached.append, batch)
    lengths = {len(part) if part.ndim else 0 for part in reached}
    if len(reached) != len(list(leaves(batch))) or len(lengths) != 1 or min(lengths) < 2:
        raise CannotExperiment("a batch is not made of tensors with a row for each example")
