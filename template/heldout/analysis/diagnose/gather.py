"""Take the measurements of a diagnosis, in the order of debugging, until they are decisive."""

from dataclasses import asdict
from typing import Any

import numpy as np

from heldout import recipe as recipes
from heldout.analysis.audit.run import examine
from heldout.analysis.diagnose import evidence as arm
from heldout.analysis.diagnose import subgroups
from heldout.analysis.diagnose.changes import Change, Changes
from heldout.analysis.diagnose.evidence import BASELINE, HELD_OUT, SPLITS, Evidence
from heldout.analysis.diagnose.faults import faults
from heldout.analysis.diagnose.measure import Yardstick
from heldout.analysis.diagnose.memorize import memorize
from heldout.analysis.diagnose.plan import plan
from heldout.analysis.diagnose.references import References
from heldout.analysis.diagnose.samples import positions
from heldout.analysis.diagnose.scores import Scores
from heldout.analysis.study.runner import StudyRunner
from heldout.config.schema import Recipe
from heldout.data.prepare import DataCache, Prepared
from heldout.data.subsets import NoSubsets, subsets_of
from heldout.errors import UserError
from heldout.files import Place
from heldout.probes.probe import LARGE
from heldout.runs import parts
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.store.folder import Run
from heldout.runs.trained import Trained
from heldout_callbacks.ledger import project_root

RESERVE, MOST_RESERVED = 0.2, 4000  # a fraction of the training rows, and a count
# What to add so that an arm can be tried.
NEEDS = {
    arm.CAPACITY: "a constructor argument named like width, hidden, channels, latent or depth",
    arm.LOOSER: "constructor arguments named dropout and weight_decay, if it has any",
    arm.TIGHTER: "a constructor argument named dropout or weight_decay",
}


class Gathering:
    """Building one reads and audits the data, so that a mistake shows before any folder does."""

    def __init__(self, recipe: Recipe, out: Place | None, quiet: bool) -> None:
        self.cache = DataCache()
        self.yardstick: Yardstick | None = None
        whole = recipes.changed(recipe, {"data.folds": None, "data.fold": 0, "data.reserve": 0})
        with no_chatter():
            self.changes, data = Changes(whole), self._data(whole)
            # Only rows that heldout has read itself have columns to examine.
            raw: Prepared | None = getattr(data, "prepared", None)
            audited = examine(raw, recipe.allow) if raw else []
            self.cache.checks = [each.finding for each in audited]  # so that no run repeats them
            rows = subsets_of(data).size("train") / recipe.data.fraction
            # A leak is a cause to report, not a reason to stop.
            self.allow = sorted({e.finding.check for e in audited if e.finding.severity == "error"})
            reserve = round(min(RESERVE, MOST_RESERVED / rows), 6)
            self.recipe = recipes.changed(whole, {"data.reserve": reserve})
            self.data = self._data(self.recipe)
            self.subsets = subsets_of(self.data)
            parts.new_module(self.recipe, parts.shape_of(self.recipe, self.data))
        self.runner = StudyRunner(
            recipe, out, request={"verb": "diagnose"}, quiet=quiet, cache=self.cache, workers=1
        )
        self.evidence: Evidence = {
            "name": recipe.name,
            "split": _split_kind(raw),
            "regularized": bool(self.changes.looser()),
            "audited": raw is not None,
            "rows": {split: len(positions(self.subsets, split)) for split in SPLITS},
            "findings": [
                {**asdict(e.finding), "remedy": e.remedy, "size": e.size.value if e.size else 0}
                for e in audited
            ],
            "memorizing": None,
            "association": None,
            "baseline": None,
            "subgroups": [],
            "arms": {},
            "untried": [],
        }
        if not raw:
            self._untried(
                "The audit and subgroups, which need columns: give the rows as data.source. "
                "The guards looked for leaks in the batches."
            )
        try:
            self.subsets.matched()
        except NoSubsets as error:
            self._untried(f"A matched gap, as {error}".replace("\n ", ""))

    def gather(self) -> Evidence:
        """Call it inside `with self.runner`."""
        evidence = self.evidence
        self.runner.say("memorizing a few rows")
        try:
            with no_chatter():
                evidence["memorizing"] = memorize(self.recipe, self.data)
        except (RuntimeError, TypeError, KeyError, AttributeError) as error:
            self._untried(
                f"The tiny batch, which met {type(error).__name__}: {error}. It needs a "
                "training_step that returns its loss."
            )
        epochs = self._baseline()
        for name, change in plan(evidence, self.changes, epochs):
            if change and name not in evidence["arms"]:
                self._train(name, change)
            elif not change and name in NEEDS:
                self._untried(f"{name.capitalize()}: add {NEEDS[name]}.")
        scores, failure = Scores(evidence), evidence["arms"][BASELINE]["error"]
        if not scores.arms and not faults(evidence):
            raise UserError(f"the baseline could not be trained: {failure}")
        # A narrow win may be a seed's luck, so both sides get another.
        best = scores.best([name for name, each in scores.arms.items() if each["change"]])
        if best and scores.trained and scores.gain(best).value < 1.5 * LARGE:
            for name in (BASELINE, best):
                self._train(name, evidence["arms"][name]["change"] or {}, seed=1)
        return evidence

    def _baseline(self) -> int:
        """If a guard refuses it, that is reported, and it is trained with the guard waived."""
        self.evidence["arms"].pop(BASELINE, None)
        run, findings = self._train(BASELINE, {}), self.evidence["findings"]
        found = run.summary["findings"] if run else []
        known = [(each["check"], each["where"]) for each in findings]
        findings += [each for each in found if (each["check"], each["where"]) not in known]
        errors = {each["check"] for each in found if each["severity"] == "error"}
        if refused := errors.difference(self.allow):
            self.allow += sorted(refused)
            return self._baseline()
        return run.summary["epochs"] if run else 0

    def _train(self, name: str, change: Change, seed: int = 0) -> Run | None:
        runner, allow = self.runner, [*self.recipe.allow, *self.allow]
        common = {"data.folds": None, "data.fold": 0, "data.reserve": self.recipe.data.reserve}
        new: arm.Arm = {"change": change, "fits": [], "error": None}
        record = self.evidence["arms"].setdefault(name, new)
        try:
            planned = runner.setup.plan({**change, **common, "allow": allow}, name)
        except UserError as error:
            record["error"] = str(error)
            return None
        ((outcome,),) = runner.execute([runner.jobs(planned, runner.seeds(1, start=seed))])
        record["error"] = record["error"] or outcome.error
        if outcome.run and not outcome.error:
            with no_chatter():
                other = any(key.startswith("data") for key in change) or seed
                self._measure(name, Trained(outcome.run, data=None if other else self.data))
        return outcome.run

    def _measure(self, name: str, trained: Trained) -> None:
        evidence, first = self.evidence, self.yardstick is None
        may_shift = evidence["split"] in ("time", "given")
        yardstick = self.yardstick = self.yardstick or Yardstick(trained, may_shift)
        if yardstick.metric not in trained.run.summary["val"]:
            evidence["arms"][name]["error"] = f"it logs no {yardstick.metric} to compare by."
            return
        fit, module, results = yardstick.fit(trained)
        evidence["arms"][name]["fits"].append(fit)
        if not first:
            return
        references = References(self.subsets)
        if references.usable and yardstick.has_targets:
            evidence["association"] = references.association()
            evidence["arms"] |= references.arms(yardstick)
        if arm.LINEAR not in evidence["arms"]:
            self._untried(
                "Models of other kinds, which show what the data allows. They need one class or "
                "number for each row, and accuracy or a loss as the score."
            )
        evidence["baseline"] = baseline = yardstick.baseline(module, results)
        if name != BASELINE:
            return
        if recomputed := yardstick.recomputed():
            baseline["recomputed_loss"] = yardstick.losses(recomputed)
            skills = yardstick.skills(recomputed)
            anew: Any = fit | {"kept": skills, "last": skills, "cpu_seconds": 0.0}
            evidence["arms"][arm.RECOMPUTED] = {"change": None, "fits": [anew], "error": None}
        raw, held = getattr(self.data, "prepared", None), [results[split] for split in HELD_OUT]
        if raw and held[0].predictions is not None:
            index = {s: raw.index(s)[positions(self.subsets, s)] for s in SPLITS}
            predictions = np.concatenate([each.predictions for each in held])
            blocks = np.concatenate([2 * yardstick.blocks[s] + n for n, s in enumerate(HELD_OUT)])
            evidence["subgroups"] = list(subgroups.measure(raw, index, predictions, blocks))

    def _data(self, recipe: Recipe) -> Any:
        fitted = parts.starting_point(recipe)[1]
        return parts.set_up(recipe, parts.new_data(recipe, project_root(), fitted, self.cache))

    def _untried(self, text: str) -> None:
        self.evidence["untried"] += [text] * (text not in self.evidence["untried"])


def _split_kind(raw: Prepared | None) -> str:
    if raw is None:
        return "given"
    settings, given = raw.settings, raw.rows.given
    if given is not None and (given[raw.index("val")] == "val").any():
        return "given"
    return "time" if settings.time else "group" if settings.group else "random"
