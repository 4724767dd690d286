"""A run's confusion matrix and precision-recall curve as W&B's own charts, from counts alone."""

import json
from typing import Any

import wandb

from heldout.runs import mistakes
from heldout.runs.store.folder import Run


def of_run(run: Run, class_names: bool) -> dict[str, Any]:
    """The run's charts by their keys in W&B. Without `class_names`, classes are numbers."""
    file = run.path / mistakes.FILE
    if not file.exists():
        return {}
    stored = json.loads(file.read_bytes())
    drawn = {}
    table = stored["tables"].get("Confusion matrix")
    if table:
        labels = table[0][1:]
        counts = [[int(cell.replace(",", "")) for cell in row[1:]] for row in table[1:]]
        if not class_names:
            labels = [f"class {number}" for number in range(len(labels))]
        drawn["charts/confusion_matrix"] = _confusion_matrix(labels, counts)
    curve = stored["curves"].get("precision and recall")
    if curve:
        drawn["charts/precision_recall"] = _precision_recall(*curve)
    return drawn


def _confusion_matrix(labels: list[str], counts: list[list[int]]) -> Any:
    """The chart of `wandb.plot.confusion_matrix`, built from counts and not from every row."""
    columns: list[Any] = ["Actual", "Predicted", "nPredictions"]
    cells = [
        [actual, predicted, count]
        for actual, row in zip(labels, counts, strict=True)
        for predicted, count in zip(labels, row, strict=True)
    ]
    return wandb.plot_table(
        "wandb/confusion_matrix/v1",
        wandb.Table(columns, cells),
        fields={column: column for column in columns},
        string_fields={"title": "Confusion matrix of the validation rows"},
    )


def _precision_recall(recall: list[float], precision: list[float]) -> Any:
    points = [list(point) for point in zip(recall, precision, strict=True)]
    table = wandb.Table(["recall", "precision"], points)
    return wandb.plot.line(table, "recall", "precision", title="Precision against recall")
