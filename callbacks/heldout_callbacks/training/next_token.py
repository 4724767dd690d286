"""An experiment on a model that is scored on its own input tokens: what can each position see?

One token of each row is replaced, and the output at the position that is scored is compared.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.observe.batches import tensors_of
from heldout_callbacks.observe.run import Check, RunView, Step
from heldout_callbacks.observe.sandbox import (
    CannotExperiment,
    Sandbox,
    call_again,
    differ,
    experiment,
)
from heldout_callbacks.observe.trace import CLASS_LOSSES, Op, Trace

FEWEST_TARGETS = 16  # fewer could equal the inputs by chance


class TokenTask(NamedTuple):
    """A loss whose targets are the tokens that an embedding was given."""

    embedding: Op
    loss: Op
    time_first: bool
    shifted: bool  # whether each position's target is the next token, and not its own
    rows: Tensor  # the indices of the rows in which a token can be replaced
    positions: Tensor  # for each of those rows, a scored position whose token differs from the next


def find_task(trace: Trace) -> TokenTask | None:
    embeddings = [op for op in trace.ops if op.name == "embedding" and op.sample is not None]
    losses = [op for op in trace.ops if op.name in CLASS_LOSSES and op.sample is not None]
    # A decoder comes after its encoder, which may be given the targets too.
    candidates = (
        _task(embedding, loss, time_first, shifted)
        for shifted in (True, False)
        for loss in losses[:4]
        for embedding in reversed(embeddings[-8:])
        for time_first in (False, True)
    )
    return next(filter(None, candidates), None)


def _task(embedding: Op, loss: Op, time_first: bool, shifted: bool) -> TokenTask | None:
    ids, targets = embedding.sample, loss.sample
    assert ids is not None and targets is not None
    if ids.ndim != 2 or not ids.numel():
        return None
    tokens = ids.T if time_first else ids
    rows, length = tokens.shape
    if targets.numel() not in (rows * length, rows * (length - 1)):
        return None
    targets = targets.reshape(-1, rows).T if time_first else targets.reshape(rows, -1)
    targets, current, following = targets[:, : length - 1], tokens[:, :-1], tokens[:, 1:]
    scored = targets != loss.kwargs.get("ignore_index", -100)
    telling = scored & (current != following)
    telling[:, :1] = False  # it has no token before it
    if telling.sum() < FEWEST_TARGETS:
        return None
    if not torch.equal(targets[scored], (following if shifted else current)[scored].long()):
        return None
    usable = telling.any(1).nonzero()[:, 0]
    middle = (telling.cumsum(1) * 2 >= telling.sum(1, keepdim=True)).int().argmax(1)
    return TokenTask(embedding, loss, time_first, shifted, usable, middle[usable])


def judge_task(run: RunView, step: Step, task: TokenTask) -> Finding | None:
    assert step.trace is not None
    sees = _prober(run, step, task)
    if task.shifted and sees(1):
        message = (
            "the prediction of a token changed when that very token was replaced in the input, "
            "so the model can read its answers and its loss is too low."
        )
        fix = "apply a causal mask in every layer and in both modes, and check batch_first"
        # A sentence VAE is meant to encode the whole text.
        samples = any(op.name.startswith(("randn", "normal")) for op in step.trace.ops)
        severity: Severity = "note" if samples else "warning"
        return finding("future-tokens-seen", severity, "", message, fix)
    # An autoencoder has the same targets, but sees the whole text or one token alone.
    if not task.shifted and not sees(1) and sees(0) and sees(-1):
        message = (
            "each position sees only the tokens up to its own, and its target is that same token, "
            "so the model learns to copy and not to predict."
        )
        fix = f"score the outputs [:, :-1] against the targets [:, 1:]{task.loss.at}"
        return finding("labels-not-shifted", "warning", "", message, fix)
    return None


def _prober(run: RunView, step: Step, task: TokenTask) -> Callable[[int], bool]:
    """A function that says whether the scored positions see the token at a given offset."""
    assert step.trace is not None
    forward = next((f for f in step.trace.forwards if task.embedding in f.ops), None)
    layer, ids = task.embedding.modules[-1:], task.embedding.sample
    if not layer or not isinstance(layer[0], nn.Embedding) or ids is None:
        raise CannotExperiment("the tokens go through no nn.Embedding")
    earlier = step.trace.ops[: step.trace.ops.index(task.embedding)]
    if forward and not any(op.weights and op.name != "embedding" for op in forward.ops):
        forward = None  # the step calls the model's layers one by one
    if forward is None and step.rerun is None:
        raise CannotExperiment("no one module takes the tokens and makes the predictions")
    sandbox = Sandbox(run, step, forward)
    # The layer may be given the same tokens several times, as by an encoder and then a decoder.
    turn = sum(op.modules[-1:] == layer and _same(op.sample, ids) for op in earlier)

    def outputs(offset: int | None) -> Tensor:
        seen: list[Tensor] = []
        calls: list[None] = []

        def replace(module: nn.Module, args: tuple[Any, ...]) -> Any:
            if module is not layer[0] or offset is None or not _same(args[0].cpu(), ids):
                return None
            calls.append(None)
            if len(calls) != turn + 1:
                return None
            return (_replaced(ids, task, offset).to(args[0]), *args[1:])

        def keep(module: nn.Module, args: Any, output: Any) -> None:
            found = (_at_positions(x, ids, task) for x in tensors_of(output))
            seen[:] = [x for x in found if x is not None][:1] or seen

        def call() -> None:
            with ExitStack() as hooks:
                hooks.enter_context(register_module_forward_pre_hook(replace))
                hooks.enter_context(register_module_forward_hook(keep))
                if forward:
                    call_again(forward, in_eval_mode=step.phase == "train")
                elif step.rerun:
                    run.model.eval()
                    step.rerun()

        sandbox.call(call)
        if not seen:
            raise CannotExperiment("no layer has an output for each token")
        return seen[0]

    baseline = outputs(None)
    return lambda offset: differ(baseline, outputs(offset), forward)


def _same(ours: Tensor | None, theirs: Tensor) -> bool:
    return ours is not None and ours.dtype == theirs.dtype and torch.equal(ours, theirs)


def _replaced(ids: Tensor, task: TokenTask, offset: int) -> Tensor:
    """The ids, with another token of the same row at `offset` from each probed position."""
    changed = ids.clone()
    tokens = changed.T if task.time_first else changed
    own, following = tokens[task.rows, task.positions], tokens[task.rows, task.positions + 1]
    present = tokens[task.rows, task.positions + offset]
    tokens[task.rows, task.positions + offset] = torch.where(present == own, following, own)
    return changed


def _at_positions(output: Tensor, ids: Tensor, task: TokenTask) -> Tensor | None:
    if output.ndim == 2 and len(output) == ids.numel():
        output = output.unflatten(0, ids.shape)
    if output.ndim != 3 or output.shape[:2] != ids.shape or not output.is_floating_point():
        return None
    output = output.transpose(0, 1) if task.time_first else output
    return output[task.rows, task.positions].cpu()


class NextToken(Check):
    """Makes the experiment once in training and once in evaluation, whose masks may differ."""

    name, covers = "next-token", ("future-tokens-seen", "labels-not-shifted")

    def begin(self, run: RunView) -> None:
        self._probed: set[bool] = set()

    def end_step(self, run: RunView, step: Step) -> None:
        training = step.phase == "train"
        # Wait for two steps, since a layer that is initialized to zero passes nothing on.
        untrained = run.stage == "fit" and max(run.batches, run.steps) < 2
        if step.trace is None or untrained or training in self._probed:
            return
        self._probed.add(training)
        task = find_task(step.trace)
        if task:
            with experiment(self.reporter, self.name, self.covers):
                self.reporter.report_each([judge_task(run, step, task)])
