"""A search for better settings, whose winner then has to beat the baseline in a study."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import optuna
from lightning.pytorch import Callback
from optuna.exceptions import ExperimentalWarning
from optuna.trial import FrozenTrial, TrialState

from heldout import recipe as recipes
from heldout.analysis.study import arms
from heldout.analysis.study.folder import StudyFolder
from heldout.analysis.study.nested import folds_for, warm_start_notes
from heldout.analysis.study.publish import publish
from heldout.analysis.study.results import Study
from heldout.analysis.study.run import compare_arms
from heldout.analysis.study.runner import StudyRunner, at_least
from heldout.analysis.study.scorer import Scorer
from heldout.analysis.tune import search as searching
from heldout.analysis.tune import space as spaces
from heldout.analysis.tune.trials import train_wave
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.files import Place
from heldout.reports import tune as report

JOURNAL = "optuna.log"
ANY_MODULE = {"optimizer.lr_scale": "log:0.03:30"}  # a search space that suits any module
STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass
class Tuned(Study):
    """The study of the baseline and the search's winner, with the search that led to it.

    Example: `heldout.tune("digits").arms[1].verdict` is "better" if the winner's gain is real.
    """

    # Each has its number, change, state, score, runs and error.
    trials: list[dict[str, Any]] = field(default_factory=list)
    # The space, the folds, the best trial's number and score, the baseline's, and `importance`.
    search: dict[str, Any] = field(default_factory=dict)


def tune(
    recipe: Recipe,
    search: arms.Vary = (),
    *,
    trials: int = 40,
    seeds: int = 5,
    folds: int | None = None,
    out: Place | None = None,
    metric: str | None = None,
    workers: int | None = None,
    callbacks: Sequence[Callback] = (),
) -> Study:
    """`heldout.tune`. The trials that `out` already holds are kept."""
    at_least(1, trials=trials, seeds=seeds, folds=folds)
    folds = folds or recipe.data.folds
    recipe = recipes.changed(recipe, {"data.folds": None, "data.fold": 0})
    request = {"verb": "tune", "trials": trials, "seeds": seeds, "metric": metric}
    runner = StudyRunner(recipe, out, request=request, callbacks=callbacks, workers=workers)
    texts = spaces.as_texts(search) or _default_space(runner)
    values = recipes.flat(recipe)
    space = {key: spaces.distribution(key, text, values.get(key)) for key, text in texts.items()}
    changes = [{key: value} for key in space for value in spaces.extremes(space[key])]
    scorer = runner.setup.scorer(metric, [runner.setup.plan(each) for each in ({}, *changes)])
    folds = folds or folds_for(runner)
    runner.request |= {"search": sorted(f"{k}={v}" for k, v in texts.items()), "folds": folds}
    notes = warm_start_notes(runner)
    with runner, _optuna_quiet():
        count = int(min(trials, spaces.size(space)))
        baseline, found = _search(runner, dict(sorted(space.items())), count, folds, scorer)
        complete = [trial for trial in found if trial.state == TrialState.COMPLETE]
        best = (max if scorer.higher_is_better else min)(complete, key=lambda t: t.value or 0)
        runner.say(f"Trial {best.number} is the best. It now meets the baseline, on fresh seeds.")
        winner = runner.setup.plan(best.params, f"trial-{best.number}")
        study = compare_arms(runner, [runner.setup.plan({}), winner], seeds, scorer)
        result = Tuned(**vars(study), trials=[_plain(runner, trial) for trial in found])
        result.notes += notes
        result.search = {
            "space": texts,
            "folds": folds,
            "best": best.number,
            "best_score": best.value,
            "baseline_score": baseline,
            "importance": searching.importances(found, result.higher_is_better),
        }
        runner.folder.save(result=result.to_json())
    return publish(result)


def resume(folder: StudyFolder) -> Study:
    keys = ("search", "trials", "seeds", "folds", "metric")
    options = {key: folder.record["request"][key] for key in keys}
    return tune(folder.recipe, out=folder.path, **options)


def _default_space(runner: StudyRunner) -> dict[str, str]:
    """The recipe's `search`. A built-in space loses the keys that a user's classes do not take."""
    recipe = runner.setup.baseline
    texts, usable = spaces.as_texts(recipe.search), {}
    if texts and all(recipe.search != own.search for own in recipes.shipped(recipe.data.modality)):
        return texts
    for key, text in texts.items():
        values = spaces.extremes(spaces.distribution(key, text, None))
        try:
            for value in values:
                runner.setup.plan({key: value})
            usable[key] = text
        except UserError:
            continue
    lost = [key for key in texts if key not in usable]
    if lost:
        runner.say(f"Not searching {', '.join(lost)}, which this recipe's classes do not take.")
    return usable | ANY_MODULE if "optimizer.lr" in lost or not usable else usable


def _search(
    runner: StudyRunner, space: spaces.Space, count: int, folds: int, scorer: Scorer
) -> tuple[float | None, list[FrozenTrial]]:
    """Train the missing trials. Returns the baseline's score on their rows, and all the trials."""
    journal, seed = runner.path / JOURNAL, runner.setup.baseline.seed
    store = searching.stored(journal)
    if store and store.trials:
        scorer.metric = store.user_attrs["metric"]
        scorer.higher_is_better = store.direction.name == "MAXIMIZE"
    for wave in searching.waves(count):
        found = store.trials if store else []
        if len(found) >= wave.stop:
            continue
        earlier = found[: wave.start]
        proposed = searching.propose(space, earlier, len(wave), scorer.higher_is_better, seed)
        # After a kill, the journal may hold a part of this wave.
        wanted = {f"trial-{n}": proposed[n - wave.start] for n in wave if n >= len(found)}
        if not found:
            wanted["baseline"] = {}  # the first wave also scores the unchanged recipe
        new = [each.frozen(space) for each in train_wave(runner, wanted, earlier, folds, scorer)]
        if not (store and found):  # the direction of the score is known only now
            if all(trial.state == TrialState.FAIL for trial in new):
                raise UserError(f"the first trials all failed: {new[-1].user_attrs['error']}")
            store = searching.stored(journal, scorer.higher_is_better)
            assert store
            store.set_user_attr("metric", scorer.metric)
            store.set_user_attr("baseline_score", new.pop().value)
        store.add_trials(new)
        for trial in store.trials[len(found) :]:
            runner.say(f"[{trial.number + 1}/{count}] {report.trial_line(_plain(runner, trial))}")
    assert store
    if not store.get_trials(states=[TrialState.COMPLETE]):
        first = store.trials[0].user_attrs["error"]
        journal.unlink()  # so that they are tried again, once the cause is mended
        raise UserError(f"every trial failed. The first: {first}")
    return store.user_attrs["baseline_score"], store.trials


def _plain(runner: StudyRunner, trial: FrozenTrial) -> dict[str, Any]:
    """The trial as the result lists it."""
    typed = [arms.plan(runner.setup.baseline, {k: v}).change[k] for k, v in trial.params.items()]
    return {
        "number": trial.number,
        "change": dict(zip(trial.params, typed, strict=True)),
        "state": STATES[trial.state],
        "score": trial.value,
        "runs": [str(runner.path / run) for run in trial.user_attrs["runs"]],
        "error": trial.user_attrs["error"],
    }


@contextmanager
def _optuna_quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(level)
