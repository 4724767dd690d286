"""All the checks in one callback."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from heldout_callbacks import journal
from heldout_callbacks.decay.callback import WeightDecayGroups
from heldout_callbacks.findings import summary_line
from heldout_callbacks.fingerprints import Fingerprint
from heldout_callbacks.leakage.callback import LeakageCheck
from heldout_callbacks.lockout import TestLockout
from heldout_callbacks.modes.callback import ModeCheck
from heldout_callbacks.observe.check import HOOKS, Check
from heldout_callbacks.selection.accumulators import AccumulatorCheck
from heldout_callbacks.selection.callback import SelectionCheck
from heldout_callbacks.selection.checkpoints import CheckpointCheck
from heldout_callbacks.selection.scores import ScoreCheck
from heldout_callbacks.training.callback import TrainingCheck

FABRIC = "nothing is checked under Fabric, since the guards need a Trainer's hooks"
_EVERY_STEP = (
    *("on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step"),
)


class Guards(Check):
    """Observes a run and refuses wrong ones. It never stops early, restores or regroups.

    A check that is also on the Trainer by itself takes the place of the bundled one. Each fit
    ends with a line that says what was found and what could not be checked.

    Args:
        unlock_test: Whether `trainer.test` may run.
        allow: Waivers, each a check's id or `id:place`.
        reason: Why other weights are scored on a test set that has had its look.
        ledger: The file of test looks, if not the project's own.

    Example:
        guards = Guards(allow=["dropout-in-eval:decoder.prenet"])
        Trainer(callbacks=[guards]).fit(model, datamodule=data)
        print(guards.findings, guards.not_checked)
    """

    observer = False  # each member shields its own hooks

    def __init__(
        self,
        unlock_test: bool = False,
        allow: Iterable[str] = (),
        reason: str | None = None,
        ledger: str | PathLike[str] | None = None,
    ) -> None:
        self.unlock_test, self.reason, self.ledger = unlock_test, reason, ledger
        super().__init__(allow)

    def _reset(self) -> None:
        self._members: list[Check] = [
            ModeCheck(),
            SelectionCheck(),
            ScoreCheck(),
            AccumulatorCheck(),
            CheckpointCheck(),
            WeightDecayGroups(),
            TrainingCheck(),
            LeakageCheck(),  # before the lock, so that a test which it refuses spends no look
            TestLockout(self.unlock_test, self.reason, ledger=self.ledger),
        ]
        for member in self._members:
            member.reporter = self.reporter
        self._beside: list[Check] = []
        self._active: list[Check] = []  # none until a Trainer calls `setup`
        self._listeners: dict[str, list[Callable[..., None]]] = {hook: [] for hook in HOOKS}
        self._busy = self._validated = False

    @property
    def decay_groups(self) -> list[dict[str, Any]]:
        """The optimizers' parameters by decay and kind, as plain rows."""
        return self._acting(WeightDecayGroups).groups

    @property
    def looks(self) -> int:
        """After a test, how many looks that test set has had."""
        return self._acting(TestLockout).looks

    @property
    def test_set(self) -> Fingerprint | None:
        """After a test, the fingerprint that `ledger.count_looks` takes."""
        return self._acting(TestLockout).test_set

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        # Lightning adds an entry point's callbacks to the user's own list, which may be reused.
        after = callbacks.index(self) + 1
        callbacks[after:] = [callback for callback in callbacks[after:] if callback is not self]
        others = [callback for callback in callbacks if isinstance(callback, Check)]
        # Of two bundles, the first runs the checks; the last reports.
        earlier = [c for c in others[: others.index(self)] if isinstance(c, Guards)]
        beside = [check for check in others if not isinstance(check, Guards)]
        self.reporter.bundle = None
        self.reporter.begin_fit()
        for check in earlier[-1:] or beside:
            check.reporter.bundle = self.reporter
        self._beside = beside + [member for guards in earlier for member in guards._members]
        self._active = [m for m in self._members if self._acting(type(m)) is m]
        for hook in HOOKS:
            own = (m for m in self._active if getattr(type(m), hook) is not getattr(Callback, hook))
            self._listeners[hook] = [getattr(member, hook) for member in own]
        for hook in _EVERY_STEP:
            self._switch(hook, bool(self._listeners[hook]))
        self._busy, self._validated = True, False
        if journal.is_open():
            journal.write(began=str(getattr(stage, "value", stage)))
        self._relay("setup", trainer, pl_module, stage)

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        for listener in self._listeners["on_train_batch_start"]:
            listener(*args, **kwargs)
        awaited = False
        for member in self._active:
            awaited, member._awaits_batch_end = awaited or member._awaits_batch_end, False
        if self._active:  # not under Fabric, which warns of a hook that is None
            self._switch("on_train_batch_end", awaited)

    def _switch(self, hook: str, on: bool) -> None:
        """Lightning passes over a hook that is None, at no cost. A subclass's own always runs."""
        if on:
            self.__dict__.pop(hook, None)
        elif getattr(type(self), hook) is getattr(Guards, hook):
            setattr(self, hook, None)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated |= not trainer.sanity_checking
        self._relay("on_validation_end", trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._relay("on_fit_end", trainer, pl_module)
        reporter, members = self.reporter, [self._acting(type(m)) for m in self._members]
        if reporter.bundle:
            return
        need_validation = [check for member in members for check in member.validation_checks]
        if not self._validated:
            reporter.skip("validation", "the fit ran no validation", need_validation)
        checks = {*need_validation, *(check for member in members for check in member.fit_checks)}
        ran = checks - reporter.left_out
        if journal.is_open():
            journal.write(ran=sorted(ran))
        rank_zero_info(
            summary_line(len(ran), reporter.found_in_fit.values(), reporter.skipped_in_fit)
        )

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """Fabric's only hook of its own."""
        if "Fabric" not in self.not_checked:
            self.reporter.skip("Fabric", FABRIC)
            rank_zero_info(f"Guards: {FABRIC}.")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._busy = False
        self._relay("teardown", trainer, pl_module, stage)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._busy = False
        if journal.is_open():
            reason = f"a run ended early with {type(exception).__name__}, before its last checks"
            self.reporter.skip("unfinished", reason)
        self._relay("on_exception", trainer, pl_module, exception)

    # Not `state_dict`: Lightning would refuse a second bundle, and miss this one on a resume.
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for member in self._active:
            member.on_save_checkpoint(trainer, pl_module, checkpoint)
            if state := member.state_dict():
                checkpoint.setdefault("heldout_guards", {})[member.state_key] = state

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for member in self._active:
            member.on_load_checkpoint(trainer, pl_module, checkpoint)
            if state := checkpoint.get("heldout_guards", {}).get(member.state_key):
                member.load_state_dict(state)

    def _relay(self, hook: str, *args: Any) -> None:
        for listener in self._listeners[hook]:
            listener(*args)

    def _acting(self, kind: type[Check]) -> Any:
        return next(check for check in self._beside + self._members if isinstance(check, kind))


def _relayed(hook: str) -> Callable[..., None]:
    def relay(self: Guards, *args: Any, **kwargs: Any) -> None:
        for listener in self._listeners[hook]:
            listener(*args, **kwargs)

    return relay


# One callback that relays, because Lightning spends 8 µs a step on each callback it holds.
for _hook in HOOKS:
    if _hook not in vars(Guards):
        setattr(Guards, _hook, _relayed(_hook))

# A library may keep its callbacks among the hyperparameters, which Lightning loads safely.
if hasattr(torch.serialization, "add_safe_globals"):
    torch.serialization.add_safe_globals([Guards])
