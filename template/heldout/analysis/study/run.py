"""`heldout study`: train a baseline and arms that each change it, on the same seeds and rows."""

from collections.abc import Sequence

from lightning.pytorch import Callback

from heldout import recipe as recipes
from heldout.analysis.executors.jobs import Job
from heldout.analysis.study import arms
from heldout.analysis.study.crossfit import CrossFit
from heldout.analysis.study.folder import StudyFolder
from heldout.analysis.study.judge import judge
from heldout.analysis.study.nested import warm_start_notes, with_tuned_lr
from heldout.analysis.study.publish import publish
from heldout.analysis.study.results import Study
from heldout.analysis.study.runner import StudyRunner, at_least
from heldout.analysis.study.scorer import Scorer
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.files import Place
from heldout.runs.store.folder import Run


def study(
    recipe: Recipe,
    changes: Sequence[arms.Change] = (),
    *,
    seeds: int = 5,
    folds: int | None = None,
    out: Place | None = None,
    metric: str | None = None,
    workers: int | None = None,
    tune_lr: bool = False,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> Study:
    """`heldout.study`, without the page. Runs that `out` already holds are continued or kept."""
    folds = recipe.data.folds if folds is None else folds
    at_least(1, seeds=seeds)
    at_least(2, folds=folds)
    if tune_lr and any(key.startswith("optimizer.lr") for change in changes for key in change):
        raise UserError("--tune-lr would undo a change of the learning rate.\n  Leave one out.")
    recipe = recipes.changed(recipe, {"data.folds": folds, "data.fold": 0})
    request = {"verb": "study", "seeds": seeds, "metric": metric, "tune_lr": tune_lr}
    runner = StudyRunner(
        recipe, out, request=request, callbacks=callbacks, workers=workers, quiet=quiet
    )
    plans = [runner.setup.plan(change) for change in ({}, *changes)]
    scorer = runner.setup.scorer(metric, plans)
    runner.request["changes"] = [plan.change for plan in plans[1:]]
    with runner:
        notes = []
        if tune_lr:
            notes = warm_start_notes(runner)
            runner.say("Choosing each arm's learning rate, on rows set aside from training")
            plans = with_tuned_lr(runner, plans, scorer)
        result = compare_arms(runner, plans, seeds, scorer)
        for arm, plan in zip(result.arms, plans, strict=True):
            arm.lr_scale = plan.recipe.optimizer.lr_scale if tune_lr else None
        result.notes += notes
        if tune_lr and folds:
            result.notes.append("The folds include the rows that chose each learning rate.")
        runner.folder.save(result=result.to_json())
    return result


def resume(folder: StudyFolder) -> Study:
    request = folder.record["request"]
    options = {key: request[key] for key in ("seeds", "metric", "tune_lr")}
    return publish(study(folder.recipe, request["changes"], out=folder.path, **options))


def compare_arms(
    runner: StudyRunner, plans: Sequence[arms.Plan], seeds: int, scorer: Scorer
) -> Study:
    """Train the arms, and judge each against the first."""
    recipe = plans[0].recipe
    folds, before = recipe.data.folds, recipes.flat(recipe)
    callbacks = [] if folds else [CrossFit()]
    outcomes = runner.execute(
        [runner.jobs(plan, runner.seeds(seeds), scorer, callbacks) for plan in plans]
    )
    scorer.settle([outcome for own in outcomes for outcome in own])
    varied = {key: before.get(key) for plan in plans for key in plan.change}
    result = Study(recipe.name, runner.path, seeds, folds, varied)
    result.metric, result.higher_is_better = scorer.metric or "loss", bool(scorer.higher_is_better)
    judge(result, plans, outcomes)
    if "loss" in result.metric and any(key.startswith("module") for key in varied):
        result.notes.append(f"If an arm changes how {result.metric} is computed, it won't compare.")
    runs = {run.path.relative_to(runner.path).as_posix() for a in result.arms for run in a.runs}
    inherited = set(runner.folder.record.get("inherited", ()))
    if runs & inherited and runs - inherited:
        result.notes.append("An earlier release trained some of these runs, perhaps differently.")
    result.final = _final(runner, result, plans)
    return result


def _final(runner: StudyRunner, result: Study, plans: Sequence[arms.Plan]) -> Run | None:
    """The run to pass to `final`: the winner's first seed, and not its luckiest.

    After folds, the winner is first trained on the usual split.
    """
    winner = result.winner
    if winner is None:
        return None
    if not result.folds:
        return winner.runs[0]
    plan = plans[result.arms.index(winner)]
    label = f"{plan.label} refit"
    recipe = runner.grouped(recipes.changed(plan.recipe, {"data.folds": None}), "refit", label)
    [[refit]] = runner.execute([[Job(recipe, runner.place(plan) / "refit", label)]])
    if refit.error:
        result.notes.append(f"The refit of {plan.label} failed: {refit.error}")
    return None if refit.error else refit.run
