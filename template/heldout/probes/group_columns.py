"""A column that names a patient, user or device, and whether the score holds for new ones."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.encode.ordinal import coded
from heldout.data.prepare import Prepared
from heldout.data.read.columns import is_text
from heldout.data.read.names import target_columns
from heldout.data.split.hashing import mix, sample
from heldout.probes.reference_model import (
    ROWS,
    SMALLEST,
    Leak,
    Probe,
    development_rows,
    flags,
    folds,
    material,
)
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity

FEWEST_GROUPS = 8
_NAMED = r"(?i:(^|[^a-z])(id|patient|subject|participant|speaker)$)|[a-z](Id|ID)$"


@dataclass(frozen=True)
class Candidate:
    """A column whose values repeat, in rows that have more in common than that value."""

    column: str
    likeness: float  # of the targets within a value: 0 if as unlike as any, and 1 if equal
    identifies: bool  # by its name, or by most other features being alike within a value
    individual: bool  # as against a category, such as a postcode, that new rows will have too
    is_code: bool  # text or whole numbers
    evident: bool  # whether anything but the target says so


def plain_columns(prepared: Prepared) -> list[str]:
    """The numbers, dates and categories that have no part in the split, features or not."""
    settings, types = prepared.settings, pa.types
    aside = {*target_columns(settings), settings.split, settings.group, settings.time}
    aside |= {settings.input, settings.weight}
    return [
        field.name
        for field in prepared.rows.table.schema
        if field.name not in aside
        and (types.is_floating(field.type) or types.is_timestamp(field.type) or is_text(field.type))
    ]


def undeclared_group(probe: Probe, times: list[str], thorough: bool) -> Iterator[Leak]:
    """Each candidate is tried by refitting the probe. Unless `thorough`, categories are not."""
    prepared = probe.prepared
    candidates = [each for each in _candidates(prepared, times) if thorough or each.individual]
    if prepared.settings.time:  # a forecast is meant to meet the same individuals again
        candidates = [each for each in candidates if each.individual and each.likeness >= 0.9]
    leaks = (_tried(probe, each) for each in candidates[: 16 if thorough else 4])
    note = None
    for leak in filter(None, leaks):
        if leak.finding.severity != "note":
            yield leak
            return
        note = note or leak
    yield from filter(None, [note])


def _tried(probe: Probe, candidate: Candidate) -> Leak | None:
    prepared, name = probe.prepared, candidate.column
    if (shared := _shared(prepared, name)) < 0.2:
        return None
    index, groups = development_rows(prepared)
    ids = np.unique(coded(prepared.rows.table, [name], index)[:, 0], return_inverse=True)[1]
    if len(index) > len(probe.index):
        # Whole groups are sampled, or the random split would have nothing to leak.
        kept = max(ROWS / len(ids), 40 / (ids.max() + 1))
        chosen = sample(np.flatnonzero(mix(ids) <= kept * 2.0**64), ROWS)
        probe, ids = Probe(prepared, index[chosen], groups[chosen]), ids[chosen]
    # Numbers that were given out in order, say cases first, would tell the target of new ones too.
    apart = probe.predict(probe.without([name] * candidate.identifies), folds(ids))
    drop, new = probe.skill(probe.at_random, apart, groups=ids), probe.skill(apart).value
    gain = new + drop.value - max(new, 0)
    depends = drop.positive() and material(new + drop.value, max(new, 0))
    if candidate.identifies:  # the column is known for what it is, so less evidence will do
        depends = drop.value > 1.3 * drop.error and gain >= min(SMALLEST, (1 - new) / 5) > 0
    if not depends:
        return None
    fixed = candidate.likeness >= 0.9
    message = (
        f"rows with the same {name!r} {'have the same target' if fixed else 'are alike'}, and "
        f"{shared:.0%} of the validation rows share theirs with training rows. A probe model has "
        f"{probe.shown(new + drop.value)} split at random, and {probe.shown(new)} by {name!r}."
    )
    remedy = {"data.group": name}
    fix = f"if the model is to meet a new {name!r}, add {flags(remedy)}"
    if prepared.rows.given is not None:
        remedy, fix = {}, f"{fix}, on data with no split of its own"
    severity: Severity = "error" if fixed and candidate.evident else "warning"
    severity = severity if candidate.individual else "note"
    finding = Finding("groups-across-splits", "leakage", severity, name, message, fix)
    return Leak(finding, remedy, gain)


def _candidates(prepared: Prepared, times: list[str]) -> list[Candidate]:
    """The columns that could name a group, the likeliest first. `times` are calendars."""
    names, table = plain_columns(prepared), prepared.rows.table
    train = prepared.index("train")
    if prepared.settings.group or not prepared.settings.time:
        # One row of each known group or set of copies: those are kept together already.
        train = np.sort(train[np.unique(prepared.group_ids("train"), return_index=True)[1]])
    if not names or len(train) < 4 * FEWEST_GROUPS:
        return []
    index = sample(train, int(np.clip(2**20 // len(names), 2000, 30_000)))
    x = coded(table, names, index)
    changes = np.count_nonzero(np.diff(x, axis=0), axis=0)  # in the file's order
    shuffled = np.argsort(mix(index, 1))  # so that the file's order pairs no rows
    x, y = x[shuffled], prepared.targets[index[shuffled]].reshape(len(index), -1)
    is_number = np.array([not is_text(table[name].type) for name in names])
    features = sample(np.flatnonzero(np.isin(names, prepared.rows.features)), 64)
    others = np.where(is_number[features], _ranks(x[:, features]), x[:, features])
    others, dates = others.astype(np.float32, order="C"), coded(table, times, index)[shuffled]
    regression = np.full(y.shape[1], prepared.task.kind == "regression")
    y = _ranks(y) if regression[0] else y

    most_pairs = int(np.clip(2**16 // len(names), 200, 2000))
    anywhere = np.stack([np.arange(len(y) - 1), np.arange(1, len(y))])[:, : 2 * most_pairs]
    found = []
    for place, (name, values) in enumerate(zip(names, x.T, strict=True)):
        sizes = np.unique_counts(values).counts
        if len(sizes) < FEWEST_GROUPS or len(values) - len(sizes) < 24:
            continue
        if sizes.max() > len(values) / 2 and not re.search(_NAMED, name):
            continue  # an amount that is mostly 0 names no one, however telling its other values
        within, beside = _pairs(values, most_pairs)
        pairs = within.shape[1]
        if pairs < 24 or (dates[within[0]] == dates[within[1]]).all(0).any():
            continue  # too few repeats, or only another name for the date
        # A measurement makes rows with neighbouring values alike too. A name does not.
        apart = beside if is_number[place] else anywhere
        each = _likeness(others, is_number[features], within, apart)[features != place]
        alike = float((each > 0.5 + 1.5 / pairs**0.5).mean()) if len(each) else 0
        identifies = alike >= 0.5 or bool(re.search(_NAMED, name))
        likeness = float(_likeness(y, regression, within, anywhere if identifies else apart).mean())
        if likeness < 0.03 + 1 / pairs**0.5:
            continue
        # A category's rows are scattered through the file, in numbers that vary by chance.
        designed = changes[place] < 3 * len(sizes) or sizes.var() < sizes.mean() / 2
        many = len(sizes) ** 2 >= len(values) / 2
        evident = identifies or bool(many and (designed or alike > 0))
        individual = evident or (many and likeness >= 0.9)
        is_code = bool((values == values.round()).all())
        found.append(Candidate(name, likeness, identifies, individual, is_code, evident))
    return sorted(found, key=lambda c: (c.individual, c.is_code, c.identifies, c.likeness))[::-1]


def _pairs(values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows with the same value, and pairs with neighbouring values."""
    order = np.argsort(values, kind="stable")
    _, starts, run, sizes = np.unique(values[order], True, True, True)
    # A value that many rows share, such as 0 or none, is nobody's name.
    first = sample(np.flatnonzero((np.diff(run) == 0) & (sizes[run[1:]] <= len(run) / 5)), most)
    neighbour = np.where(run[first] + 1 < len(sizes), run[first] + 1, run[first] - 1)
    other = starts[neighbour] + first % sizes[neighbour]
    return order[np.stack([first, first + 1])], order[np.stack([first, other])]


def _ranks(x: np.ndarray) -> np.ndarray:
    ranked = [np.sort(column).searchsorted(column) for column in x.T]
    return np.array(ranked).reshape(x.shape[::-1]).T


def _likeness(x: np.ndarray, numeric: np.ndarray, near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """For each column, how much less the `near` pairs of rows differ than the `far` pairs."""

    def difference(pairs: np.ndarray) -> np.ndarray:
        gaps = np.abs(np.subtract(x[pairs[0]], x[pairs[1]], dtype=np.float32))
        return np.where(numeric, gaps, gaps > 0).mean(0)

    usual = difference(far)
    # A few differing pairs, as with a rare label, show nothing.
    enough = usual * near.shape[1] >= 10
    return np.where(enough, 1 - difference(near) / np.maximum(usual, 1e-12), 0)


def _shared(prepared: Prepared, name: str) -> float:
    """The share of validation rows whose value is in training."""
    column, val = prepared.rows.table[name], sample(prepared.index("val"), 5000)
    masks = np.zeros((2, len(column)), bool)
    masks[0, prepared.index("train")] = masks[1, val] = True
    train, held = (column.filter(mask).drop_null() for mask in masks)
    return (pc.sum(pc.is_in(held, value_set=pc.unique(train))).as_py() or 0) / max(len(val), 1)
