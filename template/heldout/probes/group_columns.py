"""Find groups, such as patients or speakers, by splitting on a column and seeing the score fall.

Scores are compared as skill, which is 0 for a model that ignores its inputs and 1 if it is perfect.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.encode.ordinal import coded
from heldout.data.prepare import Prepared
from heldout.data.read.columns import is_text
from heldout.data.split.hashing import hash_column, mix, sample
from heldout.probes.numbering import could_be_ids, is_date, plain_columns
from heldout.probes.probe import LARGE, Leak, Probe, development_rows, flags, material
from heldout.probes.reference_model import FOLDS, ReferenceModel, folds, standardized
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity

FEWEST_GROUPS = 8  # with fewer values, a column is a category that new rows will have too
FEWEST_PAIRS = 24  # pairs of rows that share a value, needed to measure their likeness
LEAST_SHARED = 0.2  # this share of the validation rows must have a value that training has too
LEAST_LIKENESS = 0.1  # a column whose rows are less alike than this is not worth a refit
CLEAR_FALL = 0.05  # in skill. A network tends to lose more than the quick model does
LARGEST_GROUP = 0.2  # a group with a larger share of the rows is a category, not an individual
FIXED = 0.95  # a group fixes the target if its rows differ in it this much less often than others
TRIED, TRIED_THOROUGHLY = 2, 6  # columns
# Small groups seldom meet in a small sample, so columns are ranked on a larger one.
RANKED_ROWS, RANKED_CELLS = 30_000, 2**20
NEIGHBOUR_ROWS, MOST_RANKED = 200, 32
SAMPLED_GROUPS = 40  # at least, where a large table is sampled by whole groups
# An id such as 309_1 or A12-left-2, up to its first or its last separator.
PREFIXES = (r"^([^-_./:# ]+)[-_./:# ].*$", r"^(.+)[-_./:# ].*$")


@dataclass(frozen=True)
class Grouping:
    """A way to put rows into groups: by a column's value, or by the `prefix` of its ids."""

    column: str
    prefix: str | None = None  # one of PREFIXES

    def cells(self, prepared: Prepared, index: np.ndarray) -> pa.ChunkedArray:
        column = prepared.rows.table[self.column].take(index)
        if self.prefix:
            return pc.replace_substring_regex(column.cast(pa.string()), self.prefix, r"\1")
        return column

    def ids(self, prepared: Prepared, index: np.ndarray) -> np.ndarray:
        """A hash of each row's group. A row with an empty cell is a group of its own."""
        cells = self.cells(prepared, index)
        return np.where(cells.is_valid().to_numpy(), hash_column(cells), mix(index))

    def name(self, prepared: Prepared) -> str:
        if not self.prefix:
            return repr(self.column)
        example = prepared.rows.table[self.column].drop_null()[0].as_py()
        part = re.sub(self.prefix, r"\1", example)
        return f"the start of {self.column!r} ({part!r} in {example!r})"

    def remedy(self, prepared: Prepared) -> tuple[dict[str, str], str]:
        """The recipe change that keeps these groups whole, if there is one, and the fix's text."""
        change = {"data.group": self.column}
        how = f"add {flags(change)}"
        if self.prefix:
            change, how = {}, "put that part in a column of its own, and name it as data.group"
        if prepared.rows.given is not None:
            change, how = {}, f"{how}, on data with no split of its own"
        return change, f"if it names individuals and the model is to meet new ones, {how}"


@dataclass(frozen=True)
class GroupSplit:
    """A grouping by which the score clearly falls."""

    leak: Leak
    after: float  # the skill on new groups
    groups: int
    together: float  # the share of a group's later rows that directly follow one of its rows
    is_smooth: bool  # whether adjacent numbers have alike targets too, as periods of time do


def undeclared_groups(probe: Probe, thorough: bool) -> list[GroupSplit]:
    """Refit with the likeliest columns as groups.

    Only the first result can be more than a note. It is the finest grouping whose rows are stored
    together, since another column may just describe its individuals. A further grouping is listed
    if it lowers the score even more, as a split by school may do beyond a split by child.
    """
    ranked = _ranked(probe, thorough)[: TRIED_THOROUGHLY if thorough else TRIED]
    found = list(filter(None, (_split_by(probe, grouping) for grouping in ranked)))
    found.sort(key=lambda each: (_is_note(each), -round(each.together, 1), -each.groups))
    kept = found[:1]
    for each in found[1:]:
        if (thorough or not _is_note(each)) and material(found[0].after, each.after):
            kept.append(replace(each, leak=each.leak.as_note()))
    return kept


def _is_note(split: GroupSplit) -> bool:
    return split.leak.finding.severity == "note"


def _split_by(probe: Probe, grouping: Grouping) -> GroupSplit | None:
    """Refit with these groups kept whole. None if they already are, or the score holds up."""
    prepared, column = probe.prepared, grouping.column
    index, groups = development_rows(prepared)
    ids = grouping.ids(prepared, index)
    in_val = np.isin(index, prepared.index("val"))
    shared = np.isin(ids[in_val], ids[~in_val]).mean() if in_val.any() else 0
    if shared < LEAST_SHARED:
        return None
    sizes = np.unique_counts(ids).counts
    together = np.count_nonzero(ids[1:] == ids[:-1]) / (len(ids) - len(sizes))
    if len(index) > len(probe.index):
        # Whole groups are sampled, or the random split would have nothing to leak.
        share = max(len(probe.index) / len(index), SAMPLED_GROUPS / len(sizes))
        chosen = sample(np.flatnonzero(mix(ids) <= share * 2.0**64), len(probe.index))
        probe, ids = Probe(prepared, index[chosen], groups[chosen]), ids[chosen]
    if len(np.unique(ids)) < FOLDS:
        return None
    same = _pairs(ids)[0]
    first, second = probe.y[same]
    by_chance = np.mean((first != np.roll(second, len(second) // 2, axis=0)).any(1))
    is_fixed = bool((first != second).any(1).mean() < (1 - FIXED) * by_chance)
    if prepared.settings.time and not is_fixed:
        return None  # a forecast is meant to meet the same individuals again

    def falls(usual: np.ndarray, apart: np.ndarray) -> bool:
        return probe.skill(usual, less=apart, groups=ids).positive()

    usual, apart = probe.predict(), probe.predict([column], folds(ids))
    if probe.value(usual) <= 0 or not falls(usual, apart):
        return None
    # Without the column, do the other inputs still give a row's group away?
    unnamed = probe.predict([column])
    is_recognized = falls(unnamed, apart) and material(probe.value(unnamed), probe.value(apart))
    is_number = not is_text(prepared.rows.table[column].type)
    if not is_recognized and is_number and column in probe.names:
        apart = probe.predict(held_out=folds(ids))  # a number may tell something of new values
        if not falls(usual, apart):
            return None

    before, after = probe.value(usual), probe.value(apart)
    # A category has few values for its rows, scattered through the file in numbers that vary by
    # chance. New rows will have those values too, and certainly one that many rows have.
    is_designed = together > 0.5 or sizes.var() < sizes.mean() / 2
    if _are_many(sizes):
        is_individual = is_recognized or is_designed or is_fixed
    else:
        is_individual = is_recognized and before - after >= LARGE
    is_individual &= sizes.max() <= LARGEST_GROUP * sizes.sum()
    severity: Severity = "note"
    if is_individual and (material(before, after) or before - after >= CLEAR_FALL):
        severity = "error" if is_fixed and is_recognized and not grouping.prefix else "warning"
    message = (
        f"a quick reference model has {probe.shown(before)} when rows are split at random, and "
        f"{probe.number(after)} when they are split by {grouping.name(prepared)}. {shared:.0%} of "
        "the validation rows share their value with training rows"
        f"{', and rows that share one have the same target' if is_fixed else ''}."
    )
    remedy, fix = grouping.remedy(prepared)
    finding = Finding("groups-across-splits", "leakage", severity, column, message, fix)
    leak = Leak(finding, remedy, probe.skill(usual, less=apart, groups=ids))
    is_smooth = is_number and not is_fixed and _is_smooth(probe, column)
    return GroupSplit(leak, after, len(sizes), float(together), is_smooth)


def _is_smooth(probe: Probe, column: str) -> bool:
    same, adjacent = _pairs(coded(probe.prepared.rows.table, [column], probe.index)[:, 0])
    centred = probe.y - probe.y.mean(0)
    return _correlation(centred, adjacent) > _correlation(centred, same) / 2


def _ranked(probe: Probe, thorough: bool) -> list[Grouping]:
    """The groupings whose rows are alike in their targets or inputs, the most alike first."""
    prepared = probe.prepared
    table, names = prepared.rows.table, plain_columns(prepared)
    names = [name for name in names if not is_date(table[name])]
    index = probe.index
    if prepared.encoder.columnar:  # any other rows are slow to describe
        most = int(np.clip(RANKED_CELLS // table.num_columns, len(index), RANKED_ROWS))
        index = np.union1d(index, sample(development_rows(prepared)[0], most))
    candidates = dict(_candidates(prepared, names, index))
    if not candidates:
        return []
    everyone = Probe(prepared, index, index) if len(index) > len(probe.index) else probe
    x, in_probe = everyone.described[0], np.isin(index, probe.index)
    linear = ReferenceModel(rounds=0).fit(x[in_probe], everyone.y[in_probe])
    residuals = everyone.y - linear.predict_linear(x)
    residuals -= residuals.mean(0)

    likeness = {}
    for grouping, level in candidates.items():
        same, adjacent = _pairs(level)
        likeness[grouping] = _correlation(residuals, same) - 2 / same.shape[1] ** 0.5
        if not is_text(table[grouping.column].type):
            # A measurement makes rows with adjacent values alike too. An id does not.
            likeness[grouping] -= max(_correlation(residuals, adjacent), 0)
    neighbours = _Neighbours(probe)
    for grouping in sorted(likeness, key=lambda each: -likeness[each])[:MOST_RANKED]:
        is_number = not is_text(table[grouping.column].type)
        share = neighbours.share(grouping.column, candidates[grouping][in_probe], is_number)
        likeness[grouping] = max(likeness[grouping], 0) + share
        sizes = np.bincount(candidates[grouping])
        is_category = not _are_many(sizes) and share < 2 * LEAST_LIKENESS
        if not thorough and (is_category or sizes.max() > LARGEST_GROUP * sizes.sum()):
            likeness[grouping] = 0  # it could give no more than a note
    worth = [each for each in likeness if likeness[each] >= LEAST_LIKENESS]
    return sorted(worth, key=lambda each: -likeness[each])


def _candidates(
    prepared: Prepared, names: list[str], index: np.ndarray
) -> Iterator[tuple[Grouping, np.ndarray]]:
    """Each grouping with enough groups and repeats, and each row's group as a rank from 0."""
    table = prepared.rows.table
    for name, values in zip(names, coded(table, names, index).T, strict=True):
        groupings = {Grouping(name): values}
        distinct = len(np.unique(values))
        if distinct < FEWEST_GROUPS:
            continue
        if not is_text(table[name].type):
            if not could_be_ids(values):
                continue
        elif distinct > len(values) / 2:
            for prefix in PREFIXES:
                ids = Grouping(name, prefix).ids(prepared, index)
                if len(np.unique(ids)) != distinct:
                    groupings[Grouping(name, prefix)], distinct = ids, len(np.unique(ids))
        for grouping, ids in groupings.items():
            _, level, sizes = np.unique(ids, return_inverse=True, return_counts=True)
            if len(sizes) >= FEWEST_GROUPS and len(ids) - len(sizes) >= FEWEST_PAIRS:
                yield grouping, level


def _are_many(sizes: np.ndarray) -> bool:
    """Whether there are about as many groups as rows in a group, or more."""
    return bool(len(sizes) >= sizes.mean() / 2)


def _pairs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows with the same value, and pairs with adjacent values, each shaped (2, pairs)."""
    order = np.lexsort((mix(np.arange(len(values))), values))  # the file's order pairs no rows
    _, starts, level, sizes = np.unique(values[order], True, True, True)
    first = np.flatnonzero(np.diff(level) == 0)
    following = np.where(level[first] + 1 < len(sizes), level[first] + 1, level[first] - 1)
    other = starts[following] + first % sizes[following]
    return order[np.stack([first, first + 1])], order[np.stack([first, other])]


def _correlation(centred: np.ndarray, pairs: np.ndarray) -> float:
    """The correlation within pairs of rows: 1 if they are equal, and about 0 if unrelated."""
    first, second = centred[pairs[0]], centred[pairs[1]]
    return float(2 * np.vdot(first, second) / (np.square([first, second]).sum() + 1e-12))


class _Neighbours:
    """The distances from some of a probe's rows to all of them."""

    def __init__(self, probe: Probe) -> None:
        x, self.names, _ = probe.described
        self.x = standardized(x).astype(np.float32)
        self.rows = sample(np.arange(len(x)), NEIGHBOUR_ROWS)
        self.distances = self._squared_distances(self.x)
        # Rows that the split already keeps together cannot leak.
        self.distances[probe.groups[self.rows, None] == probe.groups] = np.inf

    def share(self, column: str, level: np.ndarray, is_number: bool) -> float:
        """How much more often than by chance the nearest row has the same value in this column."""
        own = self._squared_distances(self.x[:, self.names == column])
        apart = np.abs(level[(self.distances - own).argmin(1)] - level[self.rows])
        chance = np.square(np.bincount(level) / len(level)).sum()
        if is_number:
            chance = max(chance, np.mean(apart == 1) / 2)
        return max(float(np.mean(apart == 0) - chance), 0.0)

    def _squared_distances(self, x: np.ndarray) -> np.ndarray:
        lengths = np.square(x).sum(1)
        return lengths[self.rows, None] + lengths - 2 * x[self.rows] @ x.T
