"""Locks the test set, and records each look (a set of weights scored on it) in the ledger."""

import functools
import hashlib
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from heldout_callbacks import journal, ledger
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import GuardError, Reporter
from heldout_callbacks.fingerprints import Digest, Sketch
from heldout_callbacks.hashing import hash_fields, mix
from heldout_callbacks.observe.batches import as_array, fields_of
from heldout_callbacks.observe.callback import rank_zero_info
from heldout_callbacks.observe.loaders import can_reread, rereading
from heldout_callbacks.observe.run import Check, Pass, RunView
from heldout_callbacks.observe.tensors import whole
from heldout_callbacks.selection.monitors import scores

UNLOCK = "build the Trainer with Guards(unlock_test=True) or TestLockout(unlock=True)"
REUSED = "test-set-reused"


class Lock(Check):
    """Refuses a test that is locked or would be a second look, and records any other in the ledger.

    `settings` returns whether the test set is unlocked, the reason, and the ledger's file.
    """

    name = "TestLockout"
    unshielded = ("begin", "begin_evaluation", "end_pass", "end_evaluation")

    def __init__(self, reporter: Reporter, settings: Callable[[], tuple[Any, Any, Any]]) -> None:
        super().__init__(reporter)
        self._settings = settings
        self.looks = 0
        self.test_set: Digest | None = None
        self._weights = ""
        self._stream: Sketch | None = None  # the rows so far, where they cannot be read ahead

    def begin(self, run: RunView) -> None:
        # No later hook comes before test_dataloader().
        unlocked, reason, path = self._settings()
        self._reason = (reason or "").strip() or None
        self._path: Any = Path(path) if path else None
        self._locked = not unlocked and not journal.is_open()
        if run.stage != "test" or not self._locked:
            return
        saver = run.trainer.checkpoint_callback
        saved = getattr(saver, "best_model_path", "") or getattr(saver, "last_model_path", "")
        message = "the test set is locked: each look at it makes it part of selection."
        way = UNLOCK
        if saved:
            message += f" Nothing is lost: the weights are in {saved}."
            way += f" and call trainer.test(model, ..., ckpt_path={str(saved)!r})"
        fix = f"choose on validation; for the final score, {_hint(run) or way}"
        self.reporter.report(finding("test-locked", "error", "", message, fix))

    def prepare(self, run: RunView) -> None:
        if self._locked:
            rank_zero_info(f"The test set is locked. For the final score, {_hint(run) or UNLOCK}.")

    def begin_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        if run.stage != "test":
            return
        self.looks, self.test_set, self._stream = 0, None, None
        if run.smoke_test == "fast_dev_run":
            return
        self._path = self._path or ledger.ledger_path()
        self._weights = weights_fingerprint(run.model)
        row_ids = getattr(run.trainer.datamodule, "test_row_ids", None)
        if row_ids:
            self._enter(run, Sketch().add(mix(np.asarray(row_ids(), dtype=np.uint64))))
            return
        shards = run.gather(_read_ahead([source.loader for source in passes]))
        if None not in shards:
            self._enter(run, _merged(shards))
            return
        self._stream, self._last = Sketch(), passes[-1]
        for source in passes:
            source.readers.append(functools.partial(self._read_stream, run, passes[0], source))

    def _read_stream(self, run: RunView, first: Pass, source: Pass, batch: Any) -> None:
        """Hash a batch. The first is recorded before any score, and `end_pass` records them all."""
        assert self._stream is not None
        with self.reporter.attempt(REUSED):
            self._stream.add(hash_fields(fields_of(batch)))
        if source is first and source.batches == 1:
            self._enter(run, _merged(run.gather(self._stream)), partial=True)

    def end_pass(self, run: RunView, source: Pass) -> None:
        if run.stage == "test" and self._stream is not None and source is self._last:
            self._enter(run, _merged(run.gather(self._stream)))

    def end_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        if run.stage != "test" or self.test_set is None:
            return
        if run.rank == 0:
            ledger.enter_scores(self._path, self._weights, scores(run.trainer))
            for caveat in ledger.caveats(self.test_set, self._weights, self._path):
                self.reporter.report(caveat)
                rank_zero_info(str(caveat))
        if self.looks > 1:
            message = (
                f"this test set has had {self.looks} looks, so it has taken part in selection "
                "and its scores are optimistic."
            )
            note = finding("test-looks", "note", f"look {self.looks}", message)
            self.reporter.report(note)
            rank_zero_info(str(note))

    def _enter(self, run: RunView, sketch: Sketch, partial: bool = False) -> None:
        if not sketch.rows:
            self.reporter.skip(REUSED, "the test batches hold no tensors, arrays or strings")
        fingerprint, self.test_set = sketch.fingerprint(), None
        waived = any(r and REUSED in r.allow for r in (self.reporter, self.reporter.bundle))
        reason = self._reason or ("waived" if waived else None)
        unexplained = not reason and journal.is_open()
        if unexplained:
            reason = "heldout check"
        outcome: Any = None
        if run.rank == 0:
            try:
                outcome = ledger.enter_look(self._path, fingerprint, self._weights, reason, partial)
            except (OSError, ledger.LedgerError) as error:
                outcome = str(error)
        # The other ranks wait here, and so all stop together.
        outcome = run.gather(outcome)[0]
        if isinstance(outcome, str):
            message = f"the look cannot be entered in the ledger: {outcome}."
            fix = "put that right, or name another file in HELDOUT_LEDGER"
            unusable = finding("ledger-unusable", "error", "", message, fix)
            if not journal.is_open():
                raise GuardError(unusable)
            self.reporter.report(unusable)
            return
        entered, looks = outcome
        self.looks = len(looks)
        if entered:  # the ledger's own digest, so that no row's hash goes any further
            self.test_set = next(x["test_set"] for x in looks if x["weights"] == self._weights)
        if not entered or (unexplained and looks[0]["weights"] != self._weights):
            self._refuse(run, [look for look in looks if look["weights"] != self._weights])

    def _refuse(self, run: RunView, looks: list[ledger.Entry]) -> None:
        count = "once" if len(looks) == 1 else f"{len(looks)} times"
        message = (
            f"other weights were scored on this test set {count}, first at {looks[0]['time']} "
            f"(see {self._path}). Choosing between test scores makes the winner's too high."
        )
        way = 'pass reason="..." to Guards or TestLockout'
        if _hint(run):
            way = f'{_hint(run)} with --reason "..."'
        fix = f"compare on validation; to look again on the record, {way}"
        self.reporter.report(finding(REUSED, "error", "", message, fix))


def _hint(run: RunView) -> str:
    return getattr(run.trainer.datamodule, "unlock_hint", "")


def _merged(shards: list[Sketch]) -> Sketch:
    return functools.reduce(Sketch.merge, shards, Sketch())


def _read_ahead(loaders: list[Any]) -> Sketch | None:
    """Sketch the loaders' rows in an extra pass, or return None if they cannot be read twice."""
    if not all(map(can_reread, loaders)):
        return None
    sketch = Sketch()
    try:
        for loader in loaders:
            with rereading(loader) as batches:
                # Random crops or masks must not make the same rows look like a new test set.
                random.seed(0)
                np.random.seed(0)
                torch.default_generator.manual_seed(0)
                for batch in batches:
                    sketch.add(hash_fields(fields_of(batch)))
    except Exception:
        return None  # if the data is at fault, the real pass will say so
    return sketch


def weights_fingerprint(module: nn.Module) -> str:
    """Hash the weights' values, regardless of how they are named, wrapped, sharded or placed.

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
