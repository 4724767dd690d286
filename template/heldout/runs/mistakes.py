"""Where a model errs on its validation rows, as plain tables and curves for the run's page."""

import base64
import io
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from heldout.data.prepare import Prepared
from heldout.probes.bins import QUARTILES, bin_table, binned
from heldout.probes.slices import Scan
from heldout.reports.numbers import number, span
from heldout.runs.predict import in_batches, label_column, prediction_columns
from heldout.scoring import metrics
from heldout.scoring.intervals import intervals, whole_groups
from heldout.scoring.results import RowResults

FILE = "mistakes.json"
# What fits on a page.
SHOWN = 12  # classes, rows or columns in one table
SHOWN_COLUMNS, SUBGROUP_COLUMNS, LONGEST_CELL, THUMBNAIL = 8, 3, 200, 112
POINTS, CALIBRATION_BINS, ROWS_IN_A_BIN = 400, 15, 30
# Permutation importance uses 100 to 1,000 rows, and is skipped beyond MOST_COLUMNS columns.
SHUFFLED_CELLS, SHUFFLED_ROWS, MOST_COLUMNS = 8000, (100, 1000), 160
SCANNED_ROWS = 20_000

Table = list[list[Any]]  # the header, then the rows


def mistakes(val: RowResults, prepared: Prepared | None) -> dict[str, Any]:
    """Return `tables` and `curves` by title, and `pictures`. Showing rows needs `prepared`."""
    weights = np.ones(len(val)) if val.weights is None else val.weights
    tables = _by_class(val, weights) if val.module.task.labels else {}
    pictures = []
    if prepared:
        index = prepared.index("val")[: len(val)]
        importances = _importances(val, prepared, index) if prepared.encoder.columnar else {}
        tables |= _by_column(val, prepared, index, importances)
        worst = np.argsort(-val.losses * weights)[:SHOWN]
        answers = _answers(val.take(worst), prepared, index[worst])
        inputs = prepared.encoder.inputs(prepared.rows, index[worst]).take(torch.arange(len(worst)))
        if inputs.ndim == 4:
            for image, (row, target, prediction, *_) in zip(inputs, answers[1:], strict=True):
                pictures.append((_png(image), f"{target}, taken for {prediction} (row {row})"))
        else:
            for name in (list(importances) or prepared.rows.features)[:SHOWN_COLUMNS]:
                answers[0].append(name)
                for answer, row in zip(answers[1:], index[worst].tolist(), strict=True):
                    answer.append(_cell(prepared.rows.table[name][row].as_py()))
            tables["The rows with the highest loss"] = answers
    plain = {title: _as_text(table) for title, table in tables.items() if len(table) > 1}
    curves = {title: np.array(xy).tolist() for title, xy in _curves(val, weights).items()}
    return {"tables": plain, "curves": curves, "pictures": pictures}


def _by_class(val: RowResults, weights: np.ndarray) -> dict[str, Table]:
    labels, targets = val.module.task.labels, val.targets
    decided = metrics.decide(val.predictions, targets, val.module.task.threshold)
    weights, is_right = weights / weights.mean(), decided == targets
    tables: dict[str, Table] = {}

    def count(classes: np.ndarray, kept: Any = True) -> np.ndarray:
        if classes.ndim > 1:
            return weights @ (classes * kept)
        return np.bincount(classes, weights * kept, len(labels))

    if targets.ndim == 1 and len(labels) <= SHOWN:
        rows = [
            [label, *map(round, count(decided, targets == i))] for i, label in enumerate(labels)
        ]
        tables["Confusion matrix"] = [["true ↓  predicted →", *labels], *rows]
    elif targets.ndim == 1:
        pairs = Counter(zip(targets[~is_right], decided[~is_right], strict=True))
        rows = [[labels[true], labels[said], n] for (true, said), n in pairs.most_common(SHOWN)]
        tables["Commonest confusions"] = [["true", "predicted", "rows"], *rows]
    hits, true, said = count(targets, is_right), count(targets), count(decided)
    weakest = sorted(np.flatnonzero(true), key=lambda i: hits[i] / (true[i] + said[i]))[:SHOWN]
    rows = [
        [labels[i], round(true[i]), hits[i] / (said[i] or np.nan), hits[i] / true[i]]
        for i in weakest
    ]
    header = ["class", "rows", "precision", "recall"]
    return tables | {"Precision and recall, the weakest class first": [header, *rows]}


def _by_column(
    val: RowResults, prepared: Prepared, index: np.ndarray, importances: dict[str, float]
) -> dict[str, Table]:
    declared, strongest = prepared.settings.subgroups, list(importances)[:SHOWN]
    names = list(dict.fromkeys([*declared, *strongest]))
    if not names:
        return {}
    columns = prepared.rows.table.select(names).take(index)
    subgroups = columns.select(declared or strongest[:SUBGROUP_COLUMNS])
    rises = [[name, importances[name]] for name in strongest]
    return {
        "Columns that the model leans on": [["column", "loss gained by shuffling it"], *rises],
        "Slices whose loss is clearly higher than the rest's": _weak_slices(val, columns),
        "Scores by subgroup": _by_subgroup(val, subgroups),
    }


def _importances(val: RowResults, prepared: Prepared, index: np.ndarray) -> dict[str, float]:
    """The rise in loss when a column is shuffled among the rows, the largest first."""
    names, random = prepared.rows.features, np.random.default_rng(0)
    if len(names) > MOST_COLUMNS:
        return {}
    count = min(len(index), int(np.clip(SHUFFLED_CELLS // len(names), *SHUFFLED_ROWS)))
    some = np.sort(random.permutation(len(index))[:count])
    table, part = prepared.rows.table.select(names).take(index[some]), val.take(some)
    # One table holds a copy of the rows for each column, so that the encoder runs once.
    every = np.arange(len(names) * count)
    copy, row = np.divmod(every, count)
    other = random.permutation(count)[row]
    columns = {
        name: table[name].take(np.where(copy == i, other, row)) for i, name in enumerate(names)
    }
    rows = replace(prepared.rows, table=pa.table(columns))
    outputs = in_batches(val.module.evaluate, val.module, prepared.encoder, rows, every)
    each = outputs.reshape(len(names), *part.outputs.shape)
    losses = np.array([replace(part, outputs=one).value("loss") for one in each])
    rises = losses - part.value("loss")
    return {names[place]: rises[place] for place in np.argsort(-rises, kind="stable")}


def _weak_slices(val: RowResults, columns: pa.Table) -> Table:
    some = whole_groups(val.groups, SCANNED_ROWS)
    weights = None if val.weights is None else val.weights[some]
    scan = Scan(bin_table(columns.take(some)), val.groups[some], weights)
    rows = [
        [str(each), f"{each.rows.mean():.0%}", each.mean, each.baseline]
        for each in scan.weak(val.losses[some])
        if each.significant
    ]
    return [["slice", "of the rows", "loss", "loss of the rest"], *rows]


def _by_subgroup(val: RowResults, columns: pa.Table) -> Table:
    # A subgroup's AUROC or R² also depends on how its targets vary, so it would not compare.
    score = next(name for name in ("accuracy", "mae", "loss") if name in val.names)
    rows = []
    for name in columns.column_names:
        # A few numbers, such as the codes of sites, each get a row of their own.
        is_few = len(columns[name].unique()) <= SHOWN
        quantiles = np.linspace(0, 1, SHOWN) if is_few else QUARTILES
        column = binned(name, columns[name], quantiles=quantiles, most=SHOWN)
        for place in np.unique(column.codes):
            part = val.take(np.flatnonzero(column.codes == place))
            bounds = span(intervals(part, {score: part.estimate(score)}).get(score))
            title = column.conditions[place]
            rows.append([title, len(part), part.value(score), bounds, part.value("loss")])
    return [["subgroup", "rows", score, "95% interval", "loss"], *rows]


def _curves(val: RowResults, weights: np.ndarray) -> dict[str, list]:
    """The x and y values of each curve."""
    stated, right = val.predictions, val.targets
    if not val.module.task.labels:
        some = np.random.default_rng(0).permutation(len(val))[:POINTS]
        return {"residuals": [stated[some], (right - stated)[some]]}
    is_multiclass = stated.ndim > right.ndim
    if is_multiclass:  # the top class's probability, and whether that class is right
        stated, right = stated.max(1), stated.argmax(1) == right
    order = np.argsort(-stated.ravel())
    weights = np.repeat(weights, stated.size // len(weights))[order]
    stated, right = stated.ravel()[order], right.ravel()[order]
    count = np.clip(len(order) // ROWS_IN_A_BIN, 1, CALIBRATION_BINS)
    bins = np.array_split(np.arange(len(order)), count)
    curves = {
        "calibration": [[np.average(x[b], 0, weights[b]) for b in bins] for x in (stated, right)]
    }
    if not is_multiclass and right.any():
        hits = np.cumsum(weights * right)
        cuts = np.flatnonzero(right)[:: 1 + right.sum() // POINTS]
        curves["precision and recall"] = [hits[cuts] / hits[-1], (hits / weights.cumsum())[cuts]]
    return curves


def _answers(part: RowResults, prepared: Prepared, index: np.ndarray) -> Table:
    task, rows = part.module.task, prepared.rows.origin["row"].take(index).cast(pa.string())
    said = prediction_columns(task, part.predictions)
    columns = {"row": rows, "target": label_column(task, part.targets)}
    columns |= {name: said[name] for name in ("prediction", "confidence") if name in said}
    return [list(columns), *(list(row.values()) for row in pa.table(columns).to_pylist())]


def _as_text(table: Table) -> list[list[str]]:
    def text(cell: Any) -> str:
        if isinstance(cell, float):
            return number(cell)
        return f"{cell:,}" if isinstance(cell, int) else str(cell)

    return [[text(cell) for cell in row] for row in table]


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= LONGEST_CELL else text[:LONGEST_CELL] + "…"


def _png(image: torch.Tensor) -> str:
    """A small picture in base64, stretched to the full range of brightness."""
    from PIL import Image

    pixels = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-6) * 255
    picture = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).byte().numpy())
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    file = io.BytesIO()
    picture.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()
