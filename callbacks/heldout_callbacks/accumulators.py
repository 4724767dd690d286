"""Finds what collects scores over a pass, and was not empty when the pass began."""

from collections.abc import Iterator
from itertools import permutations

from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import MaxMetric, Metric, MinMetric, SumMetric
from torchmetrics.wrappers import Running

from heldout_callbacks.findings import Finding
from heldout_callbacks.lightning_state import Logged
from heldout_callbacks.monitors import finding
from heldout_callbacks.parameters import plain_name
from heldout_callbacks.watch import batch_tensors

Levels = dict[str, float]
_SPAN_THE_RUN = (MaxMetric, MinMetric, SumMetric, Running)


def metrics_of(module: LightningModule) -> dict[str, Metric]:
    found: dict[str, Metric] = {}
    inside: set[int] = set()  # a wrapper answers for the metrics that it holds
    for name, metric in module.named_modules():
        if isinstance(metric, Metric) and id(metric) not in inside:
            if isinstance(metric, _SPAN_THE_RUN):
                inside.update(map(id, metric.modules()))
            else:
                found[plain_name(name)] = metric
    return found


def levels(module: LightningModule) -> Levels:
    """How much each metric object, list of outputs and counter on the module holds."""
    found: Levels = {name: metric.update_count for name, metric in metrics_of(module).items()}
    for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
        if isinstance(value, list) and (not value or _is_output(value[-1])):
            found[name] = len(value)
        elif type(value) in (int, float) or (isinstance(value, Tensor) and value.shape == ()):
            found[name] = float(value)
    return found


def levels_left(module: LightningModule, entries: list[Logged]) -> Levels:
    """The levels once a pass has ended, when Lightning resets the metric objects it logged."""
    reset = [name for name, m in metrics_of(module).items() if any(e.metric is m for e in entries)]
    return levels(module) | dict.fromkeys(reset, 0)


def carried_over(
    module: LightningModule,
    before: Levels,
    after_one_batch: Levels,
    left_by_last_pass: Levels,
    entries: list[Logged],
    monitored: dict[str, float],
    stage: str,
) -> Iterator[Finding]:
    """Call at the end of an evaluation. What was carried over counts only if it was read."""
    now, metrics = levels(module), metrics_of(module)
    carried = [name for name, level in before.items() if 0 < level < after_one_batch.get(name, 0)]
    at_end = [entry for entry in entries if not entry.per_batch]
    for name in carried:
        if name in metrics:
            # A metric that only scores single batches may hold what it likes.
            metric = metrics[name]
            read = any(entry.metric is metric for entry in entries) or metric._computed is not None
            read = read or (bool(at_end) and metric.update_count == 0)
        elif isinstance(getattr(module, name, None), list):
            read = any(entry.keys & monitored.keys() for entry in at_end)
        else:
            ratios = (now[a] / now[b] for a, b in permutations(carried, 2) if a == name and now[b])
            read = any(abs(r - score) < 1e-6 for r in ratios for score in monitored.values())
        if read and before[name] > left_by_last_pass.get(name, 0):
            yield shared(
                name, f"training also feeds it, so the {stage} score includes training rows"
            )
        elif read:
            yield never_reset(name, stage)
    for name, metric in metrics.items():
        if len({entry.keys for entry in entries if entry.metric is metric}) > 1:
            names = {entry.name for entry in entries if entry.metric is metric}
            if len(names) == 1:  # one name, under the keys of several loaders
                yield shared(name, "several loaders feed it, so their scores are mixed")


def shared(name: str, reason: str) -> Finding:
    fix = "give each stage and loader an object of its own, as with metric.clone()"
    return finding("metric-shared", "warning", name, f"{reason}.", fix)


def never_reset(name: str, stage: str) -> Finding:
    message = f"it is not emptied between passes, so the {stage} score includes earlier ones."
    fix = "reset or clear it at each epoch's end; Lightning resets a metric object that is logged"
    return finding("metric-not-reset", "warning", name, message, fix)


def _is_output(item: object) -> bool:
    return isinstance(item, Tensor | float | dict) or bool(batch_tensors(item))
