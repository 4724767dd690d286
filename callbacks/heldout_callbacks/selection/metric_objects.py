"""What Lightning's own records show of torchmetrics objects that are used twice or never reset."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.lightning_state import Logged
from heldout_callbacks.observe.tensors import plain_name

_SPAN_THE_RUN = ("MaxMetric", "MinMetric", "SumMetric", "Running")


def judge_logged_objects(entries: list[Logged]) -> Iterator[Finding]:
    """Metric objects that several loaders feed, which a replay of one loader cannot show."""
    for entry in entries:
        own = [e for e in entries if e.metric is entry.metric and e.loop == entry.loop]
        if entry.metric is not None and len({e.keys for e in own}) > len({e.name for e in own}):
            message = "several loaders feed its metric object, so their scores are mixed."
            fix = "give each loader an object of its own, as with metric.clone()"
            yield finding("metric-shared", "warning", entry.name, message, fix)


def never_reset_in_training(module: nn.Module, batches: int) -> Iterator[Finding]:
    """Metric objects that still hold all `batches` of training as a later epoch begins."""
    for name, metric in _metrics(module):
        # Scoring one batch leaves the cache of `compute` empty.
        if metric.update_count >= batches and metric._computed is not None:
            message = "it is not reset between epochs, so the training score includes earlier ones."
            fix = "reset it at each epoch's end; Lightning resets a metric object that is logged"
            yield finding("metric-not-reset", "warning", name, message, fix)


def _metrics(module: nn.Module) -> Iterator[tuple[str, Any]]:
    named: list[tuple[str, Any]] = list(module.named_modules())
    for name, value in vars(module).items():
        if type(value) is dict and not name.startswith("_"):
            named += [(f"{name}.{key}", item) for key, item in value.items()]
    spanning = [item for _, item in named if type(item).__name__.startswith(_SPAN_THE_RUN)]
    exempt = {id(part) for metric in spanning for part in metric.modules()}
    for name, item in named:
        if isinstance(item, nn.Module) and hasattr(item, "update_count") and id(item) not in exempt:
            yield plain_name(name), item
