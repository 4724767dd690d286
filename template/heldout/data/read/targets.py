"""The kind of task, the names of its labels, and each row's target."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.columns import is_list
from heldout.data.read.multilabel import MAX_CLASSES, label_columns, label_lists
from heldout.data.read.names import Spellings, natural, spelling, target_columns, words
from heldout.errors import UserError, unknown
from heldout.task import Task
from heldout_callbacks.findings import Finding, Severity, listed, quoted

MAX_SCORES = 150_000_000  # classes times the rows of a held-out split, which are scored at once
FEW_CLASSES = 20  # up to this many labels need not repeat, and whole numbers may be any codes
NUMBERED_CLASSES = 50  # up to this many whole numbers from 0 or 1 are classes, in a table
FEW_LEVELS = 4  # up to this many whole numbers are classes, however rare one of them is
THIN_END = 0.1  # a value under this share of the mean frequency suggests a count, not a class
SPELT_DIFFERENTLY = 0.02  # an error if more of a held-out split's labels are spelt unlike training
UNKNOWN_WARNING, UNKNOWN_ERROR = 0.1, 0.5  # shares of held-out labels that training lacks
_CLASS_WORDS = {"class", "label", "category", "type", "cluster", "digit", "id", "code", "species"}
_AMOUNT_WORDS = {"count", "counts", "num", "n", "rating", "score", "stars", "age", "total", "days"}
_YES = {"1", "true", "yes", "y", "t", "positive", "pos"}


def read_targets(
    table: pa.Table, settings: DataSettings
) -> tuple[Task, np.ndarray, np.ndarray, list[Finding]]:
    """The task (not yet scaled), each row's target, whether the row has one, and any doubts."""
    names = target_columns(settings)
    if len(names) > 1:
        return *label_columns(table.select(names), settings), []
    name, column = names[0], table[names[0]]
    present = column.is_valid().to_numpy()
    if not present.any():
        what = "numbers" if settings.task == "regression" else "values"
        raise UserError(f"the target {name!r} holds no {what}.\n  Check data.target and data.task.")
    if is_list(column.type) or settings.task == "multilabel":
        task, targets = label_lists(column, name)
        if settings.merge_labels:
            task, targets = _merged_lists(task, targets)
        return task, targets, np.ones_like(present), []  # an empty cell has no label
    if pa.types.is_nested(column.type):
        raise UserError(f"the target {name!r} holds {column.type}.\n  Name numbers or labels.")
    numeric = pa.types.is_floating(column.type)
    column = _merged(column) if settings.merge_labels and not numeric else column
    distinct = pc.unique(column).drop_null()
    if len(distinct) < 2:
        raise UserError(
            f"the target {name!r} is {distinct[0].as_py()!r} in every row, so there is nothing to "
            "learn.\n  Check data.target."
        )
    quantity, findings = settings.task == "regression", list[Finding]()
    if numeric and not settings.task:
        quantity, findings = _is_quantity(name, column.drop_null().to_numpy(), settings)
    if quantity:
        return Task("regression"), column.to_numpy(), present, findings
    if len(distinct) > MAX_CLASSES or len(distinct) > max(FEW_CLASSES, 0.9 * present.sum()):
        raise UserError(
            f"the target {name!r} has {len(distinct):,} different labels in {present.sum():,} rows "
            f"(such as {distinct[0].as_py()!r}).\n  Classes must repeat, and number at most "
            f"{MAX_CLASSES:,}. For a quantity, pass --data.task=regression."
        )
    if settings.task == "binary" and len(distinct) > 2:
        raise UserError(
            f"data.task is binary, but {name!r} has {len(distinct)} labels.\n  Leave data.task out."
        )
    ordered = sorted(distinct.to_pylist(), key=None if numeric else natural)
    codes = pc.index_in(column, pa.array(ordered, column.type)).fill_null(0).to_numpy()
    labels = tuple(f"{label:.15g}" if numeric else label for label in ordered)
    kind = settings.task or ("binary" if len(labels) == 2 else "multiclass")
    if kind == "binary" and _positive(labels, codes[present].mean(), settings.positive) == 0:
        labels, codes = labels[::-1], 1 - codes
    return Task(kind, labels), codes.astype(np.int64), present, findings + _lookalikes(labels, name)


def _is_quantity(
    name: str, values: np.ndarray, settings: DataSettings
) -> tuple[bool, list[Finding]]:
    """Whether numbers are a quantity and not classes, with a note if they could be either."""
    distinct, counts = np.unique(values, return_counts=True)
    size = len(distinct)
    if size == 2 or (distinct % 1).any() or size > len(values) / 3 + 1:
        return size > 2, []
    named = set(words(name))
    as_amount = bool(named & _AMOUNT_WORDS)
    as_class = bool(named & _CLASS_WORDS) and not as_amount
    is_numbered = distinct[0] in (0, 1) and distinct[-1] < 1.1 * size  # a few may be absent
    if as_class and is_numbered and distinct[0] == 0:  # from 1, they may be a rating
        return False, []
    may_be_classes = size <= FEW_CLASSES or is_numbered or as_class
    if not may_be_classes:
        quantity = True
    elif as_class or settings.modality != "table":  # for images and texts, classes are the rule
        quantity = False
    elif as_amount or size > NUMBERED_CLASSES:
        quantity = True
    else:
        quantity = size > FEW_LEVELS and (not is_numbered or _thins_out(counts))
    # Evenly frequent values may be codes such as 107, 114 and 121, however many they are.
    if not may_be_classes and (as_amount or counts.min() < max(3, THIN_END * counts.mean())):
        return True, []
    taken, other = ("a quantity", "multiclass") if quantity else ("classes", "regression")
    message = f"its {size:,} different whole numbers are taken as {taken}, at a guess."
    fix = f"if that is wrong, pass --data.task={other}"
    return bool(quantity), [Finding("task-guessed", "data", "note", name, message, fix)]


def _thins_out(counts: np.ndarray) -> bool:
    """Whether `counts`, the frequencies of the sorted values, look like a count's or a rating's.

    A count's largest value is very rare. A rating's frequencies rise to a peak and fall again.
    """
    peak, steps = counts.argmax(), np.diff(counts)
    is_bell = (steps[:peak] > 0).all() and (steps[peak:] < 0).all() and 0 < peak < len(steps)
    has_tail = counts[-1] < THIN_END * counts.mean()
    return bool(has_tail or (is_bell and counts.min() < counts.max() / 2))


def _positive(labels: tuple[str, ...], second_share: float, wanted: str | None) -> int:
    """The index of the positive label: `wanted`, else one such as `yes` or `1`, else the rarer."""
    if wanted in labels:
        return labels.index(wanted)
    spelt = [spelling(label) for label in labels]
    if wanted is not None and spelling(wanted) in spelt:
        return spelt.index(spelling(wanted))
    # Where the labels are 1 and 2, the 1 does not mean yes.
    yes = [label in _YES and "2" not in spelt for label in spelt]
    if wanted is not None and not (spelling(wanted) in _YES and any(yes)):
        raise unknown("label for data.positive:", wanted, labels)
    return yes.index(True) if sum(yes) == 1 else int(second_share <= 0.5)


def _merged(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Each label in its commonest spelling."""
    counts = pa.Table.from_struct_array(pc.value_counts(column.drop_null()))
    labels = counts.sort_by([("counts", "ascending"), ("values", "descending")])["values"]
    usual = {spelling(label): label for label in labels.to_pylist()}
    merged = pa.array([usual[spelling(label)] for label in labels.to_pylist()])
    return merged.take(pc.index_in(column, labels))


def _merged_lists(task: Task, targets: np.ndarray) -> tuple[Task, np.ndarray]:
    """A multilabel task and its targets, with each label in its commonest spelling."""
    rarest_first = (task.labels[code] for code in np.argsort(targets.sum(0), kind="stable"))
    usual = {spelling(label): label for label in rarest_first}
    merged = replace(task, labels=tuple(sorted(usual.values(), key=natural)))
    return merged, relabel(targets, task, merged)


def known_targets(table: pa.Table, names: list[str], task: Task) -> tuple[np.ndarray, np.ndarray]:
    """New rows' targets as a trained task numbers them, and whether each row has one.

    A label that the task lacks becomes -1.
    """
    column = table[names[0]]
    present = column.is_valid().to_numpy()
    if task.generative:
        return np.zeros(len(column)), present
    if task.kind == "regression":
        return column.to_numpy(), present
    if len(names) > 1:
        return label_columns(table.select(names), DataSettings())[1:]
    if task.kind == "multilabel":
        found, targets = label_lists(column, names[0], task)
        return relabel(targets, found, task), present | present.any()
    coded = column.combine_chunks().dictionary_encode()
    labels = [f"{v:.15g}" if isinstance(v, float) else v for v in coded.dictionary.to_pylist()]
    found = Task("multiclass", (*labels, ""))
    return relabel(coded.indices.fill_null(-1).to_numpy(), found, task), present


def _lookalikes(labels: tuple[str, ...], name: str) -> list[Finding]:
    """A warning for labels such as `Yes` beside `yes`. `A` beside `a` may well be meant."""
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(spelling(label), label) if len(label) > 2 else label
        if other != label:
            message = f"{other!r} and {label!r} are taken as two labels."
            fix = "if they are one, pass --data.merge_labels=true"
            return [Finding("lookalike-labels", "data", "warning", name, message, fix)]
    return []


def unknown_labels(
    task: Task, targets: np.ndarray, splits: dict[str, np.ndarray], settings: DataSettings
) -> list[Finding]:
    """A finding if many held-out labels never occur in training, or only in another spelling."""
    if not task.labels:
        return []

    def counts(split: str) -> np.ndarray:
        found = targets[splits[split]]
        return found.sum(0) if found.ndim > 1 else np.bincount(found, minlength=len(task.labels))

    trained, name = counts("train") > 0, ", ".join(target_columns(settings))
    spellings = {spelling(task.labels[code]): task.labels[code] for code in np.flatnonzero(trained)}
    for split in ("val", "test"):
        held = counts(split)
        new = {task.labels[code]: held[code] for code in np.flatnonzero((held > 0) & ~trained)}
        twins = {label: spellings[spelling(label)] for label in new if spelling(label) in spellings}
        if sum(map(new.__getitem__, twins)) > max(1, SPELT_DIFFERENTLY * held.sum()):
            pairs = listed([f"{label!r} beside {twin!r}" for label, twin in twins.items()])
            message = f"the {split} rows spell their labels unlike the training rows: {pairs}."
            fix = "to take each pair as one label, pass --data.merge_labels=true"
            return [Finding("unknown-labels", "data", "error", name, message, fix)]
        share = sum(new.values()) / max(1, held.sum())
        if share > UNKNOWN_WARNING:
            message = (
                f"{share:.0%} of the labels of the {split} rows never occur in training, so no "
                f"model can predict them: {quoted(new)}."
            )
            fix = "code the labels alike in all splits, or split so that training has each"
            severity: Severity = "error" if share > UNKNOWN_ERROR else "warning"
            return [Finding("unknown-labels", "data", severity, name, message, fix)]
    return []


def check_size(
    task: Task, usable: np.ndarray, given: np.ndarray | None, settings: DataSettings
) -> None:
    """Raise UserError if a held-out split's scores for all labels would not fit in memory."""
    rows, given = int(usable.sum()), None if given is None else given[usable]
    shares = {"val": settings.val_share, "test": settings.test_share}
    # A split that is made here is stratified, which gives it a row of each class.
    least = min(task.outputs, rows // 3) if task.kind == "multiclass" else 0
    held = max(np.sum(given == s) or max(least, int(share * rows)) for s, share in shares.items())
    most = MAX_SCORES // task.outputs
    if held > most:
        share = f"{np.floor(1000 * most / rows) / 1000:g}"
        fewer = ""
        if least <= most:
            fewer = f", or pass --data.val_share={share} --data.test_share={share}"
        raise UserError(
            f"with {task.outputs:,} labels, the scores of at most {most:,} held-out rows fit in "
            f"memory, and a split would have {held:,}.\n  Merge or leave out rare labels{fewer}."
        )


def scaled(task: Task, training_targets: np.ndarray) -> Task:
    """The task, with the mean and scale by which a regression's targets are standardized."""
    if task.kind != "regression":
        return task
    mean, scale = float(training_targets.mean()), float(training_targets.std())
    return replace(task, mean=mean, scale=scale or 1.0)


def is_covered(task: Task, earlier: Task) -> bool:
    """Whether a network that was built for the earlier task has an output for all of this one."""
    alike = task.kind == earlier.kind or {task.kind, earlier.kind} == {"binary", "multiclass"}
    return alike and set(task.labels) <= set(earlier.labels)


def relabel(targets: np.ndarray, found: Task, fitted: Task) -> np.ndarray:
    """Renumber targets from `found`'s labels to `fitted`'s. A class that it lacks becomes -1."""
    if found.kind == "regression" or found.labels == fitted.labels:
        return targets
    places = map(Spellings(fitted.labels).find, found.labels)
    moved = np.array([-1 if place is None else place for place in places], int)
    if found.kind != "multilabel":
        return moved[targets]
    result = np.zeros((len(targets), len(fitted.labels)), targets.dtype)
    for column in np.flatnonzero(moved >= 0):  # several spellings may stand for one label
        result[:, moved[column]] |= targets[:, column]
    return result
