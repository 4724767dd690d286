"""The callbacks that users add to a Trainer: all the checks in one, or one family alone."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

import torch

from heldout_callbacks import catalogue, journal
from heldout_callbacks.checks import checks_of_any_loop
from heldout_callbacks.decay.check import Decay
from heldout_callbacks.findings import summary_line
from heldout_callbacks.fingerprints import Digest
from heldout_callbacks.leakage.check import Leakage
from heldout_callbacks.leakage.epochs import Epochs
from heldout_callbacks.lockout import Lock
from heldout_callbacks.modes.check import Modes
from heldout_callbacks.observe.callback import Observer, rank_zero_info
from heldout_callbacks.observe.run import Check
from heldout_callbacks.selection.check import Monitors
from heldout_callbacks.selection.checkpoints import Checkpoints
from heldout_callbacks.selection.scores import ScoreCheck


class _WithLock(Observer):
    """A callback whose checks include the lock on the test set."""

    @property
    def looks(self) -> int:
        """After a test, the number of looks: how many sets of weights were scored on its rows."""
        return self.check_of(Lock).looks

    @property
    def test_set(self) -> Digest | None:
        """After a test, the test set's digest, which `ledger.count_looks` takes."""
        return self.check_of(Lock).test_set


class Guards(_WithLock):
    """Observes a run and refuses wrong ones. It never stops early, restores or regroups.

    A single guard on the same Trainer, such as `ModeCheck`, replaces that part of this one. Each
    fit ends with a line that says what was found and what could not be checked.

    Args:
        unlock_test: Whether `trainer.test` may run.
        allow: Waivers, each a check's id or `id:place`.
        reason: Why the test set is used again, if other weights have been scored on it.
        ledger: The file that records each use of a test set, if not the project's own.

    Example:
        guards = Guards(allow=["dropout-in-eval:decoder.prenet"])
        Trainer(callbacks=[guards]).fit(model, datamodule=data)
        print(guards.findings, guards.not_checked)
    """

    bundles = True

    def __init__(
        self,
        unlock_test: bool = False,
        allow: Iterable[str] = (),
        reason: str | None = None,
        ledger: str | PathLike[str] | None = None,
    ) -> None:
        self.unlock_test, self.reason, self.ledger = unlock_test, reason, ledger
        super().__init__(allow)

    def __getstate__(self) -> dict[str, Any]:
        # A library may keep its callbacks among the hyperparameters, which Lightning loads safely.
        torch.serialization.add_safe_globals([Guards])
        return super().__getstate__()

    def make_checks(self) -> list[Check]:
        reporter = self.reporter
        selection = [kind(reporter) for kind in (Monitors, ScoreCheck, Checkpoints)]
        lock = Lock(reporter, lambda: (self.unlock_test, self.reason, self.ledger))
        return [*checks_of_any_loop(reporter), *selection, lock]

    @property
    def decay_groups(self) -> list[dict[str, Any]]:
        """The optimizers' parameters by decay and kind, as plain rows."""
        return self.check_of(Decay).groups

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_fit_end(trainer, pl_module)
        if not self.is_running:
            return
        reporter, validating = self.reporter, catalogue.needing("evaluation", "Lightning")
        if not self._evaluations:
            reporter.skip("validation", "the fit ran no validation", validating)
        ran = (catalogue.needing("training") | validating) - reporter.left_out
        journal.write(ran=sorted(ran))
        found = reporter.found_in_fit.values()
        rank_zero_info(summary_line(len(ran), found, reporter.skipped_in_fit))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._evaluations and stage != "fit":
            ran = catalogue.needing("evaluation").intersection(catalogue.of_kind("modes"))
            ran.update(catalogue.needing("test") if stage == "test" else ())
            journal.write(ran=sorted(ran - self.reporter.left_out))
        super().teardown(trainer, pl_module, stage)

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """Warn that nothing is checked. Only Lightning Fabric calls this hook."""
        if "Fabric" not in self.not_checked and not journal.is_open():
            reason = "nothing is checked under Fabric by a callback: use `heldout check`"
            self.reporter.skip("Fabric", reason)
            rank_zero_info(f"Guards: {reason}.")


class ModeCheck(Observer):
    """Checks that dropout and BatchNorm behave as each phase requires.

    Args:
        allow: Waivers, each a check's id or `id:place`.

    Example:
        Trainer(callbacks=[ModeCheck(allow=["dropout-in-eval:decoder.prenet"])])
    """

    def make_checks(self) -> list[Check]:
        return [Modes(self.reporter)]


class LeakageCheck(Observer):
    """Watches the batches of the first epoch and of the test, and compares the splits.

    A data module with `audited = True` has checked its own splits, and is skipped.

    Args:
        allow: Waivers, each a check's id or `id:place`.

    Example:
        Trainer(callbacks=[LeakageCheck(allow=["rows-dropped"])])
    """

    def make_checks(self) -> list[Check]:
        return [Leakage(self.reporter), Epochs(self.reporter)]


class WeightDecayGroups(Observer):
    """Checks what the optimizers do to each parameter, and regroups them on request.

    Args:
        regroup: Whether to move all that `decay_groups` would exempt into groups without decay.
        exempt: Shell-style patterns of further parameters or modules to exempt.
        allow: Waivers, each a check's id or `id:place`.

    Example:
        Trainer(callbacks=[WeightDecayGroups(regroup=True, exempt=["head.*"])])
    """

    def __init__(
        self, regroup: bool = False, exempt: Iterable[str] = (), allow: Iterable[str] = ()
    ) -> None:
        self.regroup = regroup
        self.exempt = (exempt,) if isinstance(exempt, str) else tuple(exempt)
        super().__init__(allow)

    def make_checks(self) -> list[Check]:
        return [Decay(self.reporter, self.regroup, self.exempt)]

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The optimizers' parameters by decay and kind, as plain rows."""
        return self.check_of(Decay).groups


class TestLockout(_WithLock):
    """Refuses `trainer.test` until unlocked, and a second model on a test set without a reason.

    Args:
        unlock: Whether `trainer.test` may run.
        reason: Why the test set is used again, if other weights have been scored on it.
        allow: Waivers, each a check's id or `id:place`.
        ledger: The file that records each use of a test set, if not the project's own.

    Example:
        Trainer(callbacks=[TestLockout(unlock=True)]).test(model, datamodule=data)
    """

    __test__ = False  # for pytest, which collects whatever is called Test*

    def __init__(
        self,
        unlock: bool = False,
        reason: str | None = None,
        allow: Iterable[str] = (),
        ledger: str | PathLike[str] | None = None,
    ) -> None:
        self.unlock, self.reason, self.ledger = unlock, reason, ledger
        super().__init__(allow)

    def make_checks(self) -> list[Check]:
        return [Lock(self.reporter, lambda: (self.unlock, self.reason, self.ledger))]
