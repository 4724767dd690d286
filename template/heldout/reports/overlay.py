"""The curves of several runs, or of several arms, on one pair of axes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from heldout.reports.labels import shortened
from heldout.reports.plots import COLOURS, GREY, plot

History = Sequence[dict[str, float]]
LEGEND_ENTRIES = 14
MARKERS = ("", "o", "^", "x")  # once the colours have run out


def overlay(name: str, curves: Sequence[tuple[str, Sequence[History]]]) -> Markup | None:
    """One score against updates. Each label has the mean of its runs, while all of them last."""
    lines = [
        (label, _mean(runs, "val", name), _mean(runs, "train", name)) for label, runs in curves
    ]
    if not any(val for _, val, _ in lines):
        return None

    def draw(axes: Axes) -> None:
        handles = []
        for place, (label, val, train) in enumerate(lines):
            lap, colour = divmod(place, len(COLOURS))
            marker = MARKERS[lap % len(MARKERS)] or "." * (len(val) < 9)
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


def _mean(runs: Sequence[History], split: str, name: str) -> dict[float, float]:
    values = defaultdict(list)
    # Without a gap, a training score was logged in train mode and does not compare.
    keys = [f"val/{name}", f"val_{name}"] if split == "val" else [f"train/{name}"]
    for row in (row for history in runs for row in history):
        key = next((key for key in keys if key in row), None)
        if key and (split == "val" or f"gap/{name}" in row):
            values[row["step"]].append(row[key])
    shared = {step: fmean(each) for step, each in values.items() if len(each) >= len(runs)}
    # Folds may differ in their steps, and then the first stands for all.
    return shared if shared or len(runs) < 2 else _mean(runs[:1], split, name)
