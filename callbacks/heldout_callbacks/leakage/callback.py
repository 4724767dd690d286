"""The check that held-out rows are really held out, and are each scored once, unchanged."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage import compare, coverage, ranks, rereads, splits
from heldout_callbacks.leakage.duplicates import overlap_finding
from heldout_callbacks.leakage.history import Histories, History
from heldout_callbacks.leakage.reads import Reads
from heldout_callbacks.leakage.recorder import MOST_BATCHES, Record, Recorder
from heldout_callbacks.leakage.splits import Split
from heldout_callbacks.observe.check import Check
from heldout_callbacks.observe.lightning_state import debug_option
from heldout_callbacks.observe.loaders import each_loader, from_all_ranks, is_audited
from heldout_callbacks.observe.tensors import sample_of_weights

_BY_COLUMNS = ("near-copies", "groups-across-splits", "windows-overlap", "scale-differs")
_BY_LABELS = ("class-missing", "label-shift")
_BY_TRAINING_ROWS = ("target-in-inputs", "one-class-batches", "ranks-overlap")
_BY_ROWS = (
    *("validation-in-training", "split-redrawn", "rows-counted-twice", "evaluation-inputs-change"),
    *("scaler-saw-held-out", *_BY_COLUMNS, *_BY_LABELS),
)


@dataclass
class Run:
    """What one call of fit, validate or test has shown so far."""

    stage: str = ""  # empty when there is nothing to watch
    restored: History | None = None
    history: History = field(default_factory=History)
    earlier: Split | None = None  # what these weights were trained on before this fit
    training: Recorder | None = None  # while the first epoch is being watched
    trained: Record | None = None
    first_step: int = 0
    passes: int = 0  # over the evaluation loaders, the sanity check aside
    evaluating: list[Recorder] = field(default_factory=list)
    first: list[Record] = field(default_factory=list)  # the first pass
    sanity: list[Recorder] = field(default_factory=list)
    reads: dict[str, Reads] = field(default_factory=dict)  # of each loader's first step
    listening: Reads | None = None
    judged: bool = False


class LeakageCheck(Check):
    """Watches the batches of the first epoch and of the test, and compares the splits.

    A data module with `audited = True` has checked its own splits, and is passed over.

    Args:
        allow: Waivers, each a check's id or `id:place`.

    Example:
        Trainer(callbacks=[LeakageCheck(allow=["near-copies"])])
    """

    fit_checks = (*_BY_TRAINING_ROWS, "ranks-split-differently")
    validation_checks = (*_BY_ROWS, "rows-dropped", "padded-evaluation")

    def _reset(self) -> None:
        self._run = Run()
        self._histories = Histories()
        self._datamodule: weakref.ref | None = None

    def state_dict(self) -> dict[str, Any]:
        return (self._run.history.stored or getattr(self._run.restored, "stored", {})).copy()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("format") == 1:
            self._run.restored = History.restored(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        datamodule = getattr(trainer, "datamodule", None)
        short = debug_option(trainer)
        self._run = Run("" if short or is_audited(trainer) else stage)
        if short:
            self.reporter.skip("leakage", f"{short} is on", _BY_ROWS + self.fit_checks)
        if datamodule is not None:
            self._datamodule = weakref.ref(datamodule)

    def _report(self, findings: Iterable[Finding | None]) -> None:
        with self.reporter.attempt("leakage"):
            self.reporter.report_each(findings)

    # ------------------------------------------------------------------------ training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if not run.stage:
            return
        run.training, run.first_step = Recorder(trainer.world_size), trainer.global_step
        plan: ranks.Plan = (), None
        with self.reporter.attempt("leakage"):
            run.earlier = self._histories.begin(pl_module, run.history, run.restored)
            plan = ranks.plan_of(_train_loader(trainer))
        self._report(ranks.judge_plans(from_all_ranks(plan)))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._run.training is not None:
            self._run.training.add(batch)
            if self._run.training.batches == 1:
                self._awaits_batch_end = True
                self._listen("train", trainer, batch, -1)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if reads := self._run.listening:
            self._run.listening = None
            reads.finish()

    on_validation_batch_end = on_test_batch_end = on_train_batch_end  # type: ignore[assignment]
    on_exception = on_train_batch_end  # type: ignore[assignment]

    def _listen(self, use: str, trainer: Trainer, batch: Any, index: int) -> None:
        reads = Reads(trainer.lightning_module, batch)
        if self._run.listening:  # a step that was skipped
            self._run.listening.stop()
        if reads.start(trainer, batch, index):
            self._run.listening = self._run.reads[use] = reads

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
            self._run.history.weights = sample_of_weights(pl_module)

    def _stop_watching_training(self, trainer: Trainer) -> None:
        run = self._run
        if run.training is not None:
            limited = _limited(trainer.limit_train_batches) or not trainer.is_last_batch
            loader = _train_loader(trainer)
            usage = run.reads["train"].usage if "train" in run.reads else None
            single = run.training.batches == 1 and not getattr(loader, "batch_size", None)
            if single and (usage is None or usage.cuts or not usage.used):
                # As with a graph, which goes whole into every split with a mask for each.
                self._skip_rows("train", "its one batch need not be made of separate examples")
            else:
                run.trained = self._record("train", run.training, loader, limited)
            run.training = None

    def _judge_fit(self, trainer: Trainer) -> None:
        run = self._run
        self._stop_watching_training(trainer)
        run.judged = True
        train = self._gather("train", run.trained, _train_loader(trainer))
        vals = self._gather_first("val", each_loader(trainer.val_dataloaders))
        run.history.record(train, vals)

        self._report(splits.validation_findings(train, vals, self.reporter))
        self._report(splits.repeats(vals, train))
        if run.earlier and vals and not vals[0].fraction_in(train):
            self._report(splits.redrawn(run.earlier, vals[0]))
        if len(train.record):
            self._judge_training_rows(trainer, train, vals)
            self._report(splits.preprocessing([train, *vals], self.reporter))
        elif {"train", "val"} <= run.reads.keys():  # one graph or series, with a mask for each
            usages = run.reads["val"].usage, run.reads["train"].usage
            self._report([splits.scored_twice(*usages, overlap_finding("val", "train", 1), False)])

    def _judge_training_rows(self, trainer: Trainer, train: Split, vals: list[Split]) -> None:
        record, resampled = train.record, coverage.is_resampled(_train_loader(trainer))
        if record.flattened:
            reason = "rows are graphs or whole objects, so only exact copies are looked for"
            self.reporter.skip("near-copies", reason, (*_BY_COLUMNS, "target-in-inputs"))
        if not record.target:
            reason = "no one value of a row is plainly its target"
            self.reporter.skip("target-in-inputs", reason, (*_BY_LABELS, "one-class-batches"))
        accumulated = trainer.accumulate_grad_batches
        self._report(splits.training_findings(train, vals, accumulated, resampled))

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
        run.passes, run.history = 1, self._histories.known(pl_module, run.restored)
        loaders = each_loader(trainer.test_dataloaders)
        self._start_pass(trainer, pl_module, "test", loaders)
        for (name, loader), batches in zip(
            _named("test", loaders), trainer.num_test_batches, strict=False
        ):
            # What the row numbers show is refused before anything is scored.
            test = Split(name, Record({}), coverage.selections(loader))
            if not any(val.record.usage.cuts for val in run.history.vals):
                self._report(self._test_overlaps(test, by_number=True))
            if coverage.rows_in(loader) and batches < len(loader):
                message = f"limit_test_batches scores only {batches} of {len(loader)} batches."
                fix = "score the whole test set"
                self._report([Finding("rows-dropped", "test_set", "warning", name, message, fix)])
            self._report(rereads.changes_ahead(loader, name))

    def _start_pass(
        self, trainer: Trainer, module: LightningModule, use: str, loaders: list[Any]
    ) -> None:
        run = self._run
        batches = MOST_BATCHES if run.passes == 1 else 2
        run.evaluating = [Recorder(trainer.world_size, batches) for _ in loaders]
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
        run = self._run
        if run.evaluating:
            run.evaluating[dataloader_idx].add(batch)
            if batch_idx == 0 and run.passes <= 1:
                use = "test" if trainer.testing else "val"
                name = _named(use, run.evaluating)[dataloader_idx][0]
                self._listen(name, trainer, batch, batch_idx)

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
            same_rows = rereads.starts_alike(loader, first, sanity=run.passes == 1)
            self._report(rereads.changes(first, seen.record(), name, same_rows))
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
            self._report(self._test_overlaps(test))
        self._report(splits.repeats(tests, train))
        if train and train.record.sample:
            said = {finding.check for finding in self.findings}
            fresh = [test for test in tests if not test.fraction_in(train)]
            found = itertools.chain(
                (compare.dependence(test.record, train.record, test.name) for test in fresh),
                splits.unlike_training(train, fresh, resampled=True),
            )
            self._report(finding for finding in found if finding and finding.check not in said)
            self._report(splits.preprocessing([train, *run.history.vals, *tests], self.reporter))

    def _test_overlaps(self, test: Split, by_number: bool = False) -> Iterator[Finding | None]:
        history = self._run.history
        for other in filter(None, [history.train, *history.vals]):
            # All the rows in both: whether the step cuts them by time is yet to be seen.
            if not (by_number and other is history.train and test.fraction_in(other) == 1):
                yield splits.overlaps(test, other, self.reporter)

    def _judge_validate(self, module: LightningModule, loaders: list[Any]) -> None:
        history = self._histories.of[module] = self._histories.known(module, self._run.restored)
        vals = self._gather_first("val", loaders)
        self._report(splits.repeats(vals, history.train))
        new = [val for val in vals if all(val.fraction_in(old) < 0.9 for old in history.vals)]
        history.vals = history.vals[:8] + new
        owner = (self._datamodule and self._datamodule()) or module
        if new:
            self._report(splits.validating_on_test(owner, new))

    def _finish_first(self, use: str, loaders: list[Any], limited: bool) -> None:
        run = self._run
        run.first = []
        for (name, loader), seen in zip(_named(use, loaders), run.evaluating, strict=False):
            run.first.append(self._record(name, seen, loader, limited))
            if seen.ranks == 1 and not limited and not seen.cut_short:
                self._report(coverage.shortfall(loader, seen.rows, seen.first_rows, name))
        run.evaluating = []

    def _record(self, name: str, recorder: Recorder, loader: Any, limited: bool) -> Record:
        """It never fails, since the other ranks wait for it."""
        with self.reporter.attempt(f"leakage:{name}", _BY_ROWS):
            record = splits.record_of(recorder, self._run.reads.get(name), loader, limited)
            if isinstance(record, Record):
                return record
            self._skip_rows(name, record)
        return Record({})

    def _skip_rows(self, name: str, reason: str) -> None:
        covers = _BY_ROWS + (_BY_TRAINING_ROWS if name == "train" else ())
        self.reporter.skip(f"leakage:{name}", reason, covers)

    def _gather_first(self, use: str, loaders: list[Any]) -> list[Split]:
        named = list(zip(_named(use, loaders), self._run.first, strict=False))
        return [self._gather(name, record, loader) for (name, loader), record in named]

    def _gather(self, name: str, record: Record | None, loader: Any) -> Split:
        shards = from_all_ranks(record or Record({}))
        with self.reporter.attempt(f"leakage:{name}"):
            return Split.of(name, shards, loader)
        return Split(name, Record({}))


def _named(use: str, loaders: list[Any]) -> list[tuple[str, Any]]:
    return [(f"{use}.{i}" if len(loaders) > 1 else use, loader) for i, loader in enumerate(loaders)]


def _train_loader(trainer: Trainer) -> Any:
    """The loader whose rows make up most of a batch, if there are several."""
    loaders = each_loader(trainer.train_dataloader)
    return max(loaders, key=lambda loader: getattr(loader, "batch_size", 0) or 0, default=None)


def _limited(limit: float) -> bool:
    return not (isinstance(limit, float) and limit == 1)
