"""The search itself: Optuna samples the trials, prunes them and stores them.

Trials go in waves, and each wave learns from the earlier ones alone. So a search gives the same
trials on one core as on a cluster, and after a kill as without one.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.importance import PedAnovaImportanceEvaluator
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from heldout.analysis.tune.space import Space, rounded

RANDOM_TRIALS = 8  # before the sampler starts to learn
WAVE = 8  # trials, which fill most machines and still leave the sampler several rounds to learn
WARM_UP = 0.2  # the part of training in which no trial is pruned
BEST_SHARE = 0.25  # of the trials. One that falls out of it is pruned.
FEW_TRIALS = 3  # complete ones, which are needed before any is pruned
MOST_DRAWS = 10_000  # in search of values that have not been tried


def waves(trials: int) -> Iterator[range]:
    """The trials' numbers in waves of 4, 4, then 8 or a quarter of those before.

    Asking for more trials moves no boundary, so an extended search equals an unbroken one.
    """
    start = 0
    while start < trials:
        stop = start + (WAVE // 2 if start < RANDOM_TRIALS else max(WAVE, start // 4))
        yield range(start, min(stop, trials))
        start = stop


def stored(file: Path, higher_is_better: bool | None = None) -> optuna.Study | None:
    """The Optuna study in `file`. If it has none, one is made, or None without a direction."""
    # Optuna's own lock would outlast a kill by half a minute.
    lock: Any = FileLock(file.with_name(f".{file.name}.lock"))
    storage = JournalStorage(JournalFileBackend(str(file), lock))
    if higher_is_better is None and not storage.get_all_studies():
        return None
    name, way = file.stem, _direction(higher_is_better)
    return optuna.create_study(storage=storage, study_name=name, direction=way, load_if_exists=True)


def propose(
    space: Space, earlier: Sequence[FrozenTrial], count: int, higher: bool | None, seed: int
) -> list[dict[str, Any]]:
    """The values of the next trials, each unlike all the others."""
    seed = (seed + len(earlier)) % 2**32
    startup = RANDOM_TRIALS if len(earlier) < RANDOM_TRIALS else 0
    # TPE's `constant_liar`, which is on by default, spreads out the trials of one wave.
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup)
    study, seen = _in_memory(earlier, higher, sampler=sampler), [each.params for each in earlier]
    at_random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    for _ in range(count):
        for source in itertools.chain([study], itertools.repeat(at_random, MOST_DRAWS)):
            values = {k: rounded(v, space[k]) for k, v in source.ask(space).params.items()}
            if values not in seen:
                break
        seen.append(values)
    return seen[len(earlier) :]


class PruningRule:
    """Prunes a trial that is not among the best quarter of the earlier waves' complete trials.

    A step is a validation or, `by_fold`, a fold.
    """

    def __init__(self, earlier: Sequence[FrozenTrial], higher: bool | None, by_fold: bool) -> None:
        complete = [trial for trial in earlier if trial.state == TrialState.COMPLETE]
        curves = [list(trial.intermediate_values.values()) for trial in complete]
        steps = max(map(len, curves), default=0)
        # A trial that stopped early keeps its best score for the steps that it left out.
        padded = [curve + curve[-1:] * (steps - len(curve)) for curve in curves]
        warm_up = 0 if by_fold else max(1, int(WARM_UP * steps))
        pruner = optuna.pruners.PercentilePruner(
            100 * BEST_SHARE, n_startup_trials=FEW_TRIALS, n_warmup_steps=warm_up
        )
        trials = [create_trial(value=0, intermediate_values=dict(enumerate(c))) for c in padded]
        self.study, self.steps = _in_memory(trials, higher, pruner=pruner), steps

    def prunes(self, step: int, score: float) -> bool:
        trial = create_trial(state=TrialState.RUNNING, intermediate_values={step: score})
        return step < self.steps - 1 and self.study.pruner.prune(self.study, trial)


def importances(trials: Sequence[FrozenTrial], higher: bool) -> dict[str, float]:
    """How far each key's values in the best quarter of the trials differ from those in all."""
    scored = [trial for trial in trials if trial.state != TrialState.FAIL]
    if len(scored) < RANDOM_TRIALS or len(scored[0].params) < 2:
        return {}
    sign = -1 if higher else 1
    scored.sort(key=lambda trial: (trial.state != TrialState.COMPLETE, sign * (trial.value or 0)))
    ranked = [
        create_trial(value=rank, params=trial.params, distributions=trial.distributions)
        for rank, trial in enumerate(scored)
    ]
    evaluator = PedAnovaImportanceEvaluator(target_quantile=BEST_SHARE)
    found = optuna.importance.get_param_importances(_in_memory(ranked, False), evaluator=evaluator)
    return {key: float(value) for key, value in found.items()}


def _in_memory(trials: Sequence[FrozenTrial], higher: bool | None, **parts: Any) -> optuna.Study:
    study = optuna.create_study(direction=_direction(higher), **parts)
    study.add_trials(trials)
    return study


def _direction(higher: bool | None) -> Any:
    return "maximize" if higher else "minimize"
