"""report.html: one run's curves, scores, findings, mistakes and decay groups."""

from functools import partial
from typing import Any

from matplotlib.axes import Axes

from heldout.reports import page
from heldout.reports.plots import COLOURS, GREY, plot
from heldout.reports.terminal import remarks, score_rows


def render(
    summary: dict[str, Any],
    history: list[dict[str, float]],
    recipe: str,
    mistakes: dict[str, Any] | None = None,
) -> str:
    names = dict.fromkeys(name for name in ("loss", summary["metric"]) if name in summary["val"])
    curves = mistakes["curves"] if mistakes else {}
    return page.render(
        "run.html",
        summary=summary,
        scores=score_rows(summary),
        remarks=remarks(summary),
        plots=[plot(partial(_curves, name, summary, history)) for name in names],
        mistakes=mistakes,
        mistake_plots=[plot(partial(_mistakes, title, *xy)) for title, xy in curves.items()],
        recipe=recipe,
    )


def _mistakes(title: str, x: list[float], y: list[float], axes: Axes) -> None:
    if title == "residuals":
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.plot(x, y, ".", alpha=0.5, markersize=4)
        axes.set(xlabel="prediction", title="residuals (target minus prediction)")
    elif title == "calibration":
        axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        axes.plot(x, y, ".-")
        axes.set(xlabel="stated probability", ylabel="share that came true", title=title)
    else:
        axes.plot(x, y)
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title=title)
    axes.locator_params(nbins=4)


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
