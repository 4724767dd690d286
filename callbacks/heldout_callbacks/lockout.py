"""The lock on the test set, and the entry of each look in the ledger."""

import functools
import hashlib
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from heldout_callbacks import journal
from heldout_callbacks import ledger as book
from heldout_callbacks.findings import Finding, GuardError
from heldout_callbacks.fingerprints import Fingerprint, Sketch
from heldout_callbacks.hashing import hash_fields, mix
from heldout_callbacks.observe.batches import as_array, fields_of
from heldout_callbacks.observe.check import Check
from heldout_callbacks.observe.loaders import can_reread, each_loader, from_all_ranks, rereading
from heldout_callbacks.observe.tensors import whole
from heldout_callbacks.selection.monitors import scores

UNLOCK = "build the Trainer with Guards(unlock_test=True) or TestLockout(unlock=True)"
REUSED = "test-set-reused"


class TestLockout(Check):
    """Refuses `trainer.test` until unlocked, and a second model on a test set without a reason.

    Args:
        unlock: Whether `trainer.test` may run.
        reason: Why other weights are scored on a test set that has had its look.
        allow: Waivers, each a check's id or `id:place`.
        ledger: The file of test looks, if not the project's own.

    Example:
        Trainer(callbacks=[TestLockout(unlock=True)]).test(model, datamodule=data)
    """

    __test__ = False  # for pytest, which collects whatever is called Test*
    observer = False

    def __init__(
        self,
        unlock: bool = False,
        reason: str | None = None,
        allow: Iterable[str] = (),
        ledger: str | PathLike[str] | None = None,
    ) -> None:
        super().__init__(allow)
        self.unlock = unlock
        self.reason = (reason or "").strip() or None
        self.ledger = ledger
        self.looks = 0
        self.test_set: Fingerprint | None = None

    def _reset(self) -> None:
        self._weights = ""
        self._stream: Sketch | None = None  # the rows so far, where they cannot be read ahead

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # No later hook comes before test_dataloader().
        if stage != "test" or self.unlock or journal.is_open():
            return
        saver: Any = trainer.checkpoint_callback
        saved = getattr(saver, "best_model_path", "") or getattr(saver, "last_model_path", "")
        message = "the test set is locked: each look at it makes it part of selection."
        way = UNLOCK
        if saved:
            message += f" Nothing is lost: the weights are in {saved}."
            way += f" and call trainer.test(model, ..., ckpt_path={str(saved)!r})"
        fix = f"choose on validation; for the final score, {_hint(trainer) or way}"
        self.reporter.report(Finding("test-locked", "test_set", "error", "", message, fix))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.unlock and not journal.is_open():
            way = _hint(trainer) or UNLOCK
            rank_zero_info(f"The test set is locked. For the final score, {way}.")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.looks, self.test_set, self._stream = 0, None, None
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self._weights = weights_fingerprint(pl_module)
        if row_ids := getattr(getattr(trainer, "datamodule", None), "test_row_ids", None):
            self._enter(trainer, Sketch().add(mix(np.asarray(row_ids(), dtype=np.uint64))))
            return
        shards = from_all_ranks(_read_ahead(each_loader(trainer.test_dataloaders)))
        if None in shards:
            self._stream = Sketch()
        else:
            self._enter(trainer, _merged(shards))

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._stream is None:
            return
        with self.reporter.attempt(REUSED):
            self._stream.add(hash_fields(fields_of(batch)))
        # A stream is entered by its first batch, before any score, and again when it is whole.
        if batch_idx == 0 and dataloader_idx == 0:
            self._enter(trainer, _merged(from_all_ranks(self._stream)), partial=True)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stream is not None:
            self._enter(trainer, _merged(from_all_ranks(self._stream)))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.test_set is None:
            return
        if trainer.is_global_zero:
            book.enter_scores(self._path, self._weights, scores(trainer))
        if self.looks > 1:
            message = (
                f"this test set has had {self.looks} looks, so it has taken part in selection "
                "and its scores are optimistic."
            )
            note = Finding("test-looks", "test_set", "note", f"look {self.looks}", message, "")
            self.reporter.report(note)
            rank_zero_info(str(note))

    @property
    def _path(self) -> Path:
        return Path(self.ledger or book.ledger_path())

    def _enter(self, trainer: Trainer, sketch: Sketch, partial: bool = False) -> None:
        if not sketch.rows:
            self.reporter.skip(REUSED, "the test batches hold no tensors, arrays or strings")
        self.test_set = sketch.fingerprint()
        waived = any(r and REUSED in r.allow for r in (self.reporter, self.reporter.bundle))
        reason = self.reason or ("waived" if waived else None)
        unexplained = not reason and journal.is_open()
        reason = "heldout check" if unexplained else reason
        outcome: Any = None
        if trainer.is_global_zero:
            try:
                outcome = book.enter_look(self._path, self.test_set, self._weights, reason, partial)
            except (OSError, book.LedgerError) as error:
                outcome = str(error)
        # The other ranks wait here, and so all stop together.
        outcome = from_all_ranks(outcome)[0]
        if isinstance(outcome, str):
            message = f"the look cannot be entered in the ledger: {outcome}."
            fix = "put that right, or name another file in HELDOUT_LEDGER"
            unusable = Finding("ledger-unusable", "test_set", "error", "", message, fix)
            if not journal.is_open():
                raise GuardError(unusable)
            self.test_set = None
            self.reporter.report(unusable)
            return
        entered, looks = outcome
        self.looks = len(looks)
        if not entered:
            self._refuse(trainer, looks)
        elif unexplained and looks[0]["weights"] != self._weights:
            self._refuse(trainer, [look for look in looks if look["weights"] != self._weights])

    def _refuse(self, trainer: Trainer, looks: list[book.Entry]) -> None:
        count = "once" if len(looks) == 1 else f"{len(looks)} times"
        message = (
            f"other weights were scored on this test set {count}, first at {looks[0]['time']} "
            f"(see {self._path}). Choosing between test scores makes the winner's too high."
        )
        hint = _hint(trainer)
        way = (
            f'{hint} with --reason "..."' if hint else 'pass reason="..." to Guards or TestLockout'
        )
        fix = f"compare on validation; to look again on the record, {way}"
        self.reporter.report(Finding(REUSED, "test_set", "error", "", message, fix))


def _hint(trainer: Trainer) -> str:
    return getattr(getattr(trainer, "datamodule", None), "unlock_hint", "")


def _merged(shards: list[Sketch]) -> Sketch:
    return functools.reduce(Sketch.merge, shards, Sketch())


def _read_ahead(loaders: list[Any]) -> Sketch | None:
    if not all(map(can_reread, loaders)):
        return None
    sketch = Sketch()
    try:
        for loader in loaders:
            with rereading(loader) as batches:
                for batch in batches:
                    sketch.add(hash_fields(fields_of(batch)))
    except Exception:
        return None  # if the data is at fault, the real pass will say so
    return sketch


def weights_fingerprint(module: nn.Module) -> str:
    """The same for the same values, however they are named, wrapped, sharded or placed.

    Sharded weights are gathered one tensor at a time, so every rank must call this.
    """
    digests = []
    for value in module.state_dict().values():
        if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
            continue
        value = whole(value)
        if value.is_quantized:
            value = value.dequantize()
        digests.append(hashlib.sha256(as_array(value.to_dense()).ravel().data).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
