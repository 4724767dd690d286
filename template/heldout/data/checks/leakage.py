"""The checks that `train` runs first. They fit no model, and never read a test label."""

import shlex
from collections.abc import Iterator

import numpy as np

from heldout.data.checks import group_columns
from heldout.data.checks.group_columns import Group, sample
from heldout.data.encoders.ordinal import coded
from heldout.data.prepare import Prepared
from heldout.data.splits.hashing import hash_rows, look_up
from heldout.data.splits.identity import find_copies, is_serial
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity
from heldout_callbacks.leakage.duplicates import TOLERATED, unlikely_copies, wholly_contained
from heldout_callbacks.leakage.target_leakage import target_columns

NAMES = {"train": "training", "val": "validation", "test": "test"}


def cheap_checks(prepared: Prepared) -> list[Finding]:
    settings = prepared.settings
    # A random split keeps copies together, unless it is only `data.drop` that makes them alike.
    may_overlap = (
        prepared.rows.given is not None or settings.time or settings.drop or settings.group
    )
    return [
        *(Copies(prepared).across_splits() if may_overlap else ()),
        *giveaways(prepared),
        *undeclared_group(prepared, group_columns.groups(prepared)),
        *missing_classes(prepared),
    ]


def flag(key: str, value: str) -> str:
    return f"--data.{key}={shlex.quote(value)}"


def dropping(prepared: Prepared, names: list[str]) -> str:
    return flag("drop", ",".join([*prepared.settings.drop, *names]))


def unknown_when_predicting(prepared: Prepared, names: list[str]) -> str:
    return f"if it is not known when predicting, pass {dropping(prepared, names)}"


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


class Copies:
    """Which rows have the same inputs, and whether that is more than chance."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        loaded, self.names = prepared.loaded, prepared.rows.features
        self.is_table = prepared.encoder.columnar
        hashes = None
        if self.is_table:
            content = [name for name in self.names if not is_serial(loaded.contents[name])]
            self.names = content or self.names
        else:
            hashes = find_copies(loaded)
        self._few_distinct = hashes is None
        self.hashes = hash_rows(loaded.contents, self.names) if hashes is None else hashes

    def are_natural(self, index: np.ndarray, repeated: np.ndarray, others: np.ndarray) -> bool:
        """Whether the `repeated` rows of `index` could match one of `others` by chance."""
        if not self.is_table:
            return self._few_distinct
        tried, known = sample(np.arange(len(index)), 2048), sample(others, 4096)
        names = self.names[:: 1 + len(self.names) // 256]
        x = coded(self.prepared.rows.table, names, np.concatenate([index[tried], known]))
        x, pool = x[: len(tried)], x[len(tried) :]
        return not unlikely_copies(x, repeated[tried], pool, len(others) or len(index)).any()

    def across_splits(self) -> Iterator[Finding]:
        prepared = self.prepared
        for held, other in (("val", "train"), ("test", "train"), ("test", "val")):
            index, others = prepared.index(held), prepared.index(other)
            ours, theirs = self.hashes[index], self.hashes[others]
            shared = look_up(theirs, ours) >= 0
            if not shared.any():
                continue
            message = (
                f"{shared.sum():,} of {len(index):,} {NAMES[held]} rows ({shared.mean():.1%}) "
                f"have the same inputs as one of the {NAMES[other]} rows"
            )
            check, where = "copies-across-splits", f"{held}-{other}"
            if shared.mean() <= TOLERATED:
                yield Finding(check, "leakage", "note", where, f"{message}.", "")
            elif not wholly_contained(ours, theirs) and self.are_natural(index, shared, others):
                message += ". With so few likely rows, new data will repeat them too."
                yield Finding(check, "data", "note", where, message, "")
            else:
                fix = "remove the copies from the source"
                if prepared.rows.given is not None:
                    fix += ", or give it as one table for heldout to split"
                # In a split by time, the future may really repeat the past.
                certain = prepared.rows.given is not None or not prepared.settings.time
                message += f", so the {NAMES[held]} score is inflated."
                severity: Severity = "error" if certain else "warning"
                yield Finding(check, "leakage", severity, where, message, fix)


def giveaways(prepared: Prepared) -> Iterator[Finding]:
    if not prepared.encoder.columnar:
        return
    names, task = prepared.rows.features, prepared.task
    index = sample(prepared.index("train"), int(np.clip(2**20 // len(names), 256, 4096)))
    x = coded(prepared.rows.table, names, index)
    found: dict[int, bool] = {}
    for y in prepared.targets[index].reshape(len(index), -1).T[:16]:
        for column in target_columns(x, y, classes=task.kind != "regression"):
            # Values that follow from the target alone are no measurement of anything else.
            pairs, labels = len(np.unique(np.stack([x[:, column], y]), axis=1).T), len(set(y))
            found[column] = pairs == labels and (labels < len(y) / 4 or _is_linear(x[:, column], y))
    for column, exact in found.items():
        message = f"this column is {'' if exact else 'all but '}the target in another form."
        fix = unknown_when_predicting(prepared, [names[other] for other in found])
        severity: Severity = "error" if exact else "warning"
        yield Finding("target-in-inputs", "leakage", severity, names[column], message, fix)


def _is_linear(x: np.ndarray, y: np.ndarray) -> bool:
    return bool(abs(np.corrcoef(x, y)[0, 1]) > 1 - 1e-9)


def undeclared_group(prepared: Prepared, groups: list[Group]) -> Iterator[Finding]:
    for group in groups[:1]:
        if group.is_individual and group.fixes_label:
            yield group_finding(prepared, group, "error")
        elif group.is_individual and group.label_likeness >= 0.5 and not prepared.settings.time:
            yield group_finding(prepared, group, "warning")


def group_finding(
    prepared: Prepared, group: Group, severity: Severity, scores: str = ""
) -> Finding:
    name = group.column
    likeness = "have the same target" if group.fixes_label else "are much alike"
    message = (
        f"rows with the same {name!r} {likeness}, and {group.shared:.0%} of the validation rows "
        f"share theirs with training rows. The score would not hold for a new {name!r}.{scores}"
    )
    fix = f"pass {flag('group', name)}"
    if prepared.rows.given is not None:
        fix += " on data with no split of its own"
    return Finding("undeclared-group", "leakage", severity, name, message, fix)


def missing_classes(prepared: Prepared) -> Iterator[Finding]:
    task = prepared.task
    if task.kind == "regression":
        return
    train, val = (
        y.any(0) if y.ndim == 2 else np.bincount(y, minlength=len(task.labels)) > 0
        for y in (prepared.targets[prepared.index(split)] for split in ("train", "val"))
    )
    fix = "collect more of them, or merge rare classes"
    if names := [task.labels[label] for label in np.flatnonzero(val & ~train)]:
        message = f"no training row has {listed(names)}, so those validation rows must fail."
        yield Finding("class-missing", "data", "warning", "train", message, fix)
    if names := [task.labels[label] for label in np.flatnonzero(train & ~val)]:
        message = f"no validation row has {listed(names)}, so the score says nothing of them."
        yield Finding("class-missing", "data", "note", "val", message, fix)
