"""What the operations of one evaluation step show about dropout, noise and autograd."""

from collections import Counter
from collections.abc import Iterator

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.modes.parts import Parts
from heldout_callbacks.modes.uses import Use, declared_uses, traced_uses
from heldout_callbacks.observe.run import PHASE_NAMES, RunView, Step
from heldout_callbacks.observe.tensors import has_weights
from heldout_callbacks.observe.trace import COPIES, DRAWS, Op, Trace, Value

BACK_TO_EVAL = "call eval() before evaluating, and remove any train() call that undoes it"
FEWEST_DRAWS = 16  # to tell noise around 1 from noise around 0: four standard errors apart
_YES_OR_NO = ("bernoulli", "lt", "le", "gt", "ge", "floor", "round")


def judge_evaluation(run: RunView, step: Step) -> Iterator[Finding]:
    """The findings of one evaluation step. Without a trace, only the layers' modes are known."""
    trace, parts, phase = step.trace, Parts(run.model), PHASE_NAMES[step.phase]
    uses = list(traced_uses(trace) if trace else declared_uses(run.model, step.flags))
    idle = {use.site for use in uses if not use.active}
    sampling = trace is not None and _is_monte_carlo(trace, uses)
    for use in uses:
        where = parts.name(use.module)
        if not use.active or (use.in_other_model and trace and trace.differentiates):
            continue
        if use.kind == "dropout":
            yield _dropout(use, where, phase, sampling or use.site in idle)
        elif not use.in_other_model and not (trace and use.module in trace.changed_buffers):
            message = (
                f"it normalizes by the batch during {phase}, so a row's prediction depends on the "
                "other rows and on the batch size."
            )
            fix = "keep running statistics (track_running_stats=True) and use them in eval mode"
            fix = BACK_TO_EVAL if use.in_train_mode else fix
            yield finding("batch-statistics-in-eval", "warning", where, message, fix + use.at)
        elif use.in_other_model and not run.trainer:
            where = type(use.op.modules[0]).__name__ if use.op else where
            message = f"a copy of the model is in train mode during {phase}, BatchNorm included."
            yield finding("batch-statistics-in-eval", "warning", where, message, BACK_TO_EVAL)
    if trace:
        yield from _draws(trace, parts, phase)
        yield from _autograd(run, trace, parts, phase)


def describe_dropout(use: Use) -> str:
    return "a random layer" if use.rate is None else f"dropout (p={use.rate:g})"


def _dropout(use: Use, where: str, phase: str, sampling: bool) -> Finding:
    ran = f"{describe_dropout(use)} ran during {phase}"
    if sampling:
        message = f"{ran}, in what looks like Monte Carlo sampling."
        return finding("dropout-sampled-in-eval", "note", where, message)
    # A layer in train mode may be intended. An operation that ignores eval mode is not.
    severity: Severity = "warning" if use.in_train_mode or use.in_other_model else "error"
    fix = BACK_TO_EVAL if use.in_train_mode else use.remedy
    message = f"{ran}, so the scores are noisy and too poor."
    return finding("dropout-in-eval", severity, where, message, fix + use.at)


def _is_monte_carlo(trace: Trace, uses: list[Use]) -> bool:
    """Whether the step draws several predictions for each row: in turn, or on a tiled batch."""
    applied = [op.weights[0] for op in trace.ops if 0 < len(op.weights) < len(op.inputs)]
    passes = Counter(map(id, applied))[id(applied[-1])] if applied else 0  # of the last layer
    first_inputs: dict[int, Op] = {}
    for op in (use.op for use in uses if use.active and use.op and use.op.sample is not None):
        first = first_inputs.setdefault(id(op.layer), op)
        if op.tiled or (passes > 1 and first is not op and first.sample.equal(op.sample)):  # type: ignore[union-attr,arg-type]
            return True
    return False


def _draws(trace: Trace, parts: Parts, phase: str) -> Iterator[Finding]:
    """Report each random draw within a layer: as dropout if it acts so, else as a sample."""
    meetings: dict[Op, list[Op]] = {}  # for each draw, the operations that apply it to the data
    for op in trace.ops:
        if op.name in COPIES or op.name.endswith("_like"):
            continue
        if op.name == "bool" or any(value.fields or value.predicted for value in op.inputs):
            for draw in {value.draw for value in op.inputs if value.draw}:
                meetings.setdefault(draw, []).append(op)
    for op in trace.ops:
        if op.name not in DRAWS or not op.modules or op.kwargs.get("generator") is not None:
            continue
        where, applications = parts.name(op.layer), meetings.get(op, [])
        # A mask that is used twice, as with its complement or in the loss, is part of the task.
        if len(applications) == 1 and _acts_as_dropout(applications[0]):
            message = f"a random mask or noise was applied during {phase}, so the scores are noisy."
            fix = BACK_TO_EVAL if op.in_train_mode else "apply it only if self.training"
            yield finding("dropout-in-eval", "warning", where, message, fix + op.at)
        else:
            message = f"it draws random numbers during {phase}{op.at}, so its scores vary."
            yield finding("random-in-eval", "note", where, message)


def _acts_as_dropout(op: Op) -> bool:
    if op.name == "bool":  # an `if` that skips a layer
        return bool(op.modules)
    if op.sample is None or not op.modules:
        return False
    noise, data = op.sample.float(), [value for value in op.inputs if not value.draw]
    is_whole_layer = len(data) == 1 and not has_weights(op.modules[-1])
    if not is_whole_layer and not any(value.predicted for value in data):
        return False  # corrupted inputs are the task of a denoiser
    if op.name in ("where", "masked_fill"):  # dropout fills with zeros, and a task with a token
        fills = [x for x in op.args[1:] if isinstance(x, int | float)]
        return not any(fills) and sum(bool(v.fields or v.predicted) for v in data) == 1
    if op.name in ("mul", "rmul"):  # a VAE multiplies by noise too, but by noise around zero
        around_one = len(noise) >= FEWEST_DRAWS and bool(noise.mean() > noise.std())
        return around_one or any(_is_mask(value) for value in op.inputs if value.draw)
    # Noise that is never negative dequantizes the pixels for a flow.
    return op.name in ("add", "radd") and is_whole_layer and bool(noise.min() < 0)


def _is_mask(noise: Value) -> bool:
    """Whether the noise is binary: drawn from a Bernoulli, or thresholded afterwards."""
    maker = noise.maker
    if maker is None:
        return False
    return maker.name in _YES_OR_NO or any(_is_mask(v) for v in maker.inputs if v.draw)


def _autograd(run: RunView, trace: Trace, parts: Parts, phase: str) -> Iterator[Finding]:
    if trace.differentiates or trace.cut_short:
        return
    for op in trace.ops:
        if op.weights and any(value.requires_grad for value in op.outputs):
            message = f"autograd records a graph during {phase}{op.at} that nothing differentiates."
            fix = "evaluate under torch.no_grad(); eval() does not turn autograd off"
            # Lightning turns it off, so there someone has turned it back on.
            severity: Severity = "warning" if run.trainer else "note"
            yield finding("autograd-in-eval", severity, parts.name(run.model), message, fix)
            return
