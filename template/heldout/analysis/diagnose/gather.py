"""Take every measurement of a diagnosis, in the order of debugging."""

import dataclasses
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.analysis.audit import audit
from heldout.analysis.diagnose import plan
from heldout.analysis.diagnose.estimates import Scores
from heldout.analysis.diagnose.evidence import BASELINE, Arm, Evidence
from heldout.analysis.diagnose.faults import diverged, unlearnable
from heldout.analysis.diagnose.measure import measure, samples, split_kind
from heldout.analysis.diagnose.memorize import memorize
from heldout.analysis.diagnose.references import References
from heldout.analysis.study.jobs import Job, Outcome
from heldout.analysis.study.workers import run_all
from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.errors import UserError
from heldout.module import Module
from heldout.runs import parts
from heldout.runs.quiet import no_chatter
from heldout.runs.train import starting_point
from heldout_callbacks.ledger import project_root

RESERVE, MOST_RESERVED = 0.2, 4000  # a share of the training rows, and a count


class Gathering:
    """Building one reads the data and tries the network, so a mistake shows before any folder."""

    def __init__(self, recipe: Recipe, quiet: bool = False) -> None:
        self.quiet = quiet
        recipe = recipes.changed(recipe, {"data.folds": None, "data.fold": 0, "data.reserve": 0})
        with no_chatter():
            weights, fitted = starting_point(recipe)
            whole = _data(recipe, fitted).prepared
            self._say(f"{recipe.name}: auditing the split")
            findings = audit(recipe)
            # A leak is a cause to report, not a reason to stop.
            waived = sorted({each.check for each in findings if each.severity == "error"})
            reserve = round(min(RESERVE, MOST_RESERVED / whole.full_train_rows), 6)
            changes = {"allow": [*recipe.allow, *waived], "data.reserve": reserve}
            self.recipe = recipes.changed(recipe, changes)
            data = _data(self.recipe, fitted)
            prepared, self.batches = data.prepared, len(data.train_dataloader())
            self._say("memorizing a few rows")
            memorizing = memorize(self.recipe, data, weights)
            references = References(prepared)
        self.evidence: Evidence = {
            "name": recipe.name,
            "task": prepared.task.kind,
            "labels": list(prepared.task.labels),
            "scale": prepared.task.scale,
            "metric": prepared.task.metric,
            "split": split_kind(prepared),
            "regularized": bool(plan.looser(recipe)),
            "subgroups": prepared.settings.subgroups,
            "samples": samples(prepared),
            "findings": [dataclasses.asdict(each) for each in findings],
            "memorizing": memorizing,
            "association": references.association(),
            "arms": references.arms(),
        }

    def train(self, folder: Path) -> Evidence:
        """The baseline on two seeds, the arms on one, and a second for the arm that helps most."""
        arms = self.evidence["arms"]
        self._baseline(folder)
        for next_round in (plan.first_round, plan.second_round):
            self._round(folder, next_round(self.recipe, Scores(self.evidence), self.batches), [0])
        trained = [name for name, arm in arms.items() if arm["change"]]
        if best := Scores(self.evidence).best(trained):
            self._round(folder, {best: arms[best]["change"] or {}}, [1])
        return self.evidence

    def _baseline(self, folder: Path) -> None:
        """If a guard refuses it, that too is reported, and it is trained with the guard waived."""
        outcome = self._round(folder, {BASELINE: {}}, [0, 1])[0]
        found = outcome.run.summary["findings"] if outcome.run else []
        known = [(each["check"], each["where"]) for each in self.evidence["findings"]]
        self.evidence["findings"] += [f for f in found if (f["check"], f["where"]) not in known]
        refused = {each["check"] for each in found if each["severity"] == "error"}
        if not outcome.error or diverged(outcome.error):
            return
        if refused - set(self.recipe.allow):
            self.recipe = recipes.changed(self.recipe, {"allow": [*self.recipe.allow, *refused]})
            del self.evidence["arms"][BASELINE]
            self._baseline(folder / "waived")
        elif not unlearnable(self.evidence["memorizing"]["anatomy"]):
            raise UserError(f"the baseline could not be trained: {outcome.error}")

    def _round(self, folder: Path, changes: plan.Changes, seeds: Sequence[int]) -> list[Outcome]:
        wanted = [(name, seed) for name in changes for seed in seeds]
        jobs = [self._job(folder, name, changes[name], seed) for name, seed in wanted]
        if jobs:
            self._say("training " + "; ".join(changes))
        outcomes = run_all(jobs, quiet=self.quiet)
        for (name, _), outcome in zip(wanted, outcomes, strict=True):
            new: Arm = {"change": changes[name], "fits": [], "error": None}
            arm = self.evidence["arms"].setdefault(name, new)
            arm["error"] = arm["error"] or outcome.error
            arm["fits"] += [] if outcome.error else [outcome.measured]
        return outcomes

    def _job(self, folder: Path, name: str, change: dict[str, Any], seed: int) -> Job:
        seed = (self.recipe.seed + seed) % 2**32
        label = f"{name}, seed {seed}"
        wandb = {"group": self.recipe.wandb.group or folder.name, "job_type": name, "name": label}
        recipe = recipes.changed(self.recipe, {**change, "seed": seed, "wandb": wandb})
        place = "-".join(name.replace(",", "").split())
        return Job(
            recipe, folder / place / f"seed-{seed}", label, partial(measure, self.evidence["scale"])
        )

    def _say(self, text: str) -> None:
        if not self.quiet:
            print(text, file=sys.stderr, flush=True)


def _data(recipe: Recipe, fitted: dict[str, Any] | None) -> Data:
    parts.import_from(Path.cwd(), project_root())
    if recipe.datamodule or not issubclass(parts.module_class(recipe), Module):
        raise UserError(
            "diagnose has to split and score the rows itself, so it needs data.source, and a "
            "module derived from heldout.module.Module.\n"
            "  With your own classes, try: heldout study RECIPE --vary KEY=A,B"
        )
    data: Any = parts.new_data(recipe, project_root(), fitted)
    return data
