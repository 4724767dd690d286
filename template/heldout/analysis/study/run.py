"""A baseline and arms that each change it, over the same seeds and the same rows."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.analysis.study import arms
from heldout.analysis.study.crossfit import Halves, Scored, score_run
from heldout.analysis.study.folder import StudyFolder
from heldout.analysis.study.jobs import Job, Trained
from heldout.analysis.study.judge import judge
from heldout.analysis.study.results import Study
from heldout.analysis.study.setup import preflight
from heldout.analysis.study.workers import run_all
from heldout.config.schema import Recipe
from heldout.errors import UserError, unknown
from heldout.runs.folder import Run
from heldout.runs.quiet import no_chatter
from heldout.runs.signals import Interrupted
from heldout_callbacks.ledger import project_root
from heldout_callbacks.selection.metric_names import direction

Measure = Callable[[Trained], Any]
Place = str | os.PathLike[str]


def study(
    recipe: Recipe,
    changes: Sequence[arms.Change] = (),
    *,
    seeds: int = 5,
    folds: int | None = None,
    out: Place | None = None,
    metric: str | None = None,
    workers: int | None = None,
    measure: Measure | None = None,
    quiet: bool = False,
) -> Study:
    """Runs that `out` already holds are continued or kept. `measure` is called on every run."""
    folds = recipe.data.folds if folds is None else folds
    for name, count, least in (("seeds", seeds, 1), ("folds", folds, 2), ("workers", workers, 1)):
        if count is not None and count < least:
            raise UserError(f"--{name} is {count}.\n  Give {least} or more.")
    root = project_root()
    recipe = recipes.changed(recipe, {"data.folds": folds, "data.fold": 0})
    with no_chatter():
        ground = preflight(arms.plan(recipe, changes), root, metric)
    plans = ground.plans
    request = {
        "recipe": recipes.to_tree(plans[0].recipe),
        "changes": [plan.change for plan in plans[1:]],
        "seeds": seeds,
        "metric": metric,
    }
    folder = StudyFolder.claim(None if out is None else Path(out), root, request, ground.data)
    scoring = partial(_measure, ground.metric, measure)
    wanted = [_jobs(folder, plan, seeds, scoring) for plan in plans]
    jobs: dict[Path, Job] = {}
    for job in itertools.chain(*wanted):
        jobs.setdefault(job.folder, job)  # equal arms share their runs
    before = arms.flat(plans[0].recipe)
    varied = {key: before.get(key) for plan in plans for key in plan.change}
    result = Study(recipe.name, folder.path, seeds, folds, varied)
    with Run(folder.path).locked():
        folder.save()
        if not quiet:
            begun = sum(job.run is not None for job in jobs.values())
            earlier = f" ({begun} of its {len(jobs)} runs are there already)" * (begun > 0)
            print(f"{recipe.name}: a study in {folder.path}{earlier}", file=sys.stderr)
        try:
            done = dict(zip(jobs, run_all([*jobs.values()], workers, quiet), strict=True))
            outcomes = [[done[job.folder] for job in own] for own in wanted]
            first = next((each.run for each in done.values() if each.run and not each.error), None)
            result.metric = ground.metric or (_own_metric(first) if first else "loss")
            result.higher_is_better = _way(result.metric, ground.higher_is_better, recipe)
            judge(result, plans, outcomes)
            result.notes += _caveats(result, recipe)
            result.final = _final(result, folder, plans, quiet)
        except Interrupted as stop:
            raise Interrupted(stop.number, str(folder.path)) from None
        folder.save(status="finished", result=result.to_json())
    return result


def resume(path: Place) -> Study:
    request = StudyFolder.open(path).record["request"]
    recipe = recipes.from_tree(request["recipe"])
    return study(
        recipe, request["changes"], seeds=request["seeds"], metric=request["metric"], out=path
    )


def _jobs(folder: StudyFolder, plan: arms.Plan, seeds: int, measure: Measure) -> list[Job]:
    jobs, folds = [], plan.recipe.data.folds
    for seed in range(plan.recipe.seed, plan.recipe.seed + seeds):
        for fold in range(folds or 1):
            name = f"seed-{seed}" + f"-fold-{fold}" * bool(folds)
            recipe = recipes.changed(plan.recipe, {"seed": seed, "data.fold": fold})
            label = f"{plan.label} {name}"
            recipe = _grouped(recipe, folder, plan.label, label)
            halves = [] if folds else [Halves()]
            jobs.append(Job(recipe, folder.arm(plan) / name, label, measure, halves))
    return jobs


def _grouped(recipe: Recipe, folder: StudyFolder, job_type: str, name: str) -> Recipe:
    group = recipe.wandb.group or folder.record["group"]
    # W&B refuses a longer job type.
    wandb = dataclasses.replace(recipe.wandb, group=group, job_type=job_type[-64:], name=name)
    return dataclasses.replace(recipe, wandb=wandb)


def _measure(metric: str | None, extra: Measure | None, trained: Trained) -> tuple[Scored, Any]:
    metric, logged = metric or _own_metric(trained.run), trained.run.summary["val"]
    if metric not in logged:
        raise unknown("validation score", metric, logged)
    with no_chatter():
        return score_run(trained, metric), extra(trained) if extra else None


def _own_metric(run: Run) -> str:
    """For a user's own module. A loss comes last, as the arms may not share one."""
    summary = run.summary
    known = [name for name in summary["val"] if direction(name) and "loss" not in name]
    return known[0] if known else summary["metric"]


def _way(metric: str, higher: bool | None, recipe: Recipe) -> bool:
    stopping = recipe.stopping
    monitored = stopping.monitor in (metric, f"val/{metric}", f"val_{metric}")
    way = (monitored and stopping.mode) or direction(metric)
    if higher is None and not way:
        raise UserError(
            f"it is not clear whether a higher {metric} is better.\n"
            "  Choose another --metric, or monitor this one and set stopping.mode."
        )
    return way == "max" if higher is None else higher


def _caveats(result: Study, recipe: Recipe) -> list[str]:
    notes = []
    if recipe.datamodule:
        notes.append("Your data module's rows are taken as independent: its groups are unknown.")
    keys = [key for arm in result.arms for key in arm.change]
    if "loss" in result.metric and any(key.startswith("module") for key in keys):
        notes.append(f"If an arm changes how {result.metric} is computed, it does not compare.")
    return notes


def _final(result: Study, folder: StudyFolder, plans: list[arms.Plan], quiet: bool) -> Run | None:
    """The winner's first seed, not its luckiest. After folds, the winner on the usual split."""
    if (winner := result.winner) is None:
        return None
    if not result.folds:
        return winner.runs[0]
    plan = plans[result.arms.index(winner)]
    label = f"{plan.label} refit"
    recipe = _grouped(recipes.changed(plan.recipe, {"data.folds": None}), folder, "refit", label)
    refit = run_all([Job(recipe, folder.arm(plan) / "refit", label)], 1, quiet)[0]
    if refit.error:
        result.notes.append(f"The refit of {plan.label} failed: {refit.error}")
    return None if refit.error else refit.run
