"""Score a run's weights on the fixed rows, through the module's own validation step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from scipy.optimize import linear_sum_assignment
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from heldout.analysis.diagnose.evidence import HELD_OUT, SPLITS, Baseline, BySplit, Fit
from heldout.analysis.diagnose.samples import Shuffled, positions
from heldout.data.subsets import Subsets
from heldout.probes.probe import SMALLEST
from heldout.runs.trained import Trained
from heldout.scoring import stats
from heldout.scoring.loop import row_results, run_pass
from heldout.scoring.metrics import decide
from heldout.scoring.results import RowResults
from heldout_callbacks.selection.metric_names import direction

Results = dict[str, RowResults]
CHANCE = {"auroc": 0.5, "auc": 0.5, "r2": 0.0}
WORST = -1e3  # the skill of a model whose score is not finite


class Yardstick:
    """What all arms are measured by: one metric, its range, and the blocks of rows.

    Args:
        trained: the first run that finished, which is the baseline unless that failed.
        may_shift: whether the validation rows can be of another kind than the training rows.
    """

    def __init__(self, trained: Trained, may_shift: bool) -> None:
        self.trained, self.may_shift = trained, may_shift
        self._best = results = _results(trained.module, trained.subsets)
        self.blocks = {split: _blocks(each) for split, each in results.items()}
        train, subsets, untrained = results["train"], trained.subsets, trained.load("initial")
        shuffled = _scores(trained.module, Shuffled(subsets))
        before, mixed = (_scores(untrained, each) for each in (subsets, Shuffled(subsets)))
        # If no score depends on which target a row has, there is none, as in an autoencoder.
        same = _alike(before, mixed) and _alike(train.scores, shuffled)
        self.has_targets = train.targets is not None or not same
        constant = trained.trivial(train)

        def limits(name: str) -> tuple[float, float]:
            reached, chance = train.value(name), (shuffled if self.has_targets else before)[name]
            higher = (direction(name) or trained.recipe.stopping.mode) == "max"
            # An untrained network's loss can be far worse than a constant answer's.
            trivial = CHANCE.get(name, chance) if higher else min(before[name], chance)
            trivial = constant.value(name) if constant else trivial
            perfect = float(higher)
            if (reached > 1) if higher else (min(reached, trivial) < 0):  # it has no known limit
                perfect = trivial + (1.25 if higher else -1.25) * abs(reached - trivial)
            return (trivial if abs(perfect - trivial) > 1e-12 else 1 - perfect), perfect

        def skill(name: str) -> float:
            trivial, perfect = limits(name)
            return (train.value(name) - trivial) / (perfect - trivial)

        self.metric = name = _metric(trained, train)
        # Rows can be ranked well by outputs that have hardly moved, or that have blown up.
        if "loss" in train.names and skill(name) > 0.3 and skill("loss") < 0.1 * skill(name) ** 2:
            self.metric = "loss"
        self.trivial, self.perfect = limits(self.metric)

    def skill(self, score: Callable[[np.ndarray], np.ndarray], block: np.ndarray) -> list[float]:
        values = (stats.jackknife(score, block) - self.trivial) / (self.perfect - self.trivial)
        return values.tolist()

    def fit(self, trained: Trained) -> tuple[Fit, LightningModule, Results]:
        """A run's skills. And the weights that it is judged by, with their results."""
        summary, module = trained.run.summary, trained.module
        results = self._best if trained is self.trained else _results(module, trained.subsets)
        kept = last = self.skills(results)
        if summary["best_step"] != summary["cost"]["steps"]:
            last = self.skills(latest := _results(final := trained.load("last"), trained.subsets))
            # Validation rows of another kind may choose weights that have learnt nothing yet.
            if self.may_shift and np.mean(last["reserved"]) > np.mean(kept["reserved"]) + SMALLEST:
                kept, module, results = last, final, latest
        curves = ("step", "train/loss", "gap/loss")
        fit = Fit(
            rows=trained.subsets.size("train"),
            kept=kept,
            last=last,
            history=[{k: row[k] for k in curves if k in row} for row in trained.run.history],
            steps=summary["cost"]["steps"],
            best_step=summary["best_step"],
            cpu_seconds=summary["cost"]["cpu_seconds"],
        )
        return fit, module, results

    def skills(self, results: Results) -> BySplit:
        found = {}
        for split, each in results.items():
            block = _blocks(each) if split == "train" else self.blocks[split]
            found[split] = self.skill(partial(each.score, self.metric), block)
            if not np.isfinite(each.losses if each.losses is not None else 0).all():
                found[split] = [WORST] * len(found[split])
        return found

    def losses(self, results: Results) -> BySplit:
        """Of the baseline's rows. Where no loss is logged, the metric stands in."""
        name = "loss" if "loss" in self._best["val"].names else self.metric
        sign = 1 if name == "loss" else np.sign(self.trivial - self.perfect)
        return {
            split: (sign * stats.jackknife(partial(each.score, name), self.blocks[split])).tolist()
            for split, each in results.items()
        }

    def baseline(self, module: LightningModule, results: Results) -> Baseline:
        subsets = self.trained.subsets
        shuffled = _results(module, Shuffled(subsets), HELD_OUT) if self.has_targets else {}
        for part in module.modules():
            part.training = not isinstance(part, _NormBase)
        noisy = _scores(module, subsets).get("loss")
        module.eval()
        return Baseline(
            metric=self.metric,
            trivial=self.trivial,
            perfect=self.perfect,
            loss=self.losses(results),
            shuffled_loss=self.losses(shuffled),
            recomputed_loss={},
            train_mode_loss=noisy,
            relabelled=_relabelled(results["val"]),
        )

    def recomputed(self) -> Results | None:
        """With BatchNorm's statistics taken anew. Stale ones may have chosen the wrong weights."""
        subsets, found = self.trained.subsets, []
        if not any(isinstance(part, _BatchNorm) for part in self.trained.module.modules()):
            return None
        batches = list(subsets.loader("train", positions(subsets, "train")))
        for module in (self.trained.load("best"), self.trained.load("last")):
            for norm in (part for part in module.modules() if isinstance(part, _BatchNorm)):
                norm.reset_running_stats()
                norm.training, norm.momentum = True, None  # the plain mean over batches
            run_pass(module, batches[:-1] or batches)  # the last may hold a single row
            found.append(_results(module.eval(), subsets))
        return min(found, key=lambda results: np.mean(self.losses(results)["reserved"]))


def _results(module: Any, subsets: Subsets, splits: tuple[str, ...] = SPLITS) -> Results:
    return {s: row_results(module, subsets, s, positions(subsets, s)) for s in splits}


def _scores(module: LightningModule, subsets: Subsets) -> dict[str, float]:
    results, logged = run_pass(module, subsets.loader("train", positions(subsets, "train")))
    return (results.scores if results else {}) | logged


def _alike(first: dict[str, float], second: dict[str, float]) -> bool:
    return np.allclose([*first.values()], [second[name] for name in first], 1e-6, equal_nan=True)


def _metric(trained: Trained, results: RowResults) -> str:
    """The task's headline score. Of logged ones, a score up to 1 comes before a loss."""
    usual = trained.run.summary["metric"]
    bounded = [n for n in results.names if direction(n) == "max" and results.value(n) <= 1]
    return usual if usual in bounded or not bounded else bounded[0]


def _blocks(results: RowResults) -> np.ndarray:
    """The question is about these periods, not future ones, so their rows count one by one."""
    by_row = results.in_time and not results.logged
    return stats.blocks(np.arange(len(results)) if by_row else results.groups)


def _relabelled(results: RowResults) -> list[float]:
    predictions, targets = results.predictions, results.targets
    if predictions is None or targets is None or targets.ndim > 1 or targets.dtype.kind == "f":
        return []
    decided = decide(predictions, targets, 0.5)
    classes, codes = np.unique([decided, targets], return_inverse=True)
    if len(classes) > 256:
        return []
    confusion = np.zeros((len(classes),) * 2)
    np.add.at(confusion, tuple(codes.reshape(2, -1)), 1 / len(targets))
    return [float(confusion.trace()), float(confusion[linear_sum_assignment(-confusion)].sum())]
