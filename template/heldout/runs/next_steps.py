"""Which commands would refuse a run, so that none of them is advised."""

from contextlib import suppress
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule

from heldout.data.datamodule import Data
from heldout.data.subsets import NoSubsets
from heldout.errors import UserError
from heldout.runs.reloaded import ReloadedRun
from heldout.runs.store.folder import Run
from heldout_callbacks import ledger
from heldout_callbacks.fingerprints import Sketch
from heldout_callbacks.hashing import mix


def refused(trained: ReloadedRun) -> dict[str, str]:
    """For each of `final`, `predict` and `diagnose` that cannot take this run, the reason."""
    reasons = {
        "final": why_not_final(trained.module, trained.data),
        "predict": _why_not_predict(trained.module, trained.data),
        "diagnose": _why_not_diagnose(trained),
    }
    return {verb: reason for verb, reason in reasons.items() if reason}


def is_test_spent(trained: ReloadedRun, summary: dict[str, Any]) -> bool:
    """Whether other weights have been scored on the test set, so that `final` needs a reason."""
    run, data = trained.run, trained.data
    with suppress(UserError, ledger.LedgerError):  # `final` names any damage
        if isinstance(data, Data):
            rows = Sketch().add(mix(np.asarray(data.test_row_ids(), dtype=np.uint64)))
            return ledger.count_looks(rows.fingerprint(), ledger.ledger_path(run.root)) > 0
        # A custom data module's test set is not read before `final`. So look instead for a tested
        # run with the same validation rows.
        fingerprint = summary["val_fingerprint"]
        for file in run.path.resolve().parent.glob("*/summary.json"):
            other = Run(file.parent).summary
            if fingerprint and "test" in other and other["val_fingerprint"] == fingerprint:
                return True
    return False


def why_not_final(module: LightningModule, data: LightningDataModule) -> str | None:
    """Return why `final` cannot score this run, with the fix on a second line, or None."""
    if isinstance(data, Data) and not len(data.prepared.index("test")):
        return "this run's split has no test rows.\n  Train again with some held out."
    if type(module).test_step is LightningModule.test_step:
        return f"{type(module).__name__} has no test_step.\n  Add one that logs test/loss."
    if type(data).test_dataloader is LightningDataModule.test_dataloader:
        return f"{type(data).__name__} has no test_dataloader.\n  Add one."
    return None


def _why_not_predict(module: LightningModule, data: LightningDataModule) -> str | None:
    if not isinstance(data, Data):
        return f"{type(data).__name__} does its own preprocessing"
    if type(module).predict_step is LightningModule.predict_step:
        return f"{type(module).__name__} has no predict_step"
    return None


def _why_not_diagnose(trained: ReloadedRun) -> str | None:
    if isinstance(trained.data, Data):
        return None
    try:
        trained.subsets.size("val")
        trained.subsets.matched()
    except NoSubsets as error:
        return str(error)
    return None
