"""report.html: one run's curves, scores, findings and decay groups."""

from functools import partial
from typing import Any

from matplotlib.axes import Axes

from heldout.reports import page
from heldout.reports.plots import COLOURS, GREY, plot
from heldout.reports.terminal import looks_line, score_rows


def render(summary: dict[str, Any], history: list[dict[str, float]], recipe: str) -> str:
    names = dict.fromkeys(name for name in ("loss", summary["metric"]) if name in summary["val"])
    plots = [plot(partial(_curves, name, summary, history)) for name in names]
    return page.render(
        "run.html",
        summary=summary,
        scores=score_rows(summary),
        looks=looks_line(summary),
        plots=plots,
        recipe=recipe,
    )


def _curves(
    name: str, summary: dict[str, Any], history: list[dict[str, float]], axes: Axes
) -> None:
    logged = history[-1] if history else {}
    val = next((key for key in (f"val/{name}", f"val_{name}") if key in logged), name)
    lines = [("validation", val, COLOURS[1], "-")]
    if f"gap/{name}" in logged:  # without a gap, a training score was taken in train mode
        lines.insert(0, ("train (matched)", f"train/{name}", COLOURS[0], "-"))
    if name == "loss":
        lines.append(("objective (train mode)", "objective", GREY, "--"))
    for label, key, colour, style in lines:
        if rows := [row for row in history if key in row]:
            steps, values = [row["step"] for row in rows], [row[key] for row in rows]
            axes.plot(steps, values, style, color=colour, label=label, marker="." * (len(rows) < 9))
    best = f"best: epoch {summary['best_epoch']}"
    axes.axvline(summary["best_step"], color="black", linewidth=0.8, linestyle=":", label=best)
    axes.locator_params(nbins=4)  # drawing ticks takes most of the time
    axes.set(title=name, xlabel="updates")
    axes.legend(loc="best")
