"""All the checks in one callback."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from heldout_callbacks._internal.check import HOOKS, Check
from heldout_callbacks.decay.callback import WeightDecayGroups
from heldout_callbacks.fingerprints import Fingerprint
from heldout_callbacks.leakage.callback import LeakageCheck
from heldout_callbacks.lockout.callback import TestLockout
from heldout_callbacks.modes.callback import ModeCheck
from heldout_callbacks.selection.accumulators import AccumulatorCheck
from heldout_callbacks.selection.callback import SelectionCheck
from heldout_callbacks.selection.checkpoints import CheckpointCheck
from heldout_callbacks.selection.scores import ScoreCheck

_EVERY_STEP = (
    *("on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step"),
)


class Guards(Check):
    """Observes a run and refuses wrong ones. It never stops early, restores or regroups.

    A check that is also on the Trainer by itself takes the place of the bundled one.
    """

    observer = False  # each member shields its own hooks

    def __init__(
        self,
        unlock_test: bool = False,
        allow: Iterable[str] = (),
        reason: str | None = None,
        ledger: str | PathLike[str] | None = None,
    ) -> None:
        super().__init__(allow)
        self._members: list[Check] = [
            ModeCheck(),
            SelectionCheck(),
            ScoreCheck(),
            AccumulatorCheck(),
            CheckpointCheck(),
            WeightDecayGroups(),
            LeakageCheck(),  # before the lock, so that a test which it refuses spends no look
            TestLockout(unlock_test, reason, ledger=ledger),
        ]
        for member in self._members:
            member.reporter = self.reporter
        self._enlist([])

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
        others = [c for c in trainer.callbacks if isinstance(c, Check)]  # type: ignore[attr-defined]
        # Of two bundles, as when a recipe adds its own, the first checks and the last speaks.
        earlier = [c for c in others[: others.index(self)] if isinstance(c, Guards)]
        beside = [check for check in others if not isinstance(check, Guards)]
        self.reporter.bundle = None
        for check in earlier[-1:] or beside:
            check.reporter.bundle = self.reporter
        beside += [member for guards in earlier for member in guards._members]
        self._enlist(beside)
        for member in self._listeners["setup"]:
            member.setup(trainer, pl_module, stage)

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

    def _enlist(self, beside: list[Check]) -> None:
        self._beside = beside
        self._active = [m for m in self._members if self._acting(type(m)) is m]
        self._listeners = {
            hook: [m for m in self._active if getattr(type(m), hook) is not getattr(Callback, hook)]
            for hook in HOOKS
        }
        for hook in _EVERY_STEP:  # Lightning passes over a hook that is None, at no cost
            if not self._listeners[hook]:
                setattr(self, hook, None)

    def _acting(self, kind: type[Check]) -> Any:
        return next(check for check in self._beside + self._members if isinstance(check, kind))


def _relay(hook: str) -> Callable[..., None]:
    def relay(self: Guards, *args: Any, **kwargs: Any) -> None:
        for member in self._listeners[hook]:
            getattr(member, hook)(*args, **kwargs)

    return relay


# One callback that relays, because Lightning spends 8 µs a step on each callback it holds.
for _hook in HOOKS:
    if _hook not in vars(Guards):
        setattr(Guards, _hook, _relay(_hook))
