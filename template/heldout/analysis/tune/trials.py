"""Train one wave of a search's trials, and stop those that fall behind."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from optuna.trial import FrozenTrial, TrialState, create_trial

from heldout.analysis.executors.jobs import Job, Outcome
from heldout.analysis.study import arms
from heldout.analysis.study.nested import mean_score, trial_jobs
from heldout.analysis.study.runner import StudyRunner
from heldout.analysis.study.scorer import Scorer
from heldout.analysis.tune.search import PruningRule
from heldout.analysis.tune.space import Space
from heldout.errors import UserError
from heldout.runs.store import checkpoints
from heldout.scoring.loop import score_name
from heldout_callbacks.selection.monitors import scores


class Pruning(Callback):
    """Stops a run if `rule` prunes its best `metric` so far. It keeps every score's curve."""

    def __init__(self, rule: PruningRule, metric: str | None, higher: bool | None) -> None:
        self.rule, self.metric, self.higher = rule, metric, higher
        self.state: dict[str, Any] = {"curves": {}, "pruned": False}

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        logged = scores(trainer)
        # `val_loss` comes last, and so stands for "loss" where a training step logs that too.
        keys = {score_name(key): key for key in sorted(logged, key=len)}
        for name, key in keys.items():
            self.state["curves"].setdefault(name, []).append(logged[key])
        curve = best_so_far(self.state["curves"].get(self.metric, []), self.higher)
        behind = bool(curve) and self.rule.prunes(len(curve) - 1, curve[-1])
        if trainer.strategy.broadcast(behind):
            trainer.should_stop = self.state["pruned"] = True

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict


@dataclass
class Trial:
    values: dict[str, Any]
    jobs: list[Job] = field(default_factory=list)  # one for each fold
    outcomes: list[Outcome] = field(default_factory=list)
    curve: list[float] = field(default_factory=list)
    pruned: bool = False
    error: str | None = None

    def frozen(self, space: Space) -> FrozenTrial:
        score = math.nan if self.error else mean_score(self.outcomes)
        state = TrialState.PRUNED if self.pruned else TrialState.COMPLETE
        failed = math.isnan(score)
        runs = [each.run.path.parts[-3:] for each in self.outcomes if each.run]
        return create_trial(
            state=TrialState.FAIL if failed else state,
            value=None if failed else score,
            params=self.values,
            distributions={key: space[key] for key in self.values},
            intermediate_values=dict(enumerate(self.curve)),
            user_attrs={
                "runs": ["/".join(parts) for parts in runs],
                "error": self.error or ("its score is not a finite number." if failed else None),
            },
        )


def train_wave(
    runner: StudyRunner,
    wave: Mapping[str, dict[str, Any]],
    earlier: Sequence[FrozenTrial],
    folds: int,
    scorer: Scorer,
) -> list[Trial]:
    """Train the trials of `wave`, which has each one's values by its name.

    With folds, a trial is pruned between them. Without, it is pruned between validations.
    """
    rule = PruningRule(earlier, scorer.higher_is_better, by_fold=folds > 1)
    callbacks = [] if folds > 1 else [Pruning(rule, scorer.metric, scorer.higher_is_better)]
    trials = [Trial(values) for values in wave.values()]
    for name, trial in zip(wave, trials, strict=True):
        try:
            plan = arms.plan(runner.setup.baseline, trial.values)
            trial.jobs = trial_jobs(runner, plan, name, folds, scorer, callbacks)
        except UserError as error:  # values that cannot go together
            trial.error = str(error)
    for fold in range(folds):
        going = [trial for trial in trials if not (trial.pruned or trial.error)]
        done = [own[0] for own in runner.execute([[t.jobs[fold]] for t in going], brief=True)]
        scorer.settle(done)
        for trial, outcome in zip(going, done, strict=True):
            trial.outcomes.append(outcome)
            if outcome.error or not outcome.run:
                trial.error = outcome.error
            elif folds > 1:
                score = mean_score(trial.outcomes)
                trial.curve.append(score)
                trial.pruned = math.isfinite(score) and rule.prunes(fold, score)
            else:
                state = checkpoints.read(outcome.run.last)["callbacks"][callbacks[0].state_key]
                curve = state["curves"].get(scorer.metric, [])
                trial.curve = best_so_far(curve, scorer.higher_is_better)
                trial.pruned = state["pruned"]
    return trials


def best_so_far(curve: Sequence[float], higher: bool | None) -> list[float]:
    return (np.fmax if higher else np.fmin).accumulate(np.array(curve, float)).tolist()
