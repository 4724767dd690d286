"""Choose settings without the validation rows, by scoring them on rows set aside from training."""

import dataclasses
import math
from collections.abc import Sequence

from lightning.pytorch import Callback

from heldout import recipe as recipes
from heldout.analysis.executors.jobs import Job, Outcome
from heldout.analysis.study.arms import Plan
from heldout.analysis.study.crossfit import CrossFit
from heldout.analysis.study.folder import folder_name
from heldout.analysis.study.runner import StudyRunner
from heldout.analysis.study.scorer import Scorer

FEW_ROWS, FOLDS = 500, 3  # where fewer rows would be set aside, every training row is, in turn
FACTOR, ROUNDS = 3, 4  # of the walk over learning rates, which so reaches 81 times either way


def folds_for(runner: StudyRunner) -> int:
    """1 stands for a single part of the training rows."""
    set_aside = runner.setup.training_rows * runner.setup.baseline.data.val_share
    return FOLDS if set_aside < FEW_ROWS else 1


def trial_jobs(
    runner: StudyRunner,
    plan: Plan,
    name: str,
    folds: int,
    scorer: Scorer,
    callbacks: Sequence[Callback] = (),
) -> list[Job]:
    """A run for each fold, the latest first, in trials/. Its seed is not among a study's."""
    keys = {"data.validation": "unused", "data.folds": folds if folds > 1 else None}
    plan = Plan(plan.change, recipes.changed(plan.recipe, keys), name)
    runner.place(plan, f"trials/{folder_name(name)}")
    callbacks = callbacks if folds > 1 else [CrossFit(), *callbacks]
    return runner.jobs(plan, runner.seeds(1, start=1_000), scorer, callbacks, "trial")[::-1]


def mean_score(outcomes: Sequence[Outcome]) -> float:
    """Over the folds on which the score is defined. NaN if a run has failed."""
    if any(outcome.error for outcome in outcomes):
        return math.nan
    scores = [each.measured.score for each in outcomes if math.isfinite(each.measured.score)]
    return sum(scores) / len(scores) if scores else math.nan


def with_tuned_lr(runner: StudyRunner, plans: Sequence[Plan], scorer: Scorer) -> list[Plan]:
    """Each arm at its own best learning rate: a third, or three times, and on while that helps."""
    folds = folds_for(runner)

    def scaled(plan: Plan, power: int) -> Plan:
        scale = float(f"{plan.recipe.optimizer.lr_scale * FACTOR**power:.3g}")
        recipe = (
            recipes.changed(plan.recipe, {"optimizer.lr_scale": scale}) if power else plan.recipe
        )
        return dataclasses.replace(plan, recipe=recipe)

    def jobs(plan: Plan, power: int) -> list[Job]:
        name = f"{plan.label} lr_scale={FACTOR**power:.3g}"
        return trial_jobs(runner, scaled(plan, power), name, folds, scorer)

    losses: list[dict[int, float]] = [{} for _ in plans]  # by arm and power: lower is better
    best = [0] * len(plans)
    for _ in range(ROUNDS):
        near = [(n, best[n] + step) for n in range(len(plans)) for step in (0, -1, 1)]
        wanted = [(n, power) for n, power in near if power not in losses[n]]
        done = runner.execute([jobs(plans[n], power) for n, power in wanted])
        scorer.settle([outcome for own in done for outcome in own])
        for (n, power), outcomes in zip(wanted, done, strict=True):
            score = mean_score(outcomes) * (-1 if scorer.higher_is_better else 1)
            losses[n][power] = math.inf if math.isnan(score) else score
        best = [min(own, key=own.__getitem__) for own in losses]
    return [scaled(plan, power) for plan, power in zip(plans, best, strict=True)]
