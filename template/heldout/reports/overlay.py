"""Several runs on one pair of axes: their curves, or their scores against a setting."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import inf
from statistics import fmean, median
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from heldout.reports.labels import brief, shortened
from heldout.reports.plots import COLOURS, GREY, plot

History = Sequence[dict[str, float]]
LEGEND_ENTRIES = 14
MARKERS = ("", "o", "^", "x")  # once the colours have run out
FEW_POINTS = 8  # a curve with no more points than this gets markers
CATEGORIES = 6  # a key with more values than this gets a continuous axis
AXIS_LETTERS = 40  # that fit side by side under a plot
POINTS: tuple[dict[str, Any], ...] = (
    {"marker": "o", "markersize": 4, "color": COLOURS[0], "alpha": 0.7},
    {"marker": "x", "markersize": 4, "color": GREY},
    {"marker": "*", "markersize": 11, "color": COLOURS[1]},
)


def overlay(name: str, curves: Sequence[tuple[str, Sequence[History]]]) -> Markup | None:
    """Plot one score against updates. Each label's line is its runs' mean, at the shared steps."""
    lines = [
        (label, _mean(runs, "val", name), _mean(runs, "train", name)) for label, runs in curves
    ]
    if not any(val for _, val, _ in lines):
        return None

    def draw(axes: Axes) -> None:
        handles = []
        for place, (label, val, train) in enumerate(lines):
            lap, colour = divmod(place, len(COLOURS))
            marker = MARKERS[lap % len(MARKERS)] or ("." if len(val) <= FEW_POINTS else "")
            style: Any = {"color": COLOURS[colour], "marker": marker, "markersize": 3}
            axes.plot(list(train), list(train.values()), "--", linewidth=0.8, **style)
            handles += axes.plot(list(val), list(val.values()), **style)
            handles[-1].set_label(f" {shortened(label)}")  # a leading _ would hide it
        handles = handles[:LEGEND_ENTRIES]
        if any(train for *_, train in lines):
            handles.append(Line2D([], [], color=GREY, linestyle="--", label=" dashed: train"))
        axes.set(title=f"Validation {name}", xlabel="updates")
        axes.figure.legend(handles=handles, loc="outside lower left", ncols=2, fontsize=8)

    return plot(draw, (4.6, 3.0 + 0.1 * min(len(lines), LEGEND_ENTRIES)), fit=True)


def by_setting(
    key: str, metric: str, points: Mapping[str, Sequence[tuple[Any, float]]], higher: bool | None
) -> Markup:
    """Scores against one key. `points` has (value, score) pairs under up to three labels.

    The first label is drawn in colour, the second in grey, and the last as the best.
    """
    values = [value for pairs in points.values() for value, _ in pairs]
    numeric = all(type(value) in (int, float) for value in values)
    distinct: list[Any] = (
        sorted(set(values)) if numeric else sorted({brief(value) for value in values})
    )
    continuous = numeric and len(distinct) > CATEGORIES
    scores = sorted(score for pairs in points.values() for _, score in pairs)
    # One run that diverged would squeeze the others into a line. It is drawn at the edge.
    low, high = scores[len(scores) // 10], scores[-1 - len(scores) // 10]
    margin = 2 * (high - low) or inf
    low = low - margin if higher is True else -inf
    high = high + margin if higher is False else inf

    def draw(axes: Axes) -> None:
        for (label, pairs), style in zip(points.items(), POINTS, strict=False):
            xs = [v if continuous else distinct.index(v if numeric else brief(v)) for v, _ in pairs]
            ys = [min(max(score, low), high) for _, score in pairs]
            axes.plot(xs, ys, linestyle="", label=label if pairs else "", **style)
        if not continuous:
            names = [brief(value) for value in distinct]
            is_crowded = len("".join(names)) > AXIS_LETTERS
            axes.set_xticks(range(len(names)), names, rotation=20 if is_crowded else 0)
            axes.set_xlim(-0.5, len(names) - 0.5)
        elif _suits_a_log_scale(distinct):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        cut = " (worse ones at the edge)" if scores[0] < low or scores[-1] > high else ""
        axes.set(title=shortened(key), ylabel=metric + cut)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=3, handletextpad=0)

    return plot(draw, fit=True)


def _suits_a_log_scale(values: Sequence[float]) -> bool:
    """Whether they span a decade, and most would crowd into a linear axis's first quarter."""
    return 0 < 10 * min(values) < max(values) and median(values) < max(values) / 4


def _mean(runs: Sequence[History], split: str, name: str) -> dict[float, float]:
    values = defaultdict(list)
    # A row without a `gap/` key has its training score from train mode, which does not compare.
    keys = [f"val/{name}", f"val_{name}"] if split == "val" else [f"train/{name}"]
    for row in (row for history in runs for row in history):
        key = next((key for key in keys if key in row), None)
        if key and (split == "val" or f"gap/{name}" in row):
            values[row["step"]].append(row[key])
    shared = {step: fmean(each) for step, each in values.items() if len(each) >= len(runs)}
    # Folds may differ in their steps, and then the first stands for all.
    return shared if shared or len(runs) < 2 else _mean(runs[:1], split, name)
