"""Matplotlib figures in one style, as SVG to put inside a page."""

import io
from collections.abc import Callable

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from heldout.reports.labels import shortened

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
GREY = "#999999"
STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "text.parse_math": False,  # users' labels may hold $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titley": 1.0,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
}


def plot(
    draw: Callable[[Axes], object], size: tuple[float, float] = (4.6, 3.1), fit: bool = False
) -> Markup:
    """The SVG of `draw` on new axes. `fit` makes room for long labels, and takes twice as long."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(size, layout="constrained" if fit else None)
        draw(figure.add_subplot() if fit else figure.add_axes((0.13, 0.15, 0.84, 0.75)))
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = text.getvalue()
    return Markup(svg[svg.index("<svg") :])


def name_rows(axes: Axes, names: list[str]) -> None:
    """Label the y axis with a row for each name, the first on top."""
    axes.set_yticks(range(len(names)), [shortened(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=4)
