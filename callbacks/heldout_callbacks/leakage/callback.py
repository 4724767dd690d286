"""The check that held-out rows are really held out, and are each scored once, unchanged."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from heldout_callbacks._internal.batches import as_array
from heldout_callbacks._internal.check import Check
from heldout_callbacks._internal.hashing import mix
from heldout_callbacks._internal.loaders import can_reread, each_loader, from_all_ranks
from heldout_callbacks._internal.tensors import snapshot
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage import compare, coverage
from heldout_callbacks.leakage import splits as sides
from heldout_callbacks.leakage.recorder import MOST_BATCHES, Seen, Split
from heldout_callbacks.leakage.splits import Side


@dataclass
class History:
    """The rows that a model was trained on and chosen by."""

    train: Side | None = None
    vals: list[Side] = field(default_factory=list)
    weights: bytes = b""  # a glance at them when the fit ended
    stored: dict[str, Any] = field(default_factory=dict)


@dataclass
class Run:
    """What one call of fit, validate or test has shown so far."""

    stage: str = ""  # empty when there is nothing to watch
    restored: History | None = None
    history: History = field(default_factory=History)
    earlier: Side | None = None  # what these weights were trained on before this fit
    training: Seen | None = None  # while the first epoch is being watched
    trained: Split | None = None
    first_step: int = 0
    passes: int = 0  # over the evaluation loaders, the sanity check aside
    evaluating: list[Seen] = field(default_factory=list)
    first: list[Split] = field(default_factory=list)  # the first pass
    sanity: list[Seen] = field(default_factory=list)
    judged: bool = False


class LeakageCheck(Check):
    """Watches the batches of the first epoch and of the test, and compares the splits."""

    def __init__(self, allow: Iterable[str] = ()) -> None:
        super().__init__(allow)
        self._run = Run()
        self._histories: weakref.WeakKeyDictionary[LightningModule, History]
        self._histories = weakref.WeakKeyDictionary()
        self._fits = 0
        self._only: History | None = None  # if there was one fit, a reloaded model came from it
        self._datamodule: weakref.ref | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned processes get the waivers, and none of the data.
        return type(self), (), {"reporter": self.reporter}

    def state_dict(self) -> dict[str, Any]:
        return (self._run.history.stored or getattr(self._run.restored, "stored", {})).copy()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("format") == 1:
            train, *vals = map(Side.restored, state_dict["sides"])
            self._run.restored = History(train, vals, stored=state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        datamodule = getattr(trainer, "datamodule", None)
        short = getattr(trainer, "fast_dev_run", False) or getattr(trainer, "overfit_batches", 0)
        self._run = Run("" if short or getattr(datamodule, "audited", False) else stage)
        if datamodule is not None:
            self._datamodule = weakref.ref(datamodule)

    def _report(self, findings: Iterable[Finding]) -> None:
        with self.reporter.attempt("leakage"):
            self.reporter.report_each(findings)

    def _known(self, module: LightningModule) -> History:
        """The fullest account there is of where the module's weights come from."""
        restored = self._run.restored
        if restored is None:
            own = self._histories.get(module)
            if own and own.train and self._fits > 1 and own.weights != _glance(module):
                return History()  # they may have been loaded from any of the fits
            return own or self._only or History()
        known = [*self._histories.values(), self._only]
        return next(
            (h for h in known if h and h.stored.get("id") == restored.stored["id"]), restored
        )

    # ------------------------------------------------------------------------ training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if not run.stage:
            return
        run.training, run.first_step = Seen(trainer.world_size), trainer.global_step
        drawn = None
        with self.reporter.attempt("leakage"):
            before = self._histories.get(pl_module)
            if run.restored or (before and before.weights == _glance(pl_module) != b""):
                run.earlier = self._known(pl_module).train
            self._fits += 1
            self._histories[pl_module] = run.history
            self._only = run.history if self._fits == 1 else None
            loader = _train_loader(trainer)
            if coverage.is_sharded(loader) and (chosen := coverage.selections(loader)):
                drawn = [int(mix(part.rows.astype(np.uint64)).sum()) for part in chosen]
        everyone = from_all_ranks(drawn)
        if any(other != everyone[0] for other in everyone):
            self.reporter.report(sides.ranks_differ())

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._run.training is not None:
            self._run.training.add(batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if run.stage and not run.judged and trainer.global_step > run.first_step:
            self._stop_watching_training(trainer)
            if run.passes or not trainer.enable_validation:
                self._judge_fit(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run.stage and not self._run.judged:
            self._judge_fit(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run.stage:
            self._run.history.weights = _glance(pl_module)

    def _stop_watching_training(self, trainer: Trainer) -> None:
        run = self._run
        if run.training is not None:
            limited = _limited(trainer.limit_train_batches) or not trainer.is_last_batch
            loader = _train_loader(trainer)
            run.trained = sides.split_of(run.training, loader, limited, "train", self.reporter)
            run.training = None

    def _judge_fit(self, trainer: Trainer) -> None:
        run = self._run
        self._stop_watching_training(trainer)
        run.judged, history = True, run.history
        history.train = train = self._gather("train", run.trained, _train_loader(trainer))
        history.vals = vals = self._gather_first("val", each_loader(trainer.val_dataloaders))
        hashes = [values.sum() for s in (train, *vals) for values in s.split.hashes.values()]
        stored = [side.stored() for side in (train, *vals)]
        history.stored = {"format": 1, "id": str(list(map(int, hashes))), "sides": stored}

        self._report(sides.validation_findings(train, vals))
        self._report(sides.repeats(vals, train))
        if run.earlier and vals and not vals[0].share_in(train):
            self._report(sides.redrawn(run.earlier, vals[0]))
        if train.split.target is None:
            self.reporter.skip("target-in-inputs", "no one field of a batch is plainly the target")
        self._report(compare.target_in_inputs(train.split))
        self._report(sides.preprocessing([train, *vals], self.reporter))

    # ---------------------------------------------------------------------- evaluation

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        run.evaluating = []
        run.passes += not trainer.sanity_checking
        # The first pass is watched whole; the sanity check and passes 2, 4, 8... only start.
        if run.stage and not run.passes & (run.passes - 1):
            self._start_pass(trainer, pl_module, "val", each_loader(trainer.val_dataloaders))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if not run.stage:
            return
        run.passes, run.history = 1, self._known(pl_module)
        loaders = each_loader(trainer.test_dataloaders)
        self._start_pass(trainer, pl_module, "test", loaders)
        for (name, loader), batches in zip(
            _named("test", loaders), trainer.num_test_batches, strict=False
        ):
            # What the row numbers show is refused before anything is scored.
            side = Side(name, Split({}), coverage.selections(loader))
            self._report(sides.test_overlaps(side, run.history.train, run.history.vals))
            if coverage.rows_in(loader) and batches < len(loader):
                message = f"limit_test_batches scores only {batches} of {len(loader)} batches."
                fix = "score the whole test set"
                self._report([Finding("rows-dropped", "test_set", "warning", name, message, fix)])
            if can_reread(loader):
                self._report(sides.reread_changes(loader, name))

    def _start_pass(
        self, trainer: Trainer, module: LightningModule, use: str, loaders: list[Any]
    ) -> None:
        run = self._run
        batches = MOST_BATCHES if run.passes == 1 else 2
        run.evaluating = [Seen(trainer.world_size, batches) for _ in loaders]
        if run.passes == 1:
            for name, loader in _named(use, loaders):
                drops_padding = getattr(module, "drops_padding", False)
                self._report(coverage.miscounts(loader, name, drops_padding))

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._run.evaluating:
            self._run.evaluating[dataloader_idx].add(batch)

    on_test_batch_start = on_validation_batch_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if not run.stage:
            return
        if trainer.sanity_checking:
            run.sanity = run.evaluating
            return
        loaders = each_loader(trainer.val_dataloaders)
        again = run.evaluating
        if run.passes == 1:
            self._finish_first("val", loaders, _limited(trainer.limit_val_batches))
            again, run.sanity = run.sanity, []
        for (name, loader), first, seen in zip(
            _named("val", loaders), run.first, again, strict=False
        ):
            if sides.rereads_alike(loader, first, sanity=run.passes == 1):
                self._report(sides.changes(first, seen.split(), name))
        if run.stage == "validate":
            self._judge_validate(pl_module, loaders)
        elif not run.judged and trainer.global_step - run.first_step >= MOST_BATCHES:
            self._judge_fit(trainer)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if not run.stage:
            return
        loaders = each_loader(trainer.test_dataloaders)
        self._finish_first("test", loaders, _limited(trainer.limit_test_batches))
        tests, train = self._gather_first("test", loaders), run.history.train
        if train is None:
            self.reporter.skip("test-in-training", "nothing is known of these weights' training")
        for test in tests:
            self._report(sides.test_overlaps(test, train, run.history.vals))
        self._report(sides.repeats(tests, train))
        if train and train.split.sample:
            said = {finding.check for finding in self.findings}
            found = (compare.kinship(test.split, train.split, test.name) for test in tests)
            self._report(finding for finding in found if finding and finding.check not in said)
            self._report(sides.preprocessing([train, *run.history.vals, *tests], self.reporter))

    def _judge_validate(self, module: LightningModule, loaders: list[Any]) -> None:
        history = self._histories[module] = self._known(module)
        vals = self._gather_first("val", loaders)
        self._report(sides.repeats(vals, history.train))
        new = [val for val in vals if all(val.share_in(old) < 0.9 for old in history.vals)]
        history.vals = history.vals[:8] + new
        owner = (self._datamodule and self._datamodule()) or module
        if new:
            self._report(sides.validating_on_test(owner, new))

    def _finish_first(self, use: str, loaders: list[Any], limited: bool) -> None:
        run = self._run
        run.first = []
        for (name, loader), seen in zip(_named(use, loaders), run.evaluating, strict=False):
            run.first.append(sides.split_of(seen, loader, limited, name, self.reporter))
            if seen.ranks == 1 and not limited and not seen.cut_short:
                self._report(coverage.shortfall(loader, seen.rows, seen.first_rows, name))
        run.evaluating = []

    def _gather_first(self, use: str, loaders: list[Any]) -> list[Side]:
        named = list(zip(_named(use, loaders), self._run.first, strict=False))
        return [self._gather(name, split, loader) for (name, loader), split in named]

    def _gather(self, name: str, split: Split | None, loader: Any) -> Side:
        shards = from_all_ranks(split or Split({}))
        with self.reporter.attempt(f"leakage:{name}"):
            return Side.of(name, shards, loader)
        return Side(name, Split({}))


def _named(use: str, loaders: list[Any]) -> list[tuple[str, Any]]:
    return [(f"{use}.{i}" if len(loaders) > 1 else use, loader) for i, loader in enumerate(loaders)]


def _train_loader(trainer: Trainer) -> Any:
    """The loader whose rows make up most of a batch, if there are several."""
    loaders = each_loader(trainer.train_dataloader)
    return max(loaders, key=lambda loader: getattr(loader, "batch_size", 0) or 0, default=None)


def _limited(limit: float) -> bool:
    return not (isinstance(limit, float) and limit == 1)


def _glance(module: LightningModule) -> bytes:
    """A few values of the last trained tensor: enough to tell that weights were reset."""
    last = [p for p in module.parameters() if p.requires_grad][-1:]
    return b"".join(as_array(snapshot(p)).tobytes() for p in last)
