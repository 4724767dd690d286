"""Calls the model again, to see if its output is random or depends on the batch's other rows."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.modes.parts import Parts
from heldout_callbacks.observe.batches import map_tensors, tensors_of
from heldout_callbacks.observe.loaders import same_randomness
from heldout_callbacks.observe.run import RunView, Step
from heldout_callbacks.observe.samplers import batch_size_of
from heldout_callbacks.observe.sandbox import CannotExperiment, Sandbox, call_again, differ
from heldout_callbacks.observe.tensors import sample_of
from heldout_callbacks.observe.trace import DRAWS, Forward, Trace

FEWEST_ROWS = 4  # two to keep and two to replace
COMPARED = 4096  # values of each output
_MESSAGE_PASSING = ("scatter", "index_add", "index_reduce", "segment", "sparse", "spmm")

# For each tensor of an output, a subsample of its values for each candidate batch axis.
Samples = list[list[Tensor]]


def run_experiments(run: RunView, step: Step) -> Iterator[Finding]:
    """Test each forward call of the step. Raises `CannotExperiment` if none can be tested."""
    if step.trace is None or not step.trace.forwards:
        Sandbox(run, step)  # the constructor may raise with a more specific reason
        raise CannotExperiment("the step calls no module that has weights")
    parts, tried = Parts(run.model), False
    for forward in step.trace.forwards:
        sandbox = Sandbox(run, step, forward)
        inputs = max(_tensors((forward.args, forward.kwargs)), key=Tensor.numel, default=None)
        axes, certain = _row_axes(step, forward, inputs)
        draws = any(op.name in DRAWS for op in forward.ops)
        # Randomness also looks like mixing, so test for it only if mixing was seen or untestable.
        with same_randomness():
            mixing = _mixing_layer(sandbox, forward, inputs, axes, draws)
            suspect = not draws and (mixing is not None or not axes)
            random = _random_layer(sandbox, forward) if suspect else None
        tried |= bool(axes) or random is not None
        if random is not None:
            message = "it gave two answers for one input, though torch drew no random numbers."
            fix = "draw from NumPy or Python's random only if self.training"
            yield finding("random-in-eval", "warning", parts.name(random), message, fix)
        elif mixing is not None and inputs is not None and not Trace(forward.ops).compares_rows:
            # Without a loader to say so, a matrix may be one sequence and not a batch.
            doubtful = not certain and inputs.ndim == 2 and inputs.is_floating_point()
            yield _rows_interact(parts.name(mixing), "note" if doubtful else "warning")
    if not tried:
        raise CannotExperiment(
            "no call of the model took a plain batch of four rows or more, as a graph or a packed "
            "sequence is not"
        )


def _rows_interact(where: str, severity: Severity) -> Finding:
    message = (
        "a row's output changed when other rows of its batch were replaced, so scores depend on "
        "the batch, and a single row would be predicted differently."
    )
    fix = "check batch_first, and the axis of each softmax, mean, view and reshape"
    return finding("rows-interact", severity, where, message, fix)


def _tensors(tree: Any) -> list[Tensor]:
    return [part for part in tensors_of(tree) if part.layout == torch.strided]


def _row_axes(step: Step, forward: Forward, inputs: Tensor | None) -> tuple[list[int], bool]:
    """The candidate batch axes of `inputs`, and whether the loader's batch size confirms them."""
    if inputs is None or inputs.ndim < 2 or not _is_plain((forward.args, forward.kwargs), inputs):
        return [], False
    rows = batch_size_of(step.source.loader) if step.source else 0
    first = next(iter(_tensors(step.batch)), None)
    if rows and first is not None and first.ndim and rows not in first.shape[:2]:
        rows = min(rows, len(first))  # the last batch, or the only one
    axes = [axis for axis in (0, 1) if inputs.shape[axis] == rows or not rows]
    if not axes or min(inputs.shape[axis] for axis in axes) < (FEWEST_ROWS if rows else 2):
        return [], False
    nodes = inputs.shape[axes[0]]
    for op in forward.ops:  # a graph mixes its rows on purpose
        adjacency = any(v.shape == (nodes, nodes) and not v.predicted for v in op.inputs)
        is_product = op.name in ("mm", "matmul", "einsum", "addmm")
        if (adjacency and is_product) or any(word in op.name for word in _MESSAGE_PASSING):
            return [], False
    return axes, bool(rows)


def _is_plain(arguments: Any, inputs: Tensor) -> bool:
    """Whether `call_again` can reach this tensor, which it cannot inside an object."""
    reached: list[bool] = []
    map_tensors(lambda tensor: reached.append(tensor is inputs), arguments)
    return any(reached)


def _observe(
    sandbox: Sandbox,
    forward: Forward,
    select: Callable[[Tensor], list[Tensor]],
    change: Callable[[Tensor], Tensor] = torch.clone,
    *,
    same_draws: bool,
) -> list[tuple[nn.Module, Samples]]:
    """Repeat the call and sample each layer's output. The last entry is the whole model's."""
    seen = []

    def keep(layer: nn.Module, args: Any, output: Any) -> None:
        real = [part for part in _tensors(output) if part.is_floating_point()]
        seen.append((layer, [[sample_of(x, COMPARED) for x in select(part)] for part in real]))

    sandbox.call(lambda: call_again(forward, change, keep), same_draws=same_draws)
    return seen


def _changes(ours: Samples, theirs: Samples, forward: Forward) -> list[bool]:
    """For each tensor that could be compared, whether it changed along every one of its axes."""
    return [
        all(differ(a, b, forward) for a, b in zip(left, right, strict=True))
        for left, right in zip(ours, theirs, strict=False)
        if left and len(left) == len(right)
    ]


def _first_to_change(ours: list[Any], theirs: list[Any], forward: Forward) -> nn.Module | None:
    """The first layer whose output differs, or None if the final output does not."""
    if not any(_changes(ours[-1][1], theirs[-1][1], forward)):
        return None
    for (layer, samples), (other, more) in zip(ours, theirs, strict=False):
        if layer is not other or any(_changes(samples, more, forward)):
            return layer
    return forward.module


def _random_layer(sandbox: Sandbox, forward: Forward) -> nn.Module | None:
    first = _observe(sandbox, forward, lambda part: [part], same_draws=False)
    second = _observe(sandbox, forward, lambda part: [part], same_draws=False)
    return _first_to_change(first, second, forward)


def _kept_rows(output: Tensor, rows: int) -> list[Tensor]:
    """The middle half of the rows, so that mixing from either side shows, as in an RNN."""
    axes = [axis for axis, size in enumerate(output.shape[:2]) if size == rows]
    return [output.narrow(axis, rows // 4, rows // 2) for axis in axes]


def _with_other_neighbours(tensor: Tensor, inputs: Tensor, axis: int) -> Tensor:
    """Copy a tensor. In `inputs`, the first kept row replaces every row outside the middle half."""
    if tensor is not inputs:
        return tensor.clone()
    rows = torch.arange(tensor.shape[axis], device=tensor.device)
    first, count = len(rows) // 4, len(rows) // 2
    rows[:first] = rows[first + count :] = first
    return torch.empty_like(tensor).copy_(tensor.index_select(axis, rows))


def _mixing_layer(
    sandbox: Sandbox, forward: Forward, inputs: Any, axes: list[int], same_draws: bool
) -> nn.Module | None:
    """The layer that mixes rows, unless the outputs are independent along one of the axes."""
    culprit = None
    for axis in axes:
        select = functools.partial(_kept_rows, rows=inputs.shape[axis])
        replace = functools.partial(_with_other_neighbours, inputs=inputs, axis=axis)
        before = _observe(sandbox, forward, select, same_draws=same_draws)
        if not any(before[-1][1]):
            continue  # the output has no such axis
        after = _observe(sandbox, forward, select, replace, same_draws=same_draws)
        layer = _first_to_change(before, after, forward)
        if layer is None:
            return None
        culprit = layer if culprit is None else culprit
    return culprit
