"""report.html: one run's curves, scores, findings, mistakes and decay groups."""

from functools import partial
from typing import Any

from matplotlib.axes import Axes

from heldout.reports import page
from heldout.reports.plots import COLOURS, GREY, plot
from heldout.reports.terminal import best_point, length, parameters, remarks, score_rows

MOST_MARKERS = 8  # with more points, a line alone is clearer


def render(
    summary: dict[str, Any],
    history: list[dict[str, float]],
    recipe: str,
    mistakes: dict[str, Any] | None = None,
    columns: list[dict[str, str]] | None = None,
) -> str:
    """The page, with a plot for each validation score and for all else that the module logged."""
    names = [name for name in dict.fromkeys(["loss", *summary["val"]]) if name in summary["val"]]
    plots = [plot(partial(_curves, name, summary, history)) for name in names]
    plots += [plot(partial(_logged, key, history)) for key in _other_keys(history, names)]
    curves = mistakes["curves"] if mistakes else {}
    return page.render(
        "run.html",
        summary=summary,
        scores=score_rows(summary),
        remarks=remarks(summary),
        length=length(summary),
        parameters=parameters(summary),
        best=best_point(summary) if summary["val"] else None,
        plots=plots,
        mistakes=mistakes,
        mistake_plots=[plot(partial(_mistakes, title, *xy)) for title, xy in curves.items()],
        columns=columns,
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
    logged = {key for row in history for key in row}
    val = next((key for key in (f"val/{name}", f"val_{name}") if key in logged), name)
    if f"gap/{name}" in logged:  # otherwise the training score is from train mode, and misleads
        _line(axes, history, f"train/{name}", color=COLOURS[0], label="train (matched)")
    _line(axes, history, val, color=COLOURS[1], label="validation")
    if name == "loss":
        label = "objective (train mode)"
        _line(axes, history, "objective", color=GREY, linestyle="--", label=label)
    best = f"best: {best_point(summary)}"
    axes.axvline(summary["best_step"], color="black", linewidth=0.8, linestyle=":", label=best)
    is_rescored = summary.get("threshold") and name in ("accuracy", "f1")
    axes.set(title=f"{name}, before the threshold was chosen" if is_rescored else name)
    axes.legend(loc="best")


def _logged(key: str, history: list[dict[str, float]], axes: Axes) -> None:
    _line(axes, history, key, color=GREY)
    axes.set(title=f"{key} (as logged)")


def _line(axes: Axes, history: list[dict[str, float]], key: str, **style: Any) -> None:
    rows = [row for row in history if key in row]
    if rows:
        marker = "." if len(rows) <= MOST_MARKERS else ""
        axes.plot([row["step"] for row in rows], [row[key] for row in rows], marker=marker, **style)
    axes.locator_params(nbins=4)  # drawing ticks takes most of the time
    axes.set(xlabel="updates")


def _other_keys(history: list[dict[str, float]], names: list[str]) -> list[str]:
    """The keys of the history that no validation score's plot shows."""
    keys = dict.fromkeys(key for row in history for key in row)
    shown = {"epoch", "step", "lr", "objective", "penalty", *names}
    for name in names:
        shown |= {f"val/{name}", f"val_{name}", f"gap/{name}", f"gap/{name}_matched"}
        if f"gap/{name}" in keys:
            shown |= {f"train/{name}", f"train/{name}_matched"}
    # Lightning repeats a key that is logged both by step and by epoch under these two endings.
    repeated = {f"{key}_{ending}" for key in keys for ending in ("step", "epoch")}
    return [key for key in keys if key not in shown | repeated]
