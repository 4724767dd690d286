"""The check that held-out rows are really held out, and are each scored once, unchanged."""

import functools
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Reporter
from heldout_callbacks.leakage import coverage, overlap, ranks, rereads
from heldout_callbacks.leakage.history import Histories, History
from heldout_callbacks.leakage.labels import find_label_fault, find_unmixed_batches
from heldout_callbacks.leakage.preprocessing import find_scalers
from heldout_callbacks.leakage.recorder import MOST_BATCHES, Record, Recorder
from heldout_callbacks.leakage.shift import find_scale_mismatches
from heldout_callbacks.leakage.splits import Split, find_repeats, record_of
from heldout_callbacks.leakage.target_leakage import find_target_in_inputs
from heldout_callbacks.leakage.usage import usage_of
from heldout_callbacks.observe.lightning_state import passed_test_loaders
from heldout_callbacks.observe.run import Check, Pass, RunView, Step
from heldout_callbacks.observe.samplers import is_resampled, rows_in
from heldout_callbacks.observe.tensors import sample_of_weights
from heldout_callbacks.selection.monitors import monitors

MOST_LOADERS = 16  # the most held-out loaders that are recorded in one run
# Check ids, grouped by what they need. Where that is missing, the group is listed as unchecked.
_BY_COLUMNS = ("groups-across-splits", "windows-overlap", "scale-differs")
_BY_LABELS = ("class-missing", "labels-swapped")
_BY_TRAINING_ROWS = ("target-in-inputs", "one-class-batches", "ranks-overlap")
_BY_ROWS = (
    *("validation-in-training", "split-redrawn", "rows-counted-twice", "evaluation-inputs-change"),
    *("scaler-saw-held-out", *_BY_COLUMNS, *_BY_LABELS),
)


class Leakage(Check):
    """Records the first pass over each loader, and the start of some later ones."""

    name, covers = "leakage", _BY_ROWS + _BY_TRAINING_ROWS

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self._histories = Histories()
        self._datamodule: weakref.ref | None = None

    def begin(self, run: RunView) -> None:
        self._watching = not run.smoke_test and not run.audited and run.stage != "rescore"
        self._recorders: MutableMapping[Pass, Recorder] = weakref.WeakKeyDictionary()
        self._sanity: dict[str, Recorder] = {}
        self._train: Split | None = None
        self._held: dict[str, Split] = {}
        self._history = History()
        self._restored: History | None = None
        self._earlier: Split | None = None  # what these weights were trained on before this fit
        self._judged = False
        if run.smoke_test:
            self.reporter.skip(self.name, f"{run.smoke_test} is on", self.covers)
        if run.trainer and run.trainer.datamodule is not None:
            self._datamodule = weakref.ref(run.trainer.datamodule)

    def close(self, run: RunView) -> None:
        self._recorders, self._sanity, self._held, self._train = {}, {}, {}, None

    def save(self, run: RunView, checkpoint: dict[str, Any]) -> None:
        stored = self._history.stored or (self._restored.stored if self._restored else {})
        if stored:
            checkpoint.setdefault("heldout_guards", {})["LeakageCheck"] = dict(stored)

    def load(self, run: RunView, checkpoint: dict[str, Any]) -> None:
        for holder in ("callbacks", "heldout_guards"):
            stored = checkpoint.get(holder, {}).get("LeakageCheck", {})
            if stored.get("format") == 1:
                self._restored = History.restored(stored)

    def _report(self, findings: Iterable[Finding | None]) -> None:
        """Report the findings. An exception is listed, not raised, as other ranks may wait."""
        with self.reporter.attempt(self.name):
            self.reporter.report_each(findings)

    # ------------------------------------------------------------------------ recording

    def begin_training(self, run: RunView) -> None:
        if self._watching and run.trainer:
            self._earlier = self._histories.begin(run.model, self._history, self._restored)

    def begin_pass(self, run: RunView, source: Pass) -> None:
        if not self._watching or not source.is_sampled or len(self._held) >= MOST_LOADERS:
            return
        first = source.number == 0 and not source.sanity
        if source.phase == "train" and not first:
            return
        recorder = Recorder(run.world_size if run.trainer else 1, MOST_BATCHES if first else 2)
        self._recorders[source] = recorder
        source.readers.append(functools.partial(self._record, recorder))
        if source.phase == "train":
            self._report(ranks.judge_plans(run.gather(ranks.plan_of(source.loader))))

    def _record(self, recorder: Recorder, batch: Any) -> None:
        with self.reporter.attempt(self.name, self.covers):
            recorder.add(batch)

    def end_step(self, run: RunView, step: Step) -> None:
        recorder = self._recorders.get(step.source) if step.source else None
        if recorder and recorder.usage is None and step.trace:
            recorder.usage = usage_of(step.trace)

    def end_pass(self, run: RunView, source: Pass) -> None:
        if source in self._recorders:
            self._take(run, source, self._recorders.pop(source))
        validated = run.trainer and (self._held or not run.trainer.enable_validation)
        if source.phase == "train" and validated:
            self._judge_fit(run)

    def _take(self, run: RunView, source: Pass, recorder: Recorder) -> None:
        if source.phase == "train":
            self._take_training(run, source, recorder)
        elif source.sanity:
            self._sanity[source.name] = recorder
        elif source.name in self._held:
            self._held[source.name].passes += 1
            self._compare_reads(source, recorder)
        elif source.number == 0 and source.loader is not getattr(run.training_pass, "loader", None):
            self._take_held_out(run, source, recorder)

    def _take_training(self, run: RunView, source: Pass, recorder: Recorder) -> None:
        if source.number > 0 or self._train:
            return
        usage = recorder.usage
        single = recorder.batches == 1 and not getattr(source.loader, "batch_size", None)
        if single and (usage is None or usage.cuts or not usage.used):
            # As with a graph, which goes whole into every split with a mask for each.
            self._skip_rows("train", "its one batch need not be made of separate examples")
            self._train = self._split(run, source, None)
        else:
            self._train = self._split(run, source, recorder)

    def _take_held_out(self, run: RunView, source: Pass, recorder: Recorder) -> None:
        self._held[source.name] = self._split(run, source, recorder)
        if not source.complete and not run.trainer:
            return  # a loop that takes a few batches, perhaps to display them, computes no score
        drops_padding = getattr(run.model, "drops_padding", False)
        self._report(coverage.miscounts(source.loader, source.name, drops_padding))
        if run.world_size == 1 and source.complete and not recorder.cut_short:
            rows, batch = recorder.rows, recorder.first_rows
            self._report(coverage.shortfall(source.loader, rows, batch, source.name))
        if source.name in self._sanity:
            self._compare_reads(source, self._sanity.pop(source.name))

    def _compare_reads(self, source: Pass, again: Recorder) -> None:
        first = self._held[source.name].own
        same_rows = rereads.starts_alike(source.loader, first, sanity=source.number == 0)
        self._report(rereads.changes(first, again.record(), source.name, same_rows))

    def _split(self, run: RunView, source: Pass, recorder: Recorder | None) -> Split:
        """Join what the ranks recorded. This never raises, since the other ranks wait for it."""
        record, name = Record({}), source.name
        with self.reporter.attempt(f"leakage:{name}", _BY_ROWS):
            found = recorder and record_of(recorder, source)
            if isinstance(found, Record):
                record = found
            elif found:
                self._skip_rows(name, found)
        shards = run.gather(record)
        with self.reporter.attempt(f"leakage:{name}"):
            return Split.of(name, record, shards, source.loader)
        return Split(name, Record({}))

    def _skip_rows(self, name: str, reason: str) -> None:
        covers = self.covers if name == "train" else _BY_ROWS
        self.reporter.skip(f"leakage:{name}", reason, covers)

    # -------------------------------------------------------------------------- judging

    def begin_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        if run.stage == "rescore":
            message = "trainer.test was given rows of the fit, so these are no test scores."
            self.reporter.report(finding("test-in-validation", "note", "", message))
        if run.stage != "test" or not self._watching:
            return
        self._history = self._histories.known(run.model, self._restored)
        for source in passes:
            # What can be known by now is refused before anything is scored.
            self._report(overlap.before_testing(source, self._history, self.reporter))
            if rows_in(source.loader) and source.length < len(source.loader):
                batches = f"{source.length} of {len(source.loader)} batches"
                message, fix = f"limit_test_batches scores only {batches}.", "score them all"
                self._report([finding("rows-dropped", "warning", source.name, message, fix)])
            self._report(rereads.changes_ahead(source.loader, source.name))

    def end_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        if not self._watching or not self._held:
            return
        if run.stage == "test":
            self._judge_test(run, list(self._held.values()))
        elif run.stage == "validate":
            self._judge_validate(run, list(self._held.values()))
        elif self._train or run.batches >= MOST_BATCHES:  # a long epoch need not end first
            self._judge_fit(run)

    def end_training(self, run: RunView) -> None:
        if self._watching and run.training_pass is None and not run.trainer:
            self.reporter.skip(self.name, "the training rows came from no DataLoader", self.covers)
        elif self._watching:
            self._judge_fit(run)

    def end_fit(self, run: RunView) -> None:
        if self._watching:
            self._history.weights = sample_of_weights(run.model)

    def _judge_fit(self, run: RunView) -> None:
        source = run.training_pass
        if self._judged or source is None:
            return
        self._judged = True
        if source in self._recorders:
            self._take_training(run, source, self._recorders.pop(source))
        train, vals = self._train or Split("train", Record({})), list(self._held.values())
        if run.trainer:
            self._history.record(train, vals, selected=bool(monitors(run.trainer)))
            self._report(overlap.in_validation(train, vals, self.reporter))
        else:
            if not vals:
                self.reporter.skip("leakage:eval", "no other DataLoader was scored", _BY_ROWS)
            self._report(overlap.in_evaluation(train, vals, self.reporter))
            # Scoring the training rows, or all rows, is common where loaders have no names.
            vals = [val for val in vals if not val.fraction_in(train)]
        self._report(find_repeats(val, train) for val in vals)
        if self._earlier and vals and not vals[0].fraction_in(train):
            self._report(overlap.redrawn(self._earlier, vals[0]))
        if not len(train.record):
            return
        if vals:
            self.reporter.skip("near-copies", "only exact copies of rows are looked for")
        if train.record.flattened:
            reason = "rows are graphs or whole objects, in which a column means nothing"
            self.reporter.skip("windows-overlap", reason, (*_BY_COLUMNS, "target-in-inputs"))
        if not train.record.target:
            reason = "no one value of a row is plainly its target"
            self.reporter.skip("target-in-inputs", reason, (*_BY_LABELS, "one-class-batches"))
        self._report(_training_faults(run, source, train))
        self._report(_unlike_training(train, vals))
        self._report(find_scalers(train, vals, self.reporter))

    def _judge_test(self, run: RunView, tests: list[Split]) -> None:
        history, passed = self._history, passed_test_loaders(run.trainer) is not None
        train = history.train
        if train is None:
            self.reporter.skip("test-in-training", "nothing is known of these weights' training")
        for test in tests:
            self._report(overlap.in_test(test, history, self.reporter, passed))
        self._report(find_repeats(test, train) for test in tests)
        if train and train.record.sample:
            said = {found.check for found in self.reporter.findings}
            fresh = [test for test in tests if not test.fraction_in(train)]
            found = [overlap.dependence(test, train) for test in fresh]
            found += _unlike_training(train, fresh)
            self._report(each for each in found if each and each.check not in said)
            self._report(find_scalers(train, [*history.vals, *tests], self.reporter))

    def _judge_validate(self, run: RunView, vals: list[Split]) -> None:
        history = self._histories.of[run.model] = self._histories.known(run.model, self._restored)
        self._report(find_repeats(val, history.train) for val in vals)
        new = [val for val in vals if not any(val.is_mostly_in(old) for old in history.vals)]
        history.vals = history.vals[:MOST_LOADERS] + new
        owner = (self._datamodule and self._datamodule()) or run.model
        if new:
            self._report(overlap.validating_on_test(owner, new))


def _training_faults(run: RunView, source: Pass, train: Split) -> Iterator[Finding | None]:
    yield find_target_in_inputs(train.record)
    accumulation = run.accumulation if run.trainer else max(1, run.batches // max(run.steps, 1))
    yield find_unmixed_batches(train.record, accumulation)
    if not is_resampled(source.loader):
        yield from ranks.judge_shards(train.shards)


def _unlike_training(train: Split, held: list[Split]) -> Iterator[Finding | None]:
    for split in held[:1]:  # further loaders are often meant to be unlike training
        yield from find_scale_mismatches(split.record, train.record, split.name)
        yield find_label_fault(split.record, train.record, split.name)
