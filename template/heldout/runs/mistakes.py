"""Where a model errs on its validation rows, as plain tables and curves for the run's page."""

import base64
import io
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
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
# What keeps the cost low. Each column is shuffled in 100 to 1,000 rows, or none is.
SHUFFLED_CELLS, FEWEST_SHUFFLED, MOST_SHUFFLED = 16_000, 100, 1000
SCANNED_ROWS = 20_000

Tables = dict[str, pd.DataFrame]


def mistakes(val: RowResults, prepared: Prepared | None) -> dict[str, Any]:
    """`tables` and `curves` by title, and `pictures`. Without `prepared`, no row is shown."""
    weights = np.ones(len(val)) if val.weights is None else val.weights
    tables: Tables = {}
    pictures = []
    if val.module.task.labels:
        tables |= _by_class(val, weights)
    if prepared:
        index = prepared.index("val")[: len(val)]
        importances = _importances(val, prepared, index) if prepared.encoder.columnar else {}
        tables |= _by_column(val, prepared, index, importances)
        worst = np.argsort(-val.losses * weights)[:SHOWN]
        answers = _answers(val.take(worst), prepared, index[worst])
        inputs = prepared.encoder.inputs(prepared.rows, index[worst]).take(torch.arange(len(worst)))
        if inputs.ndim == 4:
            for image, row in zip(inputs, answers.itertuples(), strict=True):
                caption = f"{row.target}, taken for {row.prediction} (row {row.row})"
                pictures.append((_png(image), caption))
        else:
            for name in (list(importances) or prepared.rows.features)[:SHOWN_COLUMNS]:
                column = prepared.rows.table[name]
                cells = [_cell(column[row].as_py()) for row in index[worst].tolist()]
                answers.insert(len(answers.columns), name, cells, allow_duplicates=True)
            tables["The rows with the highest loss"] = answers
    plain = {title: _plain(table) for title, table in tables.items() if len(table)}
    curves = {title: np.array(xy).tolist() for title, xy in _curves(val, weights).items()}
    return {"tables": plain, "curves": curves, "pictures": pictures}


def _by_class(val: RowResults, weights: np.ndarray) -> Tables:
    labels, targets = np.array(val.module.task.labels, object), val.targets
    decided = metrics.decide(val.predictions, targets, val.module.task.threshold)
    weights, tables = weights / weights.mean(), {}

    def count(classes: np.ndarray, each: np.ndarray = weights) -> np.ndarray:
        return each @ classes if classes.ndim > 1 else np.bincount(classes, each, len(labels))

    if targets.ndim > 1:
        hits = count(decided * targets)
    elif len(labels) <= SHOWN:
        matrix = np.array([count(decided, weights * (targets == i)) for i in range(len(labels))])
        table = pd.DataFrame(matrix.round().astype(int), labels, labels)
        tables["Confusion matrix"] = table.reset_index(names="true ↓  predicted →")
        hits = matrix.diagonal()
    else:
        pairs = pd.DataFrame({"true": labels[targets], "predicted": labels[decided]})
        wrong = pairs[targets != decided].value_counts().reset_index(name="rows")
        tables["Commonest confusions"] = wrong[:SHOWN]
        hits = count(targets, weights * (decided == targets))
    true, said = pd.Series(count(targets)), pd.Series(count(decided))
    table = pd.DataFrame(
        {
            "class": labels,
            "rows": true.round().astype(int),
            "precision": hits / said,
            "recall": hits / true,
        }
    )
    weakest = (hits / (true + said))[true > 0].nsmallest(SHOWN).index
    return tables | {"Precision and recall, the weakest class first": table.loc[weakest]}


def _by_column(
    val: RowResults, prepared: Prepared, index: np.ndarray, importances: dict[str, float]
) -> Tables:
    declared, strongest = prepared.settings.subgroups, list(importances)[:SHOWN]
    names = list(dict.fromkeys([*declared, *strongest]))
    if not names:
        return {}
    columns = prepared.rows.table.select(names).take(index)
    rises = [importances[name] for name in strongest]
    return {
        "Columns that the model leans on": pd.DataFrame(
            {"column": strongest, "loss gained by shuffling it": rises}
        ),
        "Slices whose loss is clearly higher than the rest's": _weak_slices(val, columns),
        "Scores by subgroup": _by_subgroup(
            val, columns.select(declared or strongest[:SUBGROUP_COLUMNS])
        ),
    }


def _importances(val: RowResults, prepared: Prepared, index: np.ndarray) -> dict[str, float]:
    """The rise in loss when a column is shuffled among the rows, the largest first."""
    names, random = prepared.rows.features, np.random.default_rng(0)
    count = min(len(index), MOST_SHUFFLED, SHUFFLED_CELLS // len(names))
    if count < min(len(index), FEWEST_SHUFFLED):
        return {}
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
    losses = pd.Series([replace(part, outputs=shuffled).value("loss") for shuffled in each], names)
    return (losses - part.value("loss")).sort_values(ascending=False).to_dict()


def _weak_slices(val: RowResults, columns: pa.Table) -> pd.DataFrame:
    some = whole_groups(val.groups, SCANNED_ROWS)
    weights = None if val.weights is None else val.weights[some]
    scan = Scan(bin_table(columns.take(some)), val.groups[some], weights)
    rows = [
        [str(each), f"{each.rows.mean():.0%}", each.mean, each.baseline]
        for each in scan.weak(val.losses[some])
        if each.significant
    ]
    return pd.DataFrame(rows, columns=["slice", "of the rows", "loss", "loss of the rest"])


def _by_subgroup(val: RowResults, columns: pa.Table) -> pd.DataFrame:
    # A subgroup's AUROC or R² also depends on how its targets vary, so it would not compare.
    score, rows = next(name for name in ("accuracy", "mae", "loss") if name in val.names), []
    for name in columns.column_names:
        # A few numbers, such as the codes of sites, each get a row of their own.
        is_few = len(columns[name].unique()) <= SHOWN
        quantiles = np.linspace(0, 1, SHOWN).tolist() if is_few else QUARTILES
        column = binned(name, columns[name], quantiles=quantiles, most=SHOWN)
        for place in np.unique(column.codes):
            part = val.take(np.flatnonzero(column.codes == place))
            bounds = span(intervals(part, {score: part.estimate(score)}).get(score))
            title = column.conditions[place]
            rows.append([title, len(part), part.value(score), bounds, part.value("loss")])
    return pd.DataFrame(rows, columns=["subgroup", "rows", score, "95% interval", "loss"])


def _curves(val: RowResults, weights: np.ndarray) -> dict[str, list]:
    """The x and y values of each curve."""
    stated, right = val.predictions, val.targets
    if not val.module.task.labels:
        some = np.random.default_rng(0).permutation(len(val))[:POINTS]
        return {"residuals": [stated[some], (right - stated)[some]]}
    is_multiclass = stated.ndim > right.ndim
    if is_multiclass:  # how sure it is of the class that it names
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


def _answers(part: RowResults, prepared: Prepared, index: np.ndarray) -> pd.DataFrame:
    task, row = part.module.task, prepared.rows.origin["row"].take(index).to_pylist()
    said = pd.DataFrame(prediction_columns(task, part.predictions))
    truth = pd.DataFrame({"row": map(str, row), "target": label_column(task, part.targets)})
    return truth.join(said.filter(["prediction", "confidence"]))


def _plain(table: pd.DataFrame) -> list[list[str]]:
    """The header and the rows, as text."""
    formats: dict[type, Any] = {float: number, int: "{:,}".format}
    rows = table.astype(object).to_numpy().tolist()
    return [list(table.columns), *([formats.get(type(c), str)(c) for c in row] for row in rows)]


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
