"""The wording and severity of each finding about train and eval modes."""

from typing import Any

from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.modes.uses import Use
from heldout_callbacks.observe.sources import location

_BACK_TO_EVAL = "remove the train() call that reaches it in evaluation"


def _finding(check: str, severity: Severity, where: str, message: str, fix: str) -> Finding:
    return Finding(check, "modes", severity, where, message, fix)


def _at(use: Use) -> str:
    return f" ({location(use.code)})" if use.code else ""


def _dropout(use: Use) -> str:
    if use.handwritten:
        return "a random mask"
    return "a random activation" if use.rate is None else f"dropout (p={use.rate:g})"


def dropout_in_eval(use: Use, where: str, stage: str, sampling: bool) -> Finding:
    if sampling:
        message = f"{_dropout(use)} ran during {stage}, in what looks like Monte Carlo sampling."
        return _finding("dropout-sampled-in-eval", "note", where, message, "")
    # A layer put into train mode may be meant, and a mask may be something else. An operation
    # that pays no heed to an eval-mode flag is neither.
    certain = not use.in_train_mode and not use.handwritten
    return _finding(
        "dropout-in-eval",
        "error" if certain else "warning",
        where,
        f"{_dropout(use)} ran during {stage}, so the scores are noisy and too poor.",
        (_BACK_TO_EVAL if use.in_train_mode else use.remedy) + _at(use),
    )


def statistics_learn_in_eval(where: str, stage: str, use: Use | None = None) -> Finding:
    # Adapting to the test rows is a method. Training on from validation statistics is a leak.
    certain = use is not None and stage == "validation"
    fix = "call eval() before scoring held-out rows, and update statistics only if self.training"
    what = "its running statistics" if use else "buffers named like running statistics"
    if use:
        fix = (_BACK_TO_EVAL if use.in_train_mode else use.remedy) + _at(use)
    return _finding(
        "batchnorm-learns-in-eval",
        "error" if certain else "warning",
        where,
        f"{what} are updated from {stage} rows, which so leak into the model.",
        fix,
    )


def batch_statistics_in_eval(use: Use, where: str, stage: str) -> Finding:
    return _finding(
        "batch-statistics-in-eval",
        "warning",
        where,
        f"it normalizes by the batch during {stage}, so a row's prediction depends on the "
        "other rows and on the batch size.",
        "keep running statistics (track_running_stats=True) and use them in eval mode" + _at(use),
    )


def autograd_in_eval(where: str, stage: str, code: Any) -> Finding:
    message = (
        f"autograd records a graph during {stage} ({location(code)}) that nothing differentiates."
    )
    fix = "remove the enable_grad or set_grad_enabled(True); eval() does not turn autograd off"
    return _finding("autograd-in-eval", "warning", where, message, fix)


def weights_learn_in_eval(where: str, stage: str) -> Finding:
    message = f"a {stage} step updated weights, so these rows are no longer held out."
    fix = "step the optimizer in training_step only, or adapt a copy of the model"
    return _finding("weights-learn-in-eval", "warning", where, message, fix)


def idle_in_training(use: Use, where: str, epoch: int) -> Finding:
    fix = "call train() on it: fit() does not, and pretrained models arrive in eval mode"
    if use.in_train_mode:
        fix = use.remedy + _at(use)
    elif epoch > 0:
        fix = "find the eval() call, often in a callback, that no train() follows"
    if use.kind == "dropout":
        message = f"{_dropout(use)} is off in epoch {epoch}, in a part that is being trained."
        return _finding("dropout-off-in-training", "warning", where, message, fix)
    message = f"its part is trained in eval mode in epoch {epoch}, so its statistics go stale."
    return _finding("batchnorm-off-in-training", "warning", where, message, fix)


def frozen_statistics_move(where: str, finetuning: bool) -> Finding:
    fix = "call eval() on the frozen part as well; requires_grad=False does not stop statistics"
    if finetuning:
        fix += "; for Lightning's BaseFinetuning, see the train_bn argument of freeze()"
    return _finding(
        "frozen-statistics-move",
        "warning",
        where,
        "its weights are frozen but its running statistics move, so its outputs drift.",
        fix,
    )


def mode_changed(use: Use, where: str, epoch: int) -> Finding:
    what = _dropout(use) if use.kind == "dropout" else "BatchNorm"
    was, now = ("eval", "train") if use.active else ("train", "eval")
    return _finding(
        "mode-changed",
        "warning",
        where,
        f"{what} was in {was} mode, and is in {now} mode in epoch {epoch}.",
        f"find the {now}() call that reaches it, and restore each module's own mode afterwards",
    )


def rate_changed(use: Use, where: str, earlier: float, epoch: int) -> Finding:
    message = f"the dropout rate was {earlier:g}, and is {use.rate:g} in epoch {epoch}."
    fix = "leave the rate alone, and switch dropout off with eval()"
    return _finding("dropout-rate-changed", "warning", where, message, fix)
