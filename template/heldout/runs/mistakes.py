"""Where a model errs on its validation rows, as plain tables and curves for the run's page."""

import base64
import io
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from heldout import metrics
from heldout.data.prepare import Prepared
from heldout.reports.numbers import number, span
from heldout.results import RowResults
from heldout.runs.intervals import intervals, subset
from heldout.runs.predict import in_batches, label_column, prediction_columns

FILE = "mistakes.json"
SHOWN = 12  # classes, rows or columns in one table
PERMUTED_ROWS = 16_000  # over all the columns together


def mistakes(val: RowResults, prepared: Prepared | None) -> dict[str, Any]:
    """`tables` by title, `curves` by title, and `pictures`. Without `prepared`, no row is shown."""
    task, weights = val.module.task, np.ones(len(val)) if val.weights is None else val.weights
    found: dict[str, Any] = {"tables": {}, "curves": {}, "pictures": []}
    if task.labels:
        _classes(found, val, weights)
    else:
        some = np.random.default_rng(0).permutation(len(val))[:400]
        found["curves"]["residuals"] = [
            val.predictions[some].tolist(),
            (val.targets - val.predictions)[some].tolist(),
        ]
    if prepared is None:
        return found
    index, table = prepared.index("val")[: len(val)], prepared.rows.table
    leaned_on = _importances(val, prepared, index) if prepared.encoder.columnar else {}
    if leaned_on:
        rows = [[name, number(rise, True)] for name, rise in leaned_on.items()][:SHOWN]
        found["tables"]["Columns that the model leans on"] = [
            ["column", "loss gained by shuffling it"],
            *rows,
        ]
    if names := prepared.settings.subgroups or list(leaned_on)[:3]:
        found["tables"]["Scores by subgroup"] = _subgroups(
            val, table.select(names).take(index).to_pandas()
        )
    worst = np.argsort(-val.losses * weights)[:SHOWN]
    _worst(found, val, prepared, worst, list(leaned_on)[:8] or prepared.rows.features[:8])
    return found


def _classes(found: dict[str, Any], val: RowResults, weights: np.ndarray) -> None:
    task, probabilities, targets = val.module.task, val.predictions, val.targets
    labels, decided = task.labels, metrics.decide(probabilities, targets, task.threshold)
    if targets.ndim == 1:
        pairs = pd.Series(weights).groupby([targets, decided]).sum()
        if len(labels) <= SHOWN:
            rows = [
                [label, *(f"{pairs.get((i, j), 0):,.0f}" for j in range(len(labels)))]
                for i, label in enumerate(labels)
            ]
            found["tables"]["Confusion matrix"] = [["true ↓  predicted →", *labels], *rows]
        else:
            wrong = [
                (i, j, n) for (i, j), n in pairs.sort_values(ascending=False).items() if i != j
            ]
            rows = [[labels[i], labels[j], f"{n:,.0f}"] for i, j, n in wrong[:SHOWN]]
            found["tables"]["Commonest confusions"] = [["true", "predicted", "rows"], *rows]
        hits, true, said = (
            np.bincount(c, w, len(labels))
            for c, w in (
                (targets, weights * (decided == targets)),
                (targets, weights),
                (decided, weights),
            )
        )
    else:
        hits, true, said = (weights @ each for each in (decided * targets, targets, decided))
    order = sorted(np.flatnonzero(true), key=lambda i: hits[i] / (true[i] + said[i]))[:SHOWN]
    rows = [
        [
            labels[i],
            f"{true[i]:,.0f}",
            number(hits[i] / said[i] if said[i] else None),
            number(hits[i] / true[i]),
        ]
        for i in order
    ]
    found["tables"]["Precision and recall, the weakest class first"] = [
        ["class", "rows", "precision", "recall"],
        *rows,
    ]

    if probabilities.ndim > targets.ndim:  # how sure it is of the class that it names
        probabilities, targets = probabilities.max(1), decided == targets
    weights = np.repeat(weights, probabilities.size // len(weights))
    order = np.argsort(-probabilities.ravel(), kind="stable")
    stated, right, weights = probabilities.ravel()[order], targets.ravel()[order], weights[order]
    bins = np.array_split(np.arange(len(order)), int(np.clip(len(order) // 30, 1, 15)))
    found["curves"]["calibration"] = [
        [float(np.average(v[b], weights=weights[b])) for b in bins] for v in (stated, right)
    ]
    if task.kind != "multiclass" and right.any():
        hits, cuts = np.cumsum(weights * right), np.flatnonzero(right)
        cuts = cuts[:: 1 + len(cuts) // 200]
        found["curves"]["precision and recall"] = [
            (hits / hits[-1])[cuts].tolist(),
            (hits / weights.cumsum())[cuts].tolist(),
        ]


def _importances(val: RowResults, prepared: Prepared, index: np.ndarray) -> dict[str, float]:
    """The rise in loss when a column is shuffled among the rows, the largest first."""
    names, random = prepared.rows.features, np.random.default_rng(0)
    if (count := min(len(index), 1000, PERMUTED_ROWS // len(names))) < min(len(index), 100):
        return {}
    some = np.sort(random.permutation(len(index))[:count])
    table, part = prepared.rows.table.select(names).take(index[some]), subset(val, some)
    # One table holds a copy of the rows for each column, so that the encoder runs once.
    plain, shuffled = np.tile(np.arange(count), len(names)), random.permutation(count)
    copy = np.repeat(np.arange(len(names)), count)
    columns = {
        name: table[name].take(np.where(copy == i, shuffled[plain], plain))
        for i, name in enumerate(names)
    }
    rows = replace(prepared.rows, table=table.from_pydict(columns))
    outputs = in_batches(
        val.module.evaluate, val.module, prepared.encoder, rows, np.arange(len(plain))
    )
    losses = [
        replace(part, outputs=each.reshape(part.outputs.shape)).value("loss")
        for each in outputs.split(count)
    ]
    rises = pd.Series(losses, names) - part.value("loss")
    return rises.sort_values(ascending=False).to_dict()


def _subgroups(val: RowResults, columns: pd.DataFrame) -> list[list[str]]:
    # A subgroup's AUROC or R² also depends on how its targets vary, so it would not compare.
    name = "accuracy" if val.module.task.labels else "mae"
    name = name if name in val.names else "loss"
    rows = [["subgroup", "rows", name, "95% interval", "loss"]]
    for column, values in columns.items():
        sign = "="
        if values.dtype.kind in "fM" and values.nunique() > SHOWN:
            edges = pd.Index(values.quantile([0.25, 0.5, 0.75, 1], "lower").unique())
            tops = edges[edges.searchsorted(values).clip(max=len(edges) - 1)]
            values, sign = pd.Series(tops).mask(values.isna()), "up to"
        for value in values.value_counts(dropna=False).iloc[:SHOWN].sort_index().index:
            empty = pd.isna(value)
            part = subset(val, np.flatnonzero(values.isna() if empty else values == value))
            bounds = intervals(part, {name: part.estimate(name)}).get(name)
            score, loss = (number(part.value(each)) for each in (name, "loss"))
            title = f"{column} empty" if empty else f"{column} {sign} {_cell(value)}"
            rows.append([title, f"{len(part):,}", score, span(bounds), loss])
    return rows


def _worst(
    found: dict[str, Any], val: RowResults, prepared: Prepared, worst: np.ndarray, names: list[str]
) -> None:
    index, task = prepared.index("val")[worst], val.module.task
    columns = {
        "row": prepared.rows.origin["row"].take(index),
        "target": label_column(task, val.targets[worst]),
    }
    columns |= {
        k: v
        for k, v in prediction_columns(task, val.predictions[worst]).items()
        if k in ("prediction", "confidence")
    }
    cells = [[_cell(cell) for cell in pd.Series(column).tolist()] for column in columns.values()]
    inputs = prepared.encoder.inputs(prepared.rows, index).take(torch.arange(len(index)))
    if inputs.ndim == 4:
        captions = [
            f"{true}, taken for {said} (row {row})"
            for row, true, said in zip(*cells[:3], strict=True)
        ]
        found["pictures"] = list(zip(map(_png, inputs), captions, strict=True))
        return
    cells += [
        [_cell(prepared.rows.table[name][i].as_py()) for i in index.tolist()] for name in names
    ]
    found["tables"]["The rows with the highest loss"] = [
        [*columns, *names],
        *map(list, zip(*cells, strict=True)),
    ]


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
