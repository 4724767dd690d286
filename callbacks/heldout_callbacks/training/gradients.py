"""Whether each optimizer step applies the gradients since the last one: no more, and no fewer."""

import functools
from collections import Counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from heldout_callbacks.catalogue import finding
from heldout_callbacks.observe.run import Check, RunView
from heldout_callbacks.observe.tensors import is_trainable, parameters_of

# The first steps are followed, and a fault must show in most of them. One step alone may lose its
# gradients for good reason, as when a loss scaler meets an overflow or an epoch ends.
STEPS, FEWEST_STEPS = 8, 3
MOST_BATCHES = 1024  # after so many, the check gives up on an optimizer that seldom steps

_FINDINGS = {
    "kept": (
        "gradients-not-cleared",
        "each step also applied the gradients of the earlier ones, which nothing had cleared.",
        "call optimizer.zero_grad() after each step",
    ),
    "foreign": (
        "gradients-not-cleared",
        "each step also applied gradients of the loss that another optimizer minimizes.",
        "call its zero_grad() just before its own backward()",
    ),
    "dropped": (
        "gradients-discarded",
        "gradients were cleared between the batches of one step, so only the last batch taught.",
        "when accumulating, call zero_grad() only after optimizer.step()",
    ),
    "wiped": (
        "gradients-discarded",
        "the gradients were cleared between backward() and the step, which so applied none.",
        "call zero_grad() before backward(), or after optimizer.step()",
    ),
}


class Account:
    """What has become of one weight's gradient since its optimizer last stepped."""

    def __init__(self, run: RunView, weight: Tensor) -> None:
        self._run, self._weight = run, weight
        self._was_empty = True  # as the latest gradient arrived
        self.begin()

    def begin(self) -> None:
        self._batch: int | None = None  # the batch of the latest gradient, until a step applies it
        self.arrivals = 0
        self._left_over = False  # whether it holds a gradient that was made for another optimizer
        self.faults: set[str] = set()

    def forgive(self) -> None:
        """Another optimizer has stepped, so the gradients so far were made for that one."""
        self._left_over |= self._batch is not None
        self._batch = None

    def _is_empty(self) -> bool:
        gradient = self._weight.grad
        return gradient is None or not bool(gradient.to_dense().any())

    def before_arrival(self, _: Tensor) -> None:
        self._was_empty = self._is_empty()

    def after_arrival(self, _: Tensor) -> None:
        """Note any fault. Unlike `before_arrival`, this is not called by `torch.autograd.grad`."""
        if self._was_empty:
            self.faults -= {"kept", "foreign"}
            self._left_over = False
            # Within one batch, an attack or a sharpness-aware step clears gradients on purpose.
            if self._batch not in (None, self._run.batch_id):
                self.faults.add("dropped")
        elif not self.arrivals:
            self.faults.add("kept")
        elif self._left_over:
            self.faults.add("foreign")
        self.arrivals += 1
        self._batch = None if self._is_empty() else self._run.batch_id
        self.faults.discard("wiped")

    def before_step(self) -> None:
        if self._batch is not None and self._is_empty():
            self.faults.add("wiped")  # unless the step's closure makes new ones


class Gradients(Check):
    name, covers = "gradients", ("gradients-not-cleared", "gradients-discarded")

    def begin(self, run: RunView) -> None:
        self._hooks: list[Any] = []
        self._accounts: dict[Optimizer, list[Account]] = {}
        self._steps: Counter[Optimizer] = Counter()
        self._faults: Counter[tuple[Optimizer, str]] = Counter()

    def begin_training(self, run: RunView) -> None:
        for optimizer in run.optimizers:
            held = list(filter(is_trainable, parameters_of([optimizer])))
            if any(hasattr(p, "to_local") or not p.is_leaf for p in held):
                self.reporter.skip(self.name, "FSDP gathers the gradients elsewhere", self.covers)
                continue
            matrices = [p for p in held if p.ndim > 1] or held
            self._accounts[optimizer] = []
            # Follow the first and the last, since one of them may be unused, or start at zero.
            for weight in dict.fromkeys(matrices[:1] + matrices[-1:]):
                account = Account(run, weight)
                self._accounts[optimizer].append(account)
                self._hooks += [
                    weight.register_hook(account.before_arrival),
                    weight.register_post_accumulate_grad_hook(account.after_arrival),
                ]
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # not Lightning's stand-in for none
                self._hooks += [
                    optimizer.register_step_pre_hook(functools.partial(self._before, optimizer)),
                    optimizer.register_step_post_hook(functools.partial(self._after, optimizer)),
                ]

    def _before(self, optimizer: Optimizer, *_: Any) -> None:
        for account in self._accounts[optimizer]:
            account.before_step()

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        self._steps[optimizer] += 1
        faults = set().union(*(account.faults for account in self._accounts[optimizer]))
        others = (accounts for owner, accounts in self._accounts.items() if owner is not optimizer)
        if any(account.arrivals for accounts in others for account in accounts):
            faults.discard("foreign")  # one loss feeds them all, and they step at different paces
        self._faults.update((optimizer, fault) for fault in faults)
        for owner, accounts in self._accounts.items():
            for account in accounts:
                if owner is optimizer:
                    account.begin()
                else:
                    account.forgive()

    def progress(self, run: RunView) -> None:
        if not self._hooks:
            return
        steps = [self._steps[optimizer] for optimizer in self._accounts]
        if min(steps) >= STEPS or max(run.batches, run.steps) > MOST_BATCHES:
            self.end_training(run)

    def end_training(self, run: RunView) -> None:
        steps, faults = self._steps, self._faults
        if self._hooks and max(steps.values(), default=0) < FEWEST_STEPS:
            reason = f"no optimizer took {FEWEST_STEPS} steps"
            self.reporter.skip(self.name, reason, self.covers)
        self.close(run)
        for (optimizer, fault), count in faults.items():
            if steps[optimizer] >= FEWEST_STEPS and 2 * count > steps[optimizer]:
                check, message, fix = _FINDINGS[fault]
                where = type(optimizer).__name__
                self.reporter.report(finding(check, "warning", where, message, fix))

    def close(self, run: RunView) -> None:
        for hook in self._hooks:
            hook.remove()
        self.begin(run)
