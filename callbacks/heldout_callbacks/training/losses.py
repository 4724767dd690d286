"""Mistakes in what one step hands to its loss: the wrong activation, or shapes that broadcast."""

import math
from collections.abc import Iterator

import torch

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.trace import COPIES, Op, Trace, Value

_ELEMENTWISE = {"sub", "rsub", "mul", "eq", "ne"}
_KEEP_MEANING = COPIES | {"getitem", "dropout", "clamp"}
# For each loss: the operations whose output it must not be given, and what it takes.
_WRONG_INPUTS = {
    "cross_entropy": ({"softmax", "sigmoid"}, "logits"),
    "binary_cross_entropy_with_logits": ({"softmax", "sigmoid"}, "logits"),
    "log_softmax": ({"softmax"}, "logits"),
    "nll_loss": ({"softmax", "sigmoid", "linear"}, "log-probabilities"),
    "kl_div": ({"softmax", "linear"}, "log-probabilities"),
}


def judge_losses(trace: Trace) -> Iterator[Finding | None]:
    for op in trace.ops:
        if op.name in _WRONG_INPUTS and op.inputs[0].predicted:
            yield _wrong_input(op)
        if op.name in _ELEMENTWISE or (op.is_loss and op.name not in ("cross_entropy", "nll_loss")):
            yield _broadcast(op)


def losses_in(trace: Trace) -> dict[str, float]:
    """The value of each mean loss in a step, by the name of its function."""
    found = {}
    for op in trace.ops:
        if op.result is None or not op.inputs[0].predicted or op.kwargs.get("reduction") == "sum":
            continue
        if op.is_loss:
            found[op.name] = op.result
        elif _made_by(op.inputs[0]) in ("pow", "square", "abs"):  # a loss written by hand
            found[_made_by(op.inputs[0])] = op.result
    return found


def _made_by(value: Value) -> str:
    """The name of the last operation that changed these values."""
    maker = value.origin(_KEEP_MEANING).maker
    return maker.name if maker else ""


def _wrong_input(op: Op) -> Finding | None:
    (wrong, wanted), maker = _WRONG_INPUTS[op.name], _made_by(op.inputs[0])
    # Without a reduction, nll_loss is a way to pick each row's own value.
    if maker not in wrong or (op.name == "nll_loss" and op.kwargs.get("reduction") == "none"):
        return None
    got = "logits" if maker == "linear" else f"the output of {maker}"
    message = f"{op.name} takes {wanted}, but is given {got}, so the loss is distorted."
    fix = f"remove the {maker} before it" if wanted == "logits" else "apply log_softmax"
    return finding("loss-wrong-input", "warning", "", message, fix + op.at)


def _broadcast(op: Op) -> Finding | None:
    predicted = next((value for value in op.inputs[:2] if value.predicted), None)
    given = next((value for value in op.inputs[:2] if value.given), None)
    if not predicted or not given or len(predicted.shape) == len(given.shape):
        return None
    maker = predicted.maker
    widened = maker and maker.name in ("unsqueeze", "getitem")
    if maker and widened and len(predicted.shape) > len(maker.inputs[0].shape):
        return None  # it was given that axis on purpose
    ours, theirs = ([size for size in value.shape if size != 1] for value in (predicted, given))
    if ours != theirs or not ours:
        return None
    shape = tuple(torch.broadcast_shapes(predicted.shape, given.shape))
    if math.prod(shape) == math.prod(ours):
        return None
    message = (
        f"predictions of shape {predicted.shape} meet values of shape {given.shape} in "
        f"{op.name}, which broadcasts to {shape}: each row is compared with every other."
    )
    fix = f"give both one shape, as with squeeze(-1){op.at}"
    return finding("loss-broadcasts", "warning", "", message, fix)
