"""The panels of the workspace and of the reports."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import wandb_workspaces.reports.v2 as wr

from heldout.runs.wandb.names import STEP, interval_keys


def curves(metric: str, logged: Collection[str]) -> list[Any]:
    """Panels of the metric and the loss: validation beside eval-mode training, and their gap.

    `logged` has the keys of one of the runs, which tell how its module spells them.
    """
    matched, gaps = [], []
    for name in dict.fromkeys([metric, "loss"]):
        val = _first_of([f"val/{name}", f"val_{name}", name], logged)
        if val is None:
            continue
        keys = [val]
        if f"gap/{name}" in logged:  # without one, a training score was logged in train mode
            keys.append(_first_of([f"train/{name}_matched"], logged) or f"train/{name}")
            gaps.append(_lines(f"Gap in {name}: validation less training", [f"gap/{name}"]))
        matched.append(_lines(f"{name}: validation and matched training", keys))
    return matched + gaps


def best_scores(metric: str) -> list[Any]:
    low, high = interval_keys("val", metric)
    beside = [f"{group}/{metric}" for group in ("train", "val", "trivial")]
    return [
        wr.BarPlot(title=f"Best {metric}, with its 95% interval", metrics=[low, beside[1], high]),
        wr.BarPlot(title=f"{metric}: training, validation and trivial", metrics=[*beside]),
    ]


def costs(metric: str) -> list[Any]:
    return [
        wr.BarPlot(title="Seconds for a run", metrics=["cost/seconds"]),
        wr.ScatterPlot(title=f"{metric} against time", x="cost/seconds", y=f"val/{metric}"),
        wr.ScatterPlot(title=f"{metric} against size", x="cost/parameters", y=f"val/{metric}"),
    ]


def findings() -> list[Any]:
    return [wr.BarPlot(title="Warnings (the column `findings` names them)", metrics=["warnings"])]


def learning_curve(metric: str) -> Any:
    title = f"Learning curve: {metric}"
    return wr.ScatterPlot(title=title, x="rows/train", y=f"val/{metric}", log_x=True)


def parallel_coordinates(
    keys: Sequence[str], score: str, on_log_scale: Collection[str] = ()
) -> Any:
    """A panel with an axis for each of these config `keys`, and one for the summary's `score`."""
    column = wr.ParallelCoordinatesPlotColumn
    settings = [column(wr.Config(key), key, log=key in on_log_scale) for key in keys]
    return wr.ParallelCoordinatesPlot(columns=[*settings, column(wr.SummaryMetric(score), score)])


def logged_charts(charts: Mapping[str, Any]) -> list[Any]:
    """The panels that show these `wandb.plot` charts, which a run has logged under these keys."""
    return [
        wr.CustomChart(
            query={"summaryTable": {"tableKey": f"{key}_table"}},
            chart_name=chart.spec.spec_name,
            chart_fields=chart.spec.fields,
            chart_strings=chart.spec.string_fields,
        )
        for key, chart in charts.items()
    ]


def logged_table(key: str) -> Any:
    return wr.WeavePanelSummaryTable(table_name=key)


def _lines(title: str, keys: list[Any]) -> Any:
    return wr.LinePlot(title=title, x=STEP, y=keys, title_x="updates")


def _first_of(keys: Sequence[str], logged: Collection[str]) -> str | None:
    return next((key for key in keys if key in logged), None)
