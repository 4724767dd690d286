"""Take a diagnosis's measurements: the audit, a tiny batch, and the arms (runs with one change)."""

from functools import partial
from typing import Any

import numpy as np

from heldout import recipe as recipes
from heldout.analysis.audit.run import examine
from heldout.analysis.diagnose import arms
from heldout.analysis.diagnose.arms import BASELINE, Change, Changes
from heldout.analysis.diagnose.evidence import Arm, BySplit, Evidence
from heldout.analysis.diagnose.measure import ByScore, Details, Measured, measure
from heldout.analysis.diagnose.memorize import Attempt, NoLeastLoss, memorize
from heldout.analysis.diagnose.samples import SPLITS, positions
from heldout.analysis.executors.jobs import Outcome
from heldout.analysis.study.runner import StudyRunner
from heldout.config.schema import Recipe
from heldout.data.prepare import DataCache, Prepared
from heldout.data.subsets import NoSubsets, subsets_of
from heldout.errors import UserError
from heldout.files import Place
from heldout.probes.probe import SMALLEST, Leak
from heldout.runs import parts
from heldout.runs.fit.quiet import no_chatter
from heldout_callbacks import Finding
from heldout_callbacks.ledger import project_root

RESERVE, MOST_RESERVED = 0.2, 4000  # the share of training rows that is held out, and the most rows
DIVERGED = -1e3  # the skill of a model whose loss is not finite
USUAL_BATCH = 32  # rows, for a loader that does not say how many batches it has


class EvidenceCollector:
    """Collects the evidence. The constructor audits the data, before any folder is made.

    Args:
        recipe: The baseline.
        out: The diagnosis's folder, as for `StudyRunner`.
        quiet: Print no progress.
        workers: The number of arms trained at once, as for `StudyRunner`.

    Example:
        collector = EvidenceCollector(recipe, None, quiet=True)
        with collector.runner:
            evidence = collector.collect()
    """

    def __init__(
        self, recipe: Recipe, out: Place | None, quiet: bool, workers: int | None = None
    ) -> None:
        self.cache = DataCache()
        self.common: Change = {"data.folds": None, "data.fold": 0, "data.reserve": 0}
        whole = recipes.changed(recipe, self.common)
        with no_chatter():
            self.changes, data = Changes(whole), self._data(whole)
            prepared: Prepared | None = getattr(data, "prepared", None)
            audited = examine(prepared, recipe.allow) if prepared else []
            self.cache.checks = [leak.finding for leak in audited]  # so that no run repeats them
            rows = subsets_of(data).size("train") / recipe.data.fraction
            self.common["data.reserve"] = round(min(RESERVE, MOST_RESERVED / rows), 6)
            self.recipe = recipes.changed(whole, self.common)
            self.data = self._data(self.recipe)
            self.subsets = subsets_of(self.data)
            parts.new_module(self.recipe, parts.shape_of(self.recipe, self.data))
        # An error of a check is a cause to report, not a reason to stop.
        self.allow = sorted({e.finding.check for e in audited if e.finding.severity == "error"})
        request = {"verb": "diagnose"}
        self.runner = StudyRunner(
            recipe, out, request=request, workers=workers, quiet=quiet, cache=self.cache
        )
        self.evidence = Evidence(
            name=recipe.name,
            split=_split_kind(prepared),
            rows={split: len(positions(self.subsets, split)) for split in SPLITS},
            audited=prepared is not None,
            regularized=bool(self.changes.looser()),
            findings=list(audited),
        )

    def collect(self) -> Evidence:
        """Train the arms and return all that was measured. Call it inside `with self.runner`."""
        evidence = self.evidence
        if not evidence.audited:
            evidence.untried.append(
                "The audit and subgroups, which need the rows as data.source. The guards looked "
                "for leaks in the batches."
            )
        try:
            self.subsets.matched()
        except NoSubsets as error:
            evidence.untried.append(f"A matched gap, as {error}".replace("\n ", ""))
        self._memorize()
        changes = self._plan()
        outcomes = self._train(changes)
        while self._waive_refusal(outcomes[BASELINE]):
            outcomes = self._train(changes)
        evidence.arms = {name: Arm(changes[name], error=e.error) for name, e in outcomes.items()}
        finished = {name: each for name, each in outcomes.items() if each.measured}
        if not finished and not evidence.faults:
            raise UserError(f"the baseline could not be trained: {outcomes[BASELINE].error}")
        if not finished:
            return evidence

        first: Any = next(iter(finished.values()))  # the baseline, unless that failed
        details = first.measured.details or measure(first.run, self.cache, details=True).details
        assert details
        evidence.scale, evidence.association = details.scale, details.association
        for name, outcome in finished.items():
            self._add_arm(evidence.arms[name], outcome)
        evidence.arms |= details.references
        if not details.references:
            evidence.untried.append(
                "A linear model and boosted trees, which need batches of just inputs and a target, "
                "one class or number for each row, and accuracy, AUROC, R² or a loss as the score."
            )
        if evidence.arms[BASELINE].skills:
            self._add_baseline(first, details)
        return evidence

    def _memorize(self) -> None:
        self.runner.say("memorizing a few rows")
        try:
            with no_chatter():
                self.evidence.tiny_batch = memorize(self.recipe, self.data)
        except NoLeastLoss as reason:
            self.evidence.untried.append(f"Memorizing a few rows: {reason}.")
        except (RuntimeError, TypeError, KeyError, AttributeError) as error:
            self.evidence.untried.append(
                f"Memorizing a few rows, which met {type(error).__name__}: {error}. It needs a "
                "training_step that returns its loss."
            )

    def _plan(self) -> dict[str, Change]:
        """The arms, by name. The list does not depend on how any of them turns out."""
        evidence = self.evidence
        # Without a tiny batch the rate is not known, and is taken to be the usual one.
        rate = evidence.tiny_batch.attempts[0] if evidence.tiny_batch else Attempt(rows=0)
        try:
            epoch_updates = len(self.data.train_dataloader())
        except TypeError:
            epoch_updates = self.subsets.size("train") // USUAL_BATCH
        changes = self.changes.arms(rate.rate_factors, max(epoch_updates, 1))
        # The columns that carry a leak, or else a shift.
        warned = sorted(evidence.warnings, key=lambda leak: leak.finding.kind != "leakage")
        changes[arms.DROPPED] = next((e.remedy for e in warned if "data.drop" in e.remedy), {})
        for name, side in ((arms.LOWER_RATE, "below"), (arms.HIGHER_RATE, "above")):
            if name not in changes:
                evidence.untried.append(
                    f"{name.capitalize()}, as {rate.lr:.2g} is already far {side} the usual "
                    f"{rate.usual_lr:.2g}."
                )
        needs = dict(arms.NEEDS)
        if self.recipe.init_from or self.recipe.data.pretrained:
            needs[arms.CAPACITY] = "a larger network to start from"
        for name, need in needs.items():
            if not changes[name]:
                evidence.untried.append(f"{name.capitalize()}, which needs {need}.")
        return {BASELINE: {}} | {name: change for name, change in changes.items() if change}

    def _train(self, changes: dict[str, Change]) -> dict[str, Outcome]:
        runner, allow = self.runner, [*self.recipe.allow, *self.allow]
        jobs, refused, may_shift = {}, {}, self.evidence.may_shift
        for name, change in changes.items():
            is_baseline = name == BASELINE
            score = partial(measure, last=is_baseline or may_shift, details=is_baseline)
            try:
                plan = runner.setup.plan({**change, **self.common, "allow": allow}, name)
            except UserError as error:
                refused[name] = Outcome(None, error=str(error))
            else:
                jobs[name] = runner.jobs(plan, runner.seeds(1), score)
        outcomes = runner.execute(list(jobs.values()))
        return {name: outcome for name, (outcome,) in zip(jobs, outcomes, strict=True)} | refused

    def _waive_refusal(self, baseline: Outcome) -> bool:
        """Keep the baseline's findings. True if a guard refused it, and has now been waived."""
        if baseline.run is None:
            return False
        found = [Finding(**each) for each in baseline.run.summary["findings"]]
        known = {leak.finding.waiver for leak in self.evidence.findings}
        self.evidence.findings += [Leak(each) for each in found if each.waiver not in known]
        refusals = {each.check for each in found if each.severity == "error"} - set(self.allow)
        self.allow += sorted(refusals)
        return bool(refusals)

    def _add_arm(self, arm: Arm, outcome: Any) -> None:
        measured: Measured = outcome.measured
        if self.evidence.scale.metric not in measured.best:
            arm.error = f"it logs no {self.evidence.scale.metric} to compare by."
            return
        arm.rows, arm.cpu_seconds = measured.rows, outcome.run.summary["cost"]["cpu_seconds"]
        arm.skills, last = self._skills(measured.best), self._skills(measured.last)
        if measured.diverged:
            arm.skills = {split: np.full_like(v, DIVERGED) for split, v in arm.skills.items()}
        # Validation rows of another kind may choose weights that have learnt nothing yet.
        gain = last["reserved"].mean() - arm.skills["reserved"].mean()
        if self.evidence.may_shift and gain > SMALLEST and not measured.diverged:
            arm.skills, measured.best = last, measured.last

    def _add_baseline(self, outcome: Any, details: Details) -> None:
        evidence, measured = self.evidence, outcome.measured
        evidence.last, evidence.history = self._skills(measured.last), outcome.run.history
        evidence.subgroups = details.subgroups
        kinds = {
            "best": measured.best,
            "shuffled": details.shuffled,
            "recomputed": details.recomputed,
        }
        for kind, scores in kinds.items():
            if "loss" in scores:
                evidence.losses[kind] = scores["loss"]
            elif scores:  # where no loss is logged, the error stands in for it
                evidence.losses[kind] = {s: 1 - v for s, v in self._skills(scores).items()}
        if details.recomputed:
            skills = self._skills(details.recomputed)
            evidence.arms[arms.RECOMPUTED] = Arm(None, skills, measured.rows)

    def _skills(self, scores: ByScore) -> BySplit:
        scale = self.evidence.scale
        return {split: scale.skill(values) for split, values in scores[scale.metric].items()}

    def _data(self, recipe: Recipe) -> Any:
        fitted = parts.starting_point(recipe)[1]
        return parts.set_up(recipe, parts.new_data(recipe, project_root(), fitted, self.cache))


def _split_kind(prepared: Prepared | None) -> str:
    if prepared is None:
        return "given"
    settings, given = prepared.settings, prepared.rows.given
    if given is not None and (given[prepared.index("val")] == "val").any():
        return "given"
    return "time" if settings.time else "random"
