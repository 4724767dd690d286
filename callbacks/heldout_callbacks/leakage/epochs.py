"""Checks that what is random in a training loader differs from one epoch to the next."""

import functools
import multiprocessing
from typing import Any

import torch

from heldout_callbacks.catalogue import finding
from heldout_callbacks.hashing import hash_fields
from heldout_callbacks.leakage.duplicates import FEWEST_ROWS
from heldout_callbacks.leakage.recorder import WIDEST
from heldout_callbacks.observe.batches import fields_of
from heldout_callbacks.observe.loaders import rereading
from heldout_callbacks.observe.run import Check, Pass, RunView
from heldout_callbacks.observe.samplers import is_shuffled, readable_rows

OPENING_ROWS = 32  # the first rows of each epoch that are compared; no two shuffles share so many


class Epochs(Check):
    name, covers = "epochs-repeat", ("epochs-repeat",)

    def begin(self, run: RunView) -> None:
        self._openings: dict[Pass, list[int]] = {}  # a hash of each of a pass's first rows
        # The first epoch's opening, and what `_read_by_new_worker` gave after it.
        self._first: tuple[list[int], list[list[int]]] | None = None
        self._done = bool(run.smoke_test) or run.audited

    close = begin

    def begin_pass(self, run: RunView, source: Pass) -> None:
        if source.phase in ("train", "") and source.number < 2 and not self._done:
            self._openings[source] = []
            source.readers.append(functools.partial(self._read, self._openings[source]))

    def _read(self, hashes: list[int], batch: Any) -> None:
        if len(hashes) < OPENING_ROWS:
            with self.reporter.attempt(self.name):
                hashes += hash_fields(fields_of(batch, WIDEST)).tolist()

    def end_pass(self, run: RunView, source: Pass) -> None:
        opening, loader = self._openings.pop(source, []), source.loader
        if source.phase != "train" or len(set(opening)) < FEWEST_ROWS or self._done:
            return
        if source.batches < 2:
            return  # one graph, say, whose nodes no shuffle reorders
        if self._first is None:
            self._first = opening, _read_by_new_worker(loader, seed=0)
            return
        (earlier, reads), self._done = self._first, True
        augments = bool(reads) and reads[0] != reads[1]
        if opening == earlier and is_shuffled(loader):
            message = "the loader shuffles, but two epochs began with the same rows in one order."
            fix = "call sampler.set_epoch(epoch), and seed once and not in every epoch"
        elif opening == earlier and (augments or _is_random_in_process(loader)):
            message = "the rows are augmented at random, but came out the same in two epochs."
            fix = "seed once, and not in every epoch or with a fixed number in worker_init_fn"
        elif augments and reads == _read_by_new_worker(loader, seed=1):
            message = "each epoch's workers start from one random state, so augmentations repeat."
            fix = "seed each worker from torch.utils.data.get_worker_info().seed"
        else:
            return
        self.reporter.report(finding("epochs-repeat", "warning", "train", message, fix))


def _read_twice(loader: Any, seed: int) -> list[list[int]]:
    """The hashes of the loader's first few rows, from two reads in a row by one worker."""
    rows = readable_rows(loader)
    if not len(rows):
        return []
    with rereading(loader, [rows[: min(loader.batch_size, FEWEST_ROWS)].tolist()] * 2) as batches:
        batches.generator = torch.Generator().manual_seed(seed)  # from which torch seeds a worker
        return [hash_fields(fields_of(batch, WIDEST)).tolist() for batch in batches]


def _read_by_new_worker(loader: Any, seed: int) -> list[list[int]]:
    """`_read_twice` by a new worker, or nothing if workers persist or are slow to start."""
    if not getattr(loader, "num_workers", 0) or loader.persistent_workers:
        return []
    context = loader.multiprocessing_context or multiprocessing
    return _read_twice(loader, seed) if context.get_start_method() == "fork" else []


def _is_random_in_process(loader: Any) -> bool:
    """Whether two reads differ. Ask only of a loader that resets its own random state."""
    reads = [] if getattr(loader, "num_workers", 1) else _read_twice(loader, seed=0)
    return bool(reads) and reads[0] != reads[1]
