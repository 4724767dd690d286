"""Score a run's weights on the fixed rows, in the worker that trained it.

All scores come from the module's own validation step, as jackknife pseudo-values for row blocks.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch.nn.modules.batchnorm import _BatchNorm

from heldout.analysis.diagnose.evidence import Arm, BySplit, SkillScale, Subgroup
from heldout.analysis.diagnose.reference_arms import ReferenceArms
from heldout.analysis.diagnose.samples import HELD_OUT, SPLITS, Shuffled, positions
from heldout.analysis.diagnose.subgroups import weak_subgroups
from heldout.data.prepare import DataCache
from heldout.data.subsets import Subsets
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.reloaded import ReloadedRun
from heldout.runs.store.folder import Run
from heldout.scoring import stats
from heldout.scoring.loop import row_results, run_pass
from heldout.scoring.results import RowResults
from heldout_callbacks.selection.metric_names import direction

Results = dict[str, RowResults]  # by split
ByScore = dict[str, BySplit]  # by the name of a score
CHANCE = {"auroc": 0.5, "auc": 0.5, "r2": 0.0}
# A score with no known limit is taken to have come four fifths of the way on the training rows.
UNBOUNDED = 1.25
# A calibrated model's skill in loss is about the square of its skill in AUROC or accuracy.
RANKS_WELL, LAGGING = 0.3, 0.1


@dataclass
class Details:
    """What is measured on the baseline alone, or on another arm if the baseline failed."""

    scale: SkillScale
    shuffled: ByScore  # with each input given another row's target; empty if there are no targets
    recomputed: ByScore  # with BatchNorm's statistics taken anew
    references: dict[str, Arm]
    association: stats.Estimate | None = None
    subgroups: list[Subgroup] | None = None


@dataclass
class Measured:
    """A run's headline score and its loss, at its best weights and at its last."""

    rows: int  # the number of training rows
    best: ByScore
    last: ByScore
    diverged: bool  # some row's loss is not finite
    details: Details | None


def measure(run: Run, cache: DataCache, last: bool = False, details: bool = False) -> Measured:
    """Score the run's best weights. `last` adds its last weights, and `details` the `Details`."""
    with no_chatter():
        trained, summary = ReloadedRun(run), run.summary
        results = _results(trained.module, trained.subsets)
        names = {_headline(trained, results["train"]), "loss"}.intersection(results["val"].names)
        at_best = at_last = _pseudo_values(results, names)
        if last and summary["best_step"] != summary["cost"]["steps"]:
            at_last = _pseudo_values(_results(trained.load("last"), trained.subsets), names)
        losses = [each.losses for each in results.values() if each.losses is not None]
        diverged = not all(np.isfinite(each).all() for each in losses)
        more = _details(trained, results, names) if details else None
    return Measured(trained.subsets.size("train"), at_best, at_last, diverged, more)


def _details(trained: ReloadedRun, results: Results, names: set[str]) -> Details:
    module, subsets = trained.module, trained.subsets
    untrained, train = trained.load("initial"), results["train"]
    start = _training_scores(untrained, subsets)
    chance, shuffled, start_results = start, {}, None
    if getattr(getattr(module, "task", None), "generative", False):
        start_results = _results(untrained, subsets, HELD_OUT)
    else:
        mixed = _training_scores(module, Shuffled(subsets))
        # No score of an autoencoder depends on which target a row has. Each pair of passes has
        # the same batches and random draws, since the module may sample.
        ignores_targets = _alike(_training_scores(module, subsets), mixed) and _alike(
            start, _training_scores(untrained, Shuffled(subsets))
        )
        if train.targets is not None or not ignores_targets:
            chance = mixed
            shuffled = _pseudo_values(_results(module, Shuffled(subsets), HELD_OUT), names)

    scales = {name: _scale(trained, train, name, start[name], chance[name]) for name in names}
    skills = {name: scale.skill(train.value(name)) for name, scale in scales.items()}
    metric = _headline(trained, train)
    # Rows can be ranked well by outputs that have hardly moved, or that have blown up.
    if "loss" in names and skills[metric] > RANKS_WELL:
        metric = "loss" if skills["loss"] < LAGGING * skills[metric] ** 2 else metric

    found = Details(scales[metric], shuffled, _recomputed(trained, names), {})
    prepared = getattr(trained.data, "prepared", None)
    blocks = {split: _blocks(each) for split, each in results.items()}
    references = ReferenceArms(subsets, prepared) if shuffled else None
    if references and references.usable:
        found.references = references.arms(found.scale, blocks)
        found.association = references.association()
    if prepared:
        index = {split: prepared.index(split)[positions(subsets, split)] for split in SPLITS}
        found.subgroups = weak_subgroups(prepared, index, blocks, results, start_results)
    return found


def _scale(
    trained: ReloadedRun, train: RowResults, name: str, start: float, chance: float
) -> SkillScale:
    """The trivial and the perfect value of one score.

    Args:
        trained: The run.
        train: Its results on the training rows.
        name: The score.
        start: The score of the untrained network.
        chance: The score with shuffled targets, or `start` if the rows have no targets.
    """
    higher = (direction(name) or trained.recipe.stopping.mode) == "max"
    constant, reached = trained.trivial(train), train.value(name)
    if constant and name in constant.names:
        trivial = constant.value(name)
    elif higher:
        trivial = CHANCE.get(name, chance)
    else:  # an untrained network's loss can be far worse than a constant answer's
        trivial = min(start, chance)
    is_start = trivial == start and not constant
    model = "the network before training" if is_start else SkillScale.trivial_model
    perfect = float(higher)
    is_unbounded = reached > 1 if higher else min(reached, trivial) < 0
    if is_unbounded:
        perfect = trivial + (UNBOUNDED if higher else -UNBOUNDED) * abs(reached - trivial)
    if abs(perfect - trivial) < 1e-12:
        trivial = perfect - 1 if higher else perfect + 1
    return SkillScale(name, trivial, perfect, model)


def _recomputed(trained: ReloadedRun, names: set[str]) -> ByScore:
    """The scores with BatchNorm's statistics recomputed, or none without BatchNorm.

    They are of the best or the last weights, since stale statistics may have chosen badly.
    """
    if not any(isinstance(part, _BatchNorm) for part in trained.module.modules()):
        return {}
    subsets, found = trained.subsets, []
    batches = list(subsets.loader("train", positions(subsets, "train")))
    for module in (trained.load("best"), trained.load("last")):
        for part in module.modules():
            if isinstance(part, _BatchNorm):
                part.reset_running_stats()
                part.training, part.momentum = True, None  # the plain mean over batches
        run_pass(module, batches[:-1] or batches)  # the last may hold a single row
        found.append(_pseudo_values(_results(module.eval(), subsets), names))
    if "loss" not in names:
        return found[-1]
    return min(found, key=lambda each: each["loss"]["reserved"].mean())


def _results(module: Any, subsets: Subsets, splits: tuple[str, ...] = SPLITS) -> Results:
    return {s: row_results(module, subsets, s, positions(subsets, s)) for s in splits}


def _pseudo_values(results: Results, names: set[str]) -> ByScore:
    return {
        name: {
            split: stats.jackknife(partial(each.score, name), _blocks(each))
            for split, each in results.items()
        }
        for name in names
    }


def _training_scores(module: Any, subsets: Subsets) -> dict[str, float]:
    results, logged = run_pass(module, subsets.loader("train", positions(subsets, "train")))
    return (results.scores if results else {}) | logged


def _alike(first: dict[str, float], second: dict[str, float]) -> bool:
    return np.allclose([*first.values()], [second[name] for name in first], 1e-6, equal_nan=True)


def _headline(trained: ReloadedRun, results: RowResults) -> str:
    """The score to compare by: the task's own, but a logged score of up to 1 before a loss."""
    usual = trained.run.summary["metric"]
    bounded = [n for n in results.names if direction(n) == "max" and results.value(n) <= 1]
    return usual if usual in bounded or not bounded else bounded[0]


def _blocks(results: RowResults) -> np.ndarray:
    """Each row's jackknife block. Rows in time count singly, as only these periods are judged."""
    by_row = results.in_time and not results.row_scores
    return stats.blocks(np.arange(len(results)) if by_row else results.groups)
