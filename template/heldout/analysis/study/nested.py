"""Choose settings without the validation rows, by scoring them on rows set aside from training."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback

from heldout import recipe as recipes
from heldout.analysis.executors.jobs import Job, Outcome
from heldout.analysis.study.arms import Plan
from heldout.analysis.study.crossfit import CrossFit
from heldout.analysis.study.folder import folder_name
from heldout.analysis.study.runner import StudyRunner
from heldout.analysis.study.scorer import Scorer
from heldout.runs.wandb.names import TRIAL
from heldout_callbacks.findings import Reporter

# Fewer rows than this rank settings too noisily. Then every training row is set aside in turn.
FEW_ROWS, FOLDS = 500, 3
FACTOR, ROUNDS = 3, 4  # each round moves the learning rate by this factor: up to 81 times in all
TRIAL_SEED = 1_000  # added to the baseline's, so that a study's own seeds are fresh ones
INIT_FROM_LEAK = "init-from-leak"


def folds_for(runner: StudyRunner) -> int:
    """How many folds score a trial. 1 stands for a single part of the training rows."""
    set_aside = runner.setup.training_rows * runner.setup.baseline.data.val_share
    return FOLDS if set_aside < FEW_ROWS else 1


def warm_start_notes(runner: StudyRunner) -> list[str]:
    """What the user should know of trials that start from the weights of `init_from`.

    Those weights may have met the rows that score a trial, which only misleads the search. If they
    have met the validation or test rows, this raises, as a run would.
    """
    setup = runner.setup
    if not setup.baseline.init_from:
        return []
    Reporter(setup.baseline.allow).report_each(setup.inherited_leaks(setup.baseline))
    if not setup.inherited_leaks(recipes.changed(setup.baseline, {"data.validation": "unused"})):
        return []
    return [
        f"{setup.baseline.init_from} was trained on rows that scored the trials, which favours "
        "settings that change it little. The verdict rests on the validation rows alone."
    ]


def trial_jobs(
    runner: StudyRunner,
    plan: Plan,
    name: str,
    folds: int,
    scorer: Scorer,
    callbacks: Sequence[Callback] = (),
) -> list[Job]:
    """A trial's job on each fold, in trials/. The last fold, the latest in time, comes first."""
    keys: dict[str, Any] = {"data.validation": "unused", "data.folds": folds if folds > 1 else None}
    if plan.recipe.init_from:  # see `warm_start_notes`
        keys["allow"] = [*plan.recipe.allow, INIT_FROM_LEAK]
    plan = Plan(plan.change, recipes.changed(plan.recipe, keys), name)
    runner.place(plan, f"trials/{folder_name(name)}")
    callbacks = callbacks if folds > 1 else [CrossFit(), *callbacks]
    jobs = runner.jobs(plan, runner.seeds(1, start=TRIAL_SEED), scorer, callbacks, TRIAL)
    for job in jobs:
        job.recipe.matched_rows = 0  # nothing reads a trial's training scores
    return jobs[::-1]


def mean_score(outcomes: Sequence[Outcome]) -> float:
    """The mean over the folds on which the score is defined. NaN if a run has failed."""
    if any(outcome.error for outcome in outcomes):
        return math.nan
    scores = [each.measured.score for each in outcomes if math.isfinite(each.measured.score)]
    return sum(scores) / len(scores) if scores else math.nan


def with_tuned_lr(runner: StudyRunner, plans: Sequence[Plan], scorer: Scorer) -> list[Plan]:
    """The plans, each with its own best learning rate.

    An arm tries a third of its rate and three times it, and goes on in the direction that helps.
    """
    folds = folds_for(runner)

    def scaled(plan: Plan, power: int) -> Plan:
        if power == 0:
            return plan
        scale = float(f"{plan.recipe.optimizer.lr_scale * FACTOR**power:.3g}")
        recipe = recipes.changed(plan.recipe, {"optimizer.lr_scale": scale})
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
