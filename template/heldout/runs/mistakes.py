"""Where a model errs on its validation rows, as plain tables and curves for the run's page."""

import base64
import io
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from heldout.data.prepare import Prepared
from heldout.reports.numbers import number, span
from heldout.runs.predict import in_batches, label_column, prediction_columns
from heldout.scoring import metrics
from heldout.scoring.intervals import intervals, subset
from heldout.scoring.results import RowResults

FILE = "mistakes.json"
SHOWN = 12  # classes, rows or columns in one table
PERMUTED_ROWS = 16_000  # over all the columns together


def mistakes(val: RowResults, prepared: Prepared | None) -> dict[str, Any]:
    """`tables` and `curves` by title, and `pictures`. Without `prepared`, no row is shown."""
    weights = np.ones(len(val)) if val.weights is None else val.weights
    tables, pictures = _by_class(val, weights) if val.module.task.labels else {}, []
    if prepared:
        index, rows = prepared.index("val")[: len(val)], prepared.rows
        rises = _importances(val, prepared, index) if prepared.encoder.columnar else {}
        leaned_on = {"column": list(rises), "loss gained by shuffling it": list(rises.values())}
        tables["Columns that the model leans on"] = pd.DataFrame(leaned_on)[:SHOWN]
        if names := prepared.settings.subgroups or list(rises)[:3]:
            columns = rows.table.select(names).take(index).to_pandas()
            tables["Scores by subgroup"] = _by_subgroup(val, columns)
        worst = np.argsort(-val.losses * weights)[:SHOWN]
        table, index = _answers(subset(val, worst), prepared, index[worst]), index[worst]
        inputs = prepared.encoder.inputs(rows, index).take(torch.arange(len(index)))
        if inputs.ndim == 4:
            captions = (
                f"{r.target}, taken for {r.prediction} (row {r.row})" for r in table.itertuples()
            )
            pictures = list(zip(map(_png, inputs), captions, strict=True))
        else:
            for name in (list(rises) or rows.features)[:8]:
                cells = [_cell(rows.table[name][row].as_py()) for row in index.tolist()]
                table.insert(len(table.columns), name, cells, allow_duplicates=True)
            tables["The rows with the highest loss"] = table
    plain = {title: _plain(table) for title, table in tables.items() if len(table)}
    curves = {title: np.array(xy).tolist() for title, xy in _curves(val, weights).items()}
    return {"tables": plain, "curves": curves, "pictures": pictures}


def _by_class(val: RowResults, weights: np.ndarray) -> dict[str, pd.DataFrame]:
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


def _curves(val: RowResults, weights: np.ndarray) -> dict[str, list]:
    stated, right = val.predictions, val.targets
    if not val.module.task.labels:
        some = np.random.default_rng(0).permutation(len(val))[:400]
        return {"residuals": [stated[some], (right - stated)[some]]}
    if multiclass := stated.ndim > right.ndim:  # how sure it is of the class that it names
        stated, right = stated.max(1), stated.argmax(1) == right
    order = np.argsort(-stated.ravel())
    weights = np.repeat(weights, stated.size // len(weights))[order]
    stated, right = stated.ravel()[order], right.ravel()[order]
    bins = np.array_split(np.arange(len(order)), np.clip(len(order) // 30, 1, 15))
    curves = {
        "calibration": [[np.average(x[b], 0, weights[b]) for b in bins] for x in (stated, right)]
    }
    if not multiclass and right.any():
        hits, cuts = np.cumsum(weights * right), np.flatnonzero(right)[:: 1 + right.sum() // 200]
        curves["precision and recall"] = [hits[cuts] / hits[-1], (hits / weights.cumsum())[cuts]]
    return curves


def _importances(val: RowResults, prepared: Prepared, index: np.ndarray) -> dict[str, float]:
    """The rise in loss when a column is shuffled among the rows, the largest first."""
    names, random = prepared.rows.features, np.random.default_rng(0)
    if (count := min(len(index), 1000, PERMUTED_ROWS // len(names))) < min(len(index), 100):
        return {}
    some = np.sort(random.permutation(len(index))[:count])
    table, part = prepared.rows.table.select(names).take(index[some]), subset(val, some)
    # One table holds a copy of the rows for each column, so that the encoder runs once.
    copy, row = np.divmod(every := np.arange(len(names) * count), count)
    other = random.permutation(count)[row]
    columns = {
        name: table[name].take(np.where(copy == i, other, row)) for i, name in enumerate(names)
    }
    rows = replace(prepared.rows, table=table.from_pydict(columns))
    outputs = in_batches(val.module.evaluate, val.module, prepared.encoder, rows, every)
    each = outputs.reshape(len(names), *part.outputs.shape)
    losses = pd.Series([replace(part, outputs=shuffled).value("loss") for shuffled in each], names)
    return (losses - part.value("loss")).sort_values(ascending=False).to_dict()


def _by_subgroup(val: RowResults, columns: pd.DataFrame) -> pd.DataFrame:
    # A subgroup's AUROC or R² also depends on how its targets vary, so it would not compare.
    name, rows = next(n for n in ("accuracy", "mae", "loss") if n in val.names), []
    for column, values in columns.items():
        sign = "="
        if values.dtype.kind in "fM" and values.nunique() > SHOWN:
            edges = pd.Index(values.quantile([0.25, 0.5, 0.75, 1], "lower").unique())
            tops = edges[edges.searchsorted(values).clip(max=len(edges) - 1)]
            values, sign = pd.Series(tops).mask(values.isna()), "up to"
        for value in values.value_counts(dropna=False).iloc[:SHOWN].sort_index().index:
            empty = pd.isna(value)
            part = subset(val, np.flatnonzero(values.isna() if empty else values == value))
            bounds = span(intervals(part, {name: part.estimate(name)}).get(name))
            title = f"{column} empty" if empty else f"{column} {sign} {_cell(value)}"
            rows.append([title, len(part), part.value(name), bounds, part.value("loss")])
    return pd.DataFrame(rows, columns=["subgroup", "rows", name, "95% interval", "loss"])


def _answers(part: RowResults, prepared: Prepared, index: np.ndarray) -> pd.DataFrame:
    task, row = part.module.task, prepared.rows.origin["row"].take(index).to_pylist()
    said = pd.DataFrame(prediction_columns(task, part.predictions))
    truth = pd.DataFrame({"row": map(str, row), "target": label_column(task, part.targets)})
    return truth.join(said.filter(["prediction", "confidence"]))


def _plain(table: pd.DataFrame) -> list[list[str]]:
    formats: dict[type, Any] = {float: number, int: "{:,}".format}
    rows = table.astype(object).to_numpy().tolist()
    return [list(table.columns), *([formats.get(type(c), str)(c) for c in row] for row in rows)]


def _cell(value: Any) -> str:
    text = "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 200 else text[:200] + "…"


def _png(image: torch.Tensor) -> str:
    from PIL import Image

    pixels = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-6) * 255
    picture = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).byte().numpy())
    picture.thumbnail((112, 112))
    picture.save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()
