"""A diagnosis in the terminal and as a page."""

import math
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes

from heldout.reports import page, terminal
from heldout.reports.plots import COLOURS, GREY, name_rows, plot
from heldout_callbacks import Finding

Shown = dict[str, Any]  # the second result of `describe` in analysis/diagnose/run.py
WIDTH = 100
MEANINGS = {
    "optimization": "training itself fails",
    "underfitting": "the model does not fit even its training rows as well as it could",
    "overfitting": "the model does much better on its training rows than on new ones",
    "leakage": "the validation score may be too good to be true",
    "shift": "the validation rows are unlike the training rows",
    "subgroup": "the model fails on one part of the data",
    "no_signal": "the inputs say next to nothing about the target",
}


def conclusion(shown: Shown) -> str:
    """The verdict in one sentence, which holds nothing from the data."""
    if shown["causes"]:
        cause = shown["causes"][0]["cause"]
        title = cause.replace("_", " ").capitalize()
        return f"{title}{'' if shown['is_sure'] else ' (unsure)'}: {MEANINGS[cause]}."
    if shown["doubts"]:
        return "No cause was found, but the evidence is not enough to rule them all out."
    return (
        "Healthy: the run beats the trivial model, has no warning and a small gap, and no arm "
        "removed much of its error."
    )


def cause_label(shown: Shown, row: dict[str, Any]) -> str:
    """A row's name in the table. If the inputs do carry signal, `no_signal` is "unexplained"."""
    return "unexplained" if row["cause"] == "no_signal" and shown["has_signal"] else row["cause"]


def text(shown: Shown) -> str:
    """The arms, then the causes, and last the verdict with what to do next."""
    arms = terminal.table([[row[0], *row[2:-1]] for row in _arm_rows(shown)])
    causes = _cause_rows(shown)
    numbers = terminal.table([row[:-1] for row in causes]).splitlines()
    width = max(map(len, numbers))
    table = [f"{line:<{width}}  {row[-1]}" for line, row in zip(numbers, causes, strict=True)]
    lines = [_wrapped(shown["summary"]), "", arms, "", *table, _wrapped(_legend(shown)), ""]
    for finding in (Finding(**each) for each in shown["findings"]):
        # Warnings of a leak appear below, as a cause. A note on a possible leak is printed here.
        is_question = finding.check == "target-in-inputs" and finding.severity == "note"
        if is_question or (finding.severity != "note" and finding.kind != "leakage"):
            lines += [str(finding), ""]
    lines.append(_wrapped(conclusion(shown)))
    for place, each in enumerate(shown["causes"], 1):
        lines.append(_wrapped(each["evidence"], f"{place}. {each['cause']}: ", "   "))
        if place > 1:
            lines.append(f"   Then: {each['next']}")
    if shown["rival"]:
        lines.append(_wrapped(shown["rival"]))
    lines += [_wrapped(doubt, "Unsure: ", "   ") for doubt in shown["doubts"]]
    lines += [_wrapped(each, "Not tried: ", "   ") for each in shown["untried"]]
    lines.append(f"Page: {Path(shown['folder']) / 'report.html'}")
    if shown.get("url"):
        lines.append(f"W&B:  {shown['url']}")
    return "\n".join([*lines, f"Next: {shown['next']}"])


def render(shown: Shown) -> str:
    return page.render(
        "diagnosis.html",
        diagnosis=shown,
        conclusion=conclusion(shown),
        causes=_cause_rows(shown),
        legend=_legend(shown),
        arms=_arm_rows(shown),
        plots=_plots(shown),
    )


def _wrapped(said: str, opening: str = "", indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(WIDTH, opening, indent, break_long_words=False)
    wrapper.break_on_hyphens = False
    return wrapper.fill(said)


def fixed(value: float, decimals: int, sign: str = "") -> str:
    """A number with these decimals, or with an exponent if it is huge. A dash if not finite."""
    if not math.isfinite(value):
        return "–"
    return f"{value:{sign}z.{decimals}f}" if abs(value) < 1e6 else f"{value:{sign}.1e}"


def _legend(shown: Shown) -> str:
    shortfall, name = fixed(shown["shortfall"], shown["decimals"]), shown["metric_name"]
    return (
        f"The baseline's {name} on new rows is {shortfall} from a perfect {shown['perfect']:z.3g}, "
        "and each share is of that shortfall. Shares can overlap. A leak's share is the part of "
        "the true shortfall that it hides."
    )


def _cause_rows(shown: Shown) -> list[list[str]]:
    number = partial(fixed, decimals=shown["decimals"])
    rows = [["cause", f"cost in {shown['metric_name']}", "95% interval", "share", "remedy"]]
    for row in shown["table"]:
        cells = ["–", "–", "–"]
        if row["estimate"] is not None:
            bounds = " to ".join(map(number, row["interval"] or ())) or "–"
            cells = [number(row["estimate"]), bounds, f"{row['share']:.0%}"]
        rows.append([cause_label(shown, row), *cells, row["remedy"]])
    return rows


def _arm_rows(shown: Shown) -> list[list[str]]:
    name, number = shown["metric_name"], partial(fixed, decimals=shown["decimals"])
    rows = [["arm", "change", f"train {name}", f"held-out {name}", "gain", "CPU s"]]
    for arm in shown["arms"]:
        cells = ["", "failed", "", ""]
        if not arm["failed"]:
            gain = f"{number(arm['gain'], sign='+')} ± {number(arm['half_width'])}"
            cells = [number(arm["train"]), number(arm["score"])]
            cells += ["" if arm["name"] == "baseline" else gain, f"{arm['cpu_seconds']:,.1f}"]
        rows.append([arm["name"], " ".join(arm["keys"]), *cells])
    return rows


def _plots(shown: Shown) -> list[Markup]:
    has_data: dict[Callable[[Shown, Axes], None], Any] = {
        _gains: any(not arm["failed"] for arm in shown["arms"][1:]),
        _splits: shown["splits"],
        _training: shown["history"],
        _learning: len(shown["learning"]) > 1,
        _tiny_batch: shown["attempts"],
    }
    labelled = (_gains, _splits)
    drawn = [draw for draw, wanted in has_data.items() if wanted]
    return [plot(partial(draw, shown), fit=draw in labelled) for draw in drawn]


def _keep_in_view(axes: Axes, centre: float, span: float) -> None:
    """Mark `centre`, and limit the x axis so that one diverged model cannot squeeze the others."""
    axes.axvline(centre, color="black", linewidth=0.8)
    low, high = axes.get_xlim()
    axes.set_xlim(max(low, centre - 1.5 * span), min(high, centre + 1.5 * span))


def _gains(shown: Shown, axes: Axes) -> None:
    arms = [arm for arm in shown["arms"][1:] if not arm["failed"]]
    for place, arm in enumerate(arms):
        ink = COLOURS[2] if arm["helps"] else GREY
        axes.errorbar(arm["gain"], place, xerr=arm["half_width"], fmt="o", color=ink, linewidth=2)
    name_rows(axes, [arm["name"] for arm in arms])
    axes.set(title="What helps", xlabel=f"gain in held-out {shown['metric_name']}")
    _keep_in_view(axes, 0, abs(shown["perfect"] - shown["trivial"]))


def _splits(shown: Shown, axes: Axes) -> None:
    for place, (score, half_width) in enumerate(shown["splits"]):
        axes.errorbar(score, place, xerr=half_width, fmt="o", color=COLOURS[0], linewidth=2)
    name_rows(axes, ["training", "reserved from\ntraining", "validation"])
    axes.set(title="Where the score is lost", xlabel=f"{shown['metric_name']}; | is trivial")
    _keep_in_view(axes, shown["trivial"], abs(shown["perfect"] - shown["trivial"]))


def _training(shown: Shown, axes: Axes) -> None:
    history = shown["history"]
    steps, marker = [row["step"] for row in history], "." if len(history) < 9 else ""
    axes.plot(steps, [row["train/loss"] for row in history], label="train", marker=marker)
    val = [row["train/loss"] + row["gap/loss"] for row in history]
    axes.plot(steps, val, label="validation", marker=marker)
    axes.set(title="Training curve: loss", xlabel="updates")
    axes.legend()


def _learning(shown: Shown, axes: Axes) -> None:
    rows = [point["rows"] for point in shown["learning"]]
    for key, label in (("train", "train"), ("score", "held out")):
        axes.plot(rows, [point[key] for point in shown["learning"]], "o-", label=label)
    axes.set(title=f"Learning curve: {shown['metric_name']}", xlabel="training rows", xticks=rows)
    axes.legend()


def _tiny_batch(shown: Shown, axes: Axes) -> None:
    for attempt in shown["attempts"]:
        axes.plot(attempt["losses"], label=f"{attempt['rows']} rows, lr {attempt['lr']:.2g}")
    axes.set(title="Memorizing a few rows: loss", xlabel="updates")
    first = next(iter(shown["attempts"][0]["losses"]), 0)
    if 0 < first < math.inf:
        axes.set_ylim(0, 2 * first)
    axes.legend()
