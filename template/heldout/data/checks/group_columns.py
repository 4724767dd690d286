"""What a sample of raw rows says of its columns: which of them name a patient, user or device."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.encoders.ordinal import coded
from heldout.data.io.columns import is_text
from heldout.data.io.names import target_columns
from heldout.data.prepare import Prepared
from heldout.data.splits.hashing import mix

FEWEST_GROUPS = 8


def is_id(name: str) -> bool:
    return bool(re.search(r"(^|[^a-zA-Z])(id|ID|Id)$|[a-z](Id|ID)$", name))


def sample(index: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` of the rows, at random but always the same."""
    return index if len(index) <= most else np.sort(index[np.argpartition(mix(index), most)[:most]])


def plain_columns(prepared: Prepared) -> list[str]:
    """The numbers, dates and categories that have no part in the split, features or not."""
    settings, table = prepared.settings, prepared.rows.table
    aside = {*target_columns(settings), settings.split, settings.group, settings.time}
    if not prepared.encoder.columnar:
        aside.add(settings.input)
    return [
        field.name
        for field in table.schema
        if field.name not in aside
        and (
            pa.types.is_floating(field.type)
            or pa.types.is_timestamp(field.type)
            or is_text(field.type)
        )
    ]


@dataclass(frozen=True)
class Group:
    """A column whose values are shared between the training and validation rows.

    Likeness is 0 where rows with the same value are as unlike as any, and 1 where they are equal.
    """

    column: str
    size: float  # training rows for each value
    shared: float  # the share of validation rows whose value is in training
    label_likeness: float
    alike: float  # the share of the other features that are alike within a value
    named_as_id: bool
    is_code: bool  # text or whole numbers

    @property
    def fixes_label(self) -> bool:
        return self.label_likeness >= 0.9

    @property
    def is_individual(self) -> bool:
        """As against a category, such as a postcode, that new rows will have too."""
        if self.fixes_label:
            return self.alike > 0 or self.named_as_id
        return self.alike >= 0.5 or (self.named_as_id and self.alike > 0)


def groups(prepared: Prepared) -> list[Group]:
    """The columns that may be undeclared groups, the likeliest first."""
    names, table = plain_columns(prepared), prepared.rows.table
    train = prepared.index("train")
    if prepared.settings.group or not prepared.settings.time:
        # One row of each known group or set of copies: those are kept together already.
        train = train[np.unique(prepared.units("train"), return_index=True)[1]]
    if not names or len(train) < 4 * FEWEST_GROUPS:
        return []
    index = sample(train, int(np.clip(2**20 // len(names), 2000, 30_000)))
    index = index[np.argsort(mix(index, 1))]  # so that the file's order pairs no rows
    x, y = coded(table, names, index), prepared.targets[index].reshape(len(index), -1)
    is_number = np.array([not is_text(table[name].type) for name in names])
    features = np.flatnonzero(np.isin(names, prepared.rows.features))
    features = sample(features, 64)
    others = np.where(is_number[features], _ranks(x[:, features]), x[:, features])
    others = others.astype(np.float32, order="C")
    regression = np.full(y.shape[1], prepared.task.kind == "regression")
    y = _ranks(y) if regression[0] else y

    most_pairs = int(np.clip(2**16 // len(names), 200, 2000))
    found = []
    for place, name in enumerate(names):
        values = x[:, place]
        changes = np.count_nonzero(np.diff(np.sort(values)))
        if changes + 1 < FEWEST_GROUPS or len(values) - 1 - changes < 24:
            continue
        order = np.argsort(values, kind="stable")
        ordered = values[order]
        # Leave out a value that many rows share, such as 0 or none: it is nobody's name.
        sizes = ordered.searchsorted(ordered, "right") - ordered.searchsorted(ordered)
        order = order[sizes <= len(values) / 5]
        same = np.diff(values[order]) == 0
        if same.sum() < max(24, 0.005 * len(values)) or len(order) < len(values) / 2:
            continue
        pairs = [sample(np.flatnonzero(mask), most_pairs) for mask in (same, ~same)]
        within, beside = (np.stack([order[starts], order[starts + 1]]) for starts in pairs)
        anywhere = np.stack([np.arange(len(y) - 1), np.arange(1, len(y))])[:, : 2 * most_pairs]
        # A measurement makes rows with neighbouring values alike too. A name does not.
        apart = beside if is_number[place] else anywhere
        rest = features != place
        likeness = _likeness(others, is_number[features], within, apart)[rest]
        alike = float((likeness > 0.5 + 1.5 / np.sqrt(apart.shape[1])).mean()) if rest.any() else 0
        label = _likeness(y, regression, within, anywhere if alike >= 0.3 else apart).mean()
        named = is_id(name)
        if label >= 0.5 or alike >= 0.5 or named:
            size = 1 + same.sum() / (1 + (~same).sum()) * len(train) / len(index)
            is_code = bool((values == values.round()).all())
            found.append(Group(name, size, 0, label, alike, named, is_code))

    found.sort(key=lambda g: (g.is_individual, g.fixes_label, g.named_as_id, g.is_code, g.alike))
    shared = (replace(g, shared=_shared(prepared, g.column)) for g in found[::-1][:3])
    return [group for group in shared if group.shared >= 0.2]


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
    column, val = prepared.rows.table[name], sample(prepared.index("val"), 5000)
    masks = np.zeros((2, len(column)), bool)
    masks[0, prepared.index("train")] = masks[1, val] = True
    train, held = (column.filter(mask).drop_null() for mask in masks)
    return (pc.sum(pc.is_in(held, value_set=pc.unique(train))).as_py() or 0) / len(val)
