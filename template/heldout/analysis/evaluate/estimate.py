"""The scores to expect on new rows, estimated without their labels.

The validation rows show how far the model's answers can be believed. From that, targets are
simulated for the new rows, and scored. The same is done to the validation rows, where the true
score is known, and the simulation's error there is taken off.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from heldout.analysis.evaluate.pairs import Pair
from heldout.analysis.evaluate.samples import Sample, Scores
from heldout.probes.bins import as_numbers
from heldout.probes.reference_model import ReferenceModel
from heldout.scoring import stats
from heldout.scoring.calibration import calibrated
from heldout.scoring.intervals import LIMITS, estimates, intervals

SIMULATED_ROWS, SIMULATED_CELLS = 40_000, 1_000_000  # which add an error of about 0.002
# Weights that match the old rows to the new are noisy. They count half at this many effective rows.
HALF_TRUSTED = 300
# The log of a residual's size is taken after adding this share of the mean size, or the residuals
# that happen to be near 0 would decide the fit.
RESIDUAL_OFFSET = 0.3


@dataclass(frozen=True)
class Expected:
    """The expected `scores` of the new rows that resemble some old (validation) rows."""

    scores: Scores
    old: Sample  # weighted to be like those rows
    rows: float  # the effective number of those new rows

    def intervals(self) -> dict[str, list[float]]:
        """95% intervals, which allow for sampling in both sets of rows, but not concept shift."""
        wider = (1 + stats.effective_n(self.old.weights) / self.rows) ** 0.5
        found = {
            name: replace(estimate, value=self.scores[name], error=estimate.error * wider)
            for name, estimate in estimates(self.old.results).items()
        }
        return intervals(self.old.results, found)


def expected_scores(pair: Pair, by_class: np.ndarray | None = None) -> Expected:
    """Estimate the scores of `pair.new` from its inputs. Some of its rows must resemble old ones.

    `by_class` holds the pair's weights where only the classes' shares have moved.
    """
    new = pair.new.without_labels().take(np.flatnonzero(pair.has_like))
    rows = stats.effective_n(new.weights)
    if new.predictions is None:  # nothing to simulate from, so the weights must do it all
        matched = pair.old.weighted(pair.matched[~pair.is_new])
        return Expected(matched.scores, matched, rows)
    alike = pair.old.weighted(_tempered(pair) if by_class is None else by_class[~pair.is_new])
    if new.task.labels:
        old, (old_odds, new_odds) = alike, _probabilities(alike, new)
    else:  # the model of the errors' size allows for the columns itself
        old, (old_odds, new_odds) = pair.old, _error_sizes(pair)
    before, after = _simulated(old, old_odds).scores, _simulated(new, new_odds).scores
    scores = {
        name: _corrected(name, after[name], before[name], true) for name, true in old.scores.items()
    }
    return Expected(scores, alike, rows)


def _tempered(pair: Pair) -> np.ndarray:
    """The old rows' matching weights, shrunk towards their plain ones if few rows carry them."""
    matched = pair.matched[~pair.is_new]
    rows = stats.effective_n(matched)
    trust = rows / (rows + HALF_TRUSTED)
    return trust * matched + (1 - trust) * pair.old.weights / pair.old.weights.mean()


def _probabilities(old: Sample, new: Sample) -> list[np.ndarray]:
    """The old and the new rows' probabilities, both calibrated on the old rows."""
    outcomes = (old.residuals.reshape(old.predictions.shape) + old.predictions).round()
    weights = old.weights * stats.effective_n(old.weights) / old.weights.sum()
    both = np.concatenate([old.predictions, new.predictions])
    return np.split(calibrated(old.predictions, outcomes, weights, both), [len(old)])


def _error_sizes(pair: Pair) -> list[np.ndarray]:
    """The expected size of a regression's error, for the old rows and the new in `has_like`."""
    predictions = np.concatenate([pair.old.predictions, pair.new.predictions])
    columns = [predictions, np.abs(predictions - pair.old.predictions.mean())]
    categorical = [False, False]
    for name, column in pair.columns.items():
        columns.append(as_numbers(pair.table[name]) if column.ordered else column.codes)
        categorical.append(not column.ordered)
    x, sizes = np.column_stack(columns), np.abs(pair.old.residuals[:, 0])
    logs = np.log(sizes + RESIDUAL_OFFSET * sizes.mean() + 1e-300)
    model = ReferenceModel(np.array(categorical), rounds=0).fit(x[~pair.is_new], logs)
    old, new = np.split(np.exp(model.predict(x) - logs.mean()), [len(pair.old)])
    unit = (pair.old.error / np.average(old**2, weights=pair.old.weights)) ** 0.5
    return [old * unit, new[pair.has_like] * unit]


def _simulated(sample: Sample, odds: np.ndarray) -> Sample:
    """Copies of the rows with drawn targets. `odds` are probabilities, or the errors' sizes."""
    wanted = min(SIMULATED_ROWS, SIMULATED_CELLS // odds[0].size)
    copies = 2 * max(1, wanted // (2 * len(sample)))
    copy, row = np.divmod(np.arange(copies * len(sample)), len(sample))
    kind, odds = sample.task.kind, odds[row]
    # Each copy draws from its own part of 0 to 1, which lessens the simulation's noise.
    shape = odds.shape if kind == "multilabel" else row.shape
    draws = ((copy + np.random.default_rng(0).random(shape).T) / copies).T
    if kind == "regression":
        targets = sample.predictions[row] + np.where(draws < 0.5, -odds, odds)
    elif kind == "multiclass":
        reached = odds.cumsum(1)
        targets = (reached < draws[:, None] * reached[:, -1:]).sum(1)
    else:
        targets = (draws < odds).astype(np.int64)
    return replace(replace(sample, table=pa.table({})).take(row), targets=targets)


def _corrected(name: str, new: float, old: float, true: float) -> float:
    """The `new` simulated score, less the error by which the `old` one misses the `true` one."""
    low, high = LIMITS.get(name, (-np.inf, np.inf))
    if not low <= true <= high:  # an own score may bear a usual name and have another range
        low, high = -np.inf, np.inf
    best = low if np.isfinite(low) else high
    if np.isfinite(low) != np.isfinite(high) and old != best:  # an error, which scales
        return float(best + (new - best) * (true - best) / (old - best))
    return float(np.clip(new + true - old, low, high))
