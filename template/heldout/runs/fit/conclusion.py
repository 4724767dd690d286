"""The end of a run: its scores are taken or checked on best.ckpt, read from disk."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer

from heldout.callbacks.evaluation import sample_size
from heldout.data.contents import digest
from heldout.data.datamodule import Data
from heldout.data.subsets import DatasetSubsets, NoSubsets, sample
from heldout.files import write_text
from heldout.runs import decision, mistakes, next_steps, parts
from heldout.runs.fit import outcome, proof, randomness
from heldout.runs.reloaded import ReloadedRun
from heldout.runs.store import reference, summaries
from heldout.scoring.intervals import intervals
from heldout.scoring.loop import run_pass, score_name
from heldout.scoring.results import RowResults, Supervised
from heldout_callbacks import Finding

# A custom `validation_step` has a budget of 2.5 passes over the validation rows per validation. The
# fit uses 1.5 of those, with its training sample. Three passes at the end score the best weights,
# confirm them, and score the starting weights. The final `train` scores get what is left.
PASSES_AT_THE_END = 3
FINGERPRINT_ROWS = 1024  # of validation, enough to tell one set of rows from another


@dataclasses.dataclass
class Conclusion:
    """Completes the `summary` of a fit that has ended.

    Args:
        summary: The run's summary, with the scores that chose best.ckpt. It is changed in place.
        trained: The run, loaded back from its folder.
        trainer: The Trainer that fitted it.
        quiet: Whether this is one of a study's many runs, which computes only what the study reads.
    """

    summary: dict[str, Any]
    trained: ReloadedRun
    trainer: Trainer
    quiet: bool

    def draw(self) -> None:
        summary, trained = self.summary, self.trained
        if not self._loads():
            return
        if summary["val"]:
            self._score()
        elif not isinstance(trained.recipe.threshold, str):  # as a refit inherits
            decision.store_threshold(summary, trained, trained.recipe.threshold)
        summary["refused"] = next_steps.refused(trained)
        if not self.quiet and "final" not in summary["refused"]:
            summary["test_is_spent"] = next_steps.is_test_spent(trained, summary)
        if (
            summary["val"]
            and outcome.is_unsettled(summary)
            and "diagnose" not in summary["refused"]
        ):
            summary["next"] = outcome.next_step(trained)
        if summary["val"] and not self.quiet:
            with self._attempt("answers"):
                self._sample_answers()

    def _loads(self) -> bool:
        with self._attempt(proof.CHECK):
            module, fitted = self.trained.module, self.trainer.lightning_module
            if isinstance(module, Supervised):  # a conclusion that was cut short stored a threshold
                module.task = fitted.task  # type: ignore[assignment]
            return True
        reason = self.summary["not_checked"].pop(proof.CHECK)
        self._add([proof.not_loadable(reason)])
        self.summary["refused"] = dict.fromkeys(("load", "final", "predict", "diagnose"), reason)
        return False

    def _score(self) -> None:
        summary, trained = self.summary, self.trained
        results = None
        with self._attempt("intervals"):
            results = trained.results("val")
        with self._attempt(proof.CHECK):
            findings, results = proof.prove(summary, trained, results, self.trainer.precision)
            self._add(findings)
        if summary["metric"] not in summary["val"]:
            names = [score_name(summary["monitor"]), "loss", *summary["val"]]
            known = [name for name in names if name in summary["val"]]
            by_row = [name for name in known if results and name in results.names]
            summary["metric"] = (by_row or known)[0]
        self._size_training_sample()
        if isinstance(trained.subsets, DatasetSubsets):
            with self._attempt("val-fingerprint"):
                self._describe_rows(trained.subsets)
        if results is None:
            summary["not_checked"][outcome.CHECK] = summary["not_checked"]["intervals"]
        else:
            summary["not_checked"].pop("intervals", None)
            with self._attempt("intervals"):
                self._report(results)
        if trained.matched_rows and not summary["train"]:  # by now, at the chosen threshold
            with self._attempt("train-scores"):
                self._score_training_rows()
        if trained.recipe.data.validation == "unused":  # a search's trial is only ranked
            return
        self._add(outcome.still_improving(summary, trained))
        if results is not None:
            with self._attempt(outcome.CHECK):
                self._compare_with_start(results)

    def _size_training_sample(self) -> None:
        """Drop the fit's `train` scores if some are missing, or the run can afford more rows."""
        summary, trained, chosen = self.summary, self.trained, self.trained.recipe.matched_rows
        validations, rows = len(trained.run.history), trained.entry.get("val_rows", 0)
        in_fit = sample_size(trained.module, chosen, rows // 2)
        affordable = max(rows // 2, (validations - PASSES_AT_THE_END) * rows)
        trained.matched_rows = sample_size(trained.module, chosen, affordable)
        if "train-scores" in summary["not_checked"]:
            trained.matched_rows = 0
        first_loader = {name for name in summary["val"] if "/dataloader_idx_" not in name}
        if trained.matched_rows != in_fit or not summary["train"].keys() >= first_loader:
            summary["train"], summary["gap"] = {}, {}

    def _score_training_rows(self) -> None:
        summary, trained = self.summary, self.trained
        results, logged = run_pass(trained.module, trained.matched())
        scores = (results.scores if results else {}) | logged
        summary["train"] = {name: scores[name] for name in summary["val"] if name in scores}
        summary["gap"] = {name: summary["val"][name] - x for name, x in summary["train"].items()}

    def _describe_rows(self, subsets: DatasetSubsets) -> None:
        """Record a custom data module's split sizes, and a fingerprint of its validation rows."""
        for split in ("train", "val"):
            try:
                self.summary["rows"][split] = subsets.size(split)
            except NoSubsets:
                continue
        with randomness.kept():
            randomness.seed(0, devices=False)
            if "val" in self.summary["rows"]:
                rows = subsets.rows("val")
                items = rows.items[sample(len(rows.items), FINGERPRINT_ROWS)]
                seen = [
                    len(rows.items),
                    *sorted(digest(rows.loader.dataset[int(i)]) for i in items),
                ]
                is_known = set(seen[1:]) != {digest(None)}  # else its items are opaque objects
                self.summary["val_fingerprint"] = digest(seen) if is_known else None

    def _report(self, results: RowResults) -> None:
        """Add the trivial model's scores, the threshold and the intervals, and save the rows."""
        summary, trained, reported = self.summary, self.trained, results
        trivial = trained.trivial(results)
        summary["trivial"] = trivial.scores if trivial else {}
        if results.outputs is not None and results.module.task.kind == "binary":
            reported = decision.set_threshold(summary, trained, results)
        if not self.quiet:
            summaries.add_intervals(summary, "val", reported)
            _keep_rows(trained, results)
            summaries.add_further_intervals(summary, "val", trained.module, trained.subsets)
        elif trained.recipe.data.validation != "unused":
            names = {summary["metric"], score_name(summary["monitor"])} & set(reported.names)
            estimates = {name: reported.estimate(name) for name in sorted(names)}
            summary["intervals"] = {"val": intervals(reported, estimates)}

    def _compare_with_start(self, results: RowResults) -> None:
        summary, trained = self.summary, self.trained
        first = trained.run.history[0]
        if first["step"] == 0:
            summary["start"] = summaries.of_split(first, "val")
        elif trained.recipe.init_from or not summary["trivial"]:
            summary["start"] = trained.results("val", checkpoint="initial").scores
        if not summary["trivial"] and parts.validates_start(trained.module):
            summary["trivial"] = summary["start"]
        found = outcome.findings(summary, trained, summary["monitor_mode"] == "max")
        if trained.recipe.trainer.keys() & {"limit_train_batches", "fast_dev_run"}:  # a smoke test
            found = (dataclasses.replace(finding, severity="note") for finding in found)
        self._add(found)

    def _sample_answers(self) -> None:
        data = self.trained.data
        if isinstance(data, Data) and data.prepared.task.generative:
            from heldout.runs.answers import sample_answers  # it loads transformers

            self.trained.unload()
            self.summary["answers"] = sample_answers(self.trained, data.prepared)

    @contextmanager
    def _attempt(self, check: str) -> Iterator[None]:
        """Record an expected error in the block under `not_checked[check]`, and carry on.

        A user's classes may not run on other rows, and a sharded model may not fit on one device.
        """
        recipe = self.trained.recipe
        try:
            yield
        except Exception as error:
            if not (
                recipe.module or recipe.datamodule or isinstance(error, torch.OutOfMemoryError)
            ):
                raise
            self.summary["not_checked"][check] = summaries.reason_for(error)

    def _add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if not finding.waived_by(self.trained.recipe.allow):
                self.summary["findings"].append(dataclasses.asdict(finding))


def _keep_rows(trained: ReloadedRun, val: RowResults) -> None:
    """Write what the page and `evaluate` need of the validation rows."""
    prepared = trained.data.prepared if isinstance(trained.data, Data) else None
    if val.outputs is None:
        if prepared and prepared.task.generative:
            reference.save(trained.run, prepared, val)
        return
    if val.predictions.size != len(val) * val.module.task.outputs or val.targets.ndim > 2:
        return  # a custom module gives its outputs another meaning
    if prepared:
        reference.save(trained.run, prepared, val)
    write_text(trained.run.path / mistakes.FILE, json.dumps(mistakes.mistakes(val, prepared)))
