"""A diagnosis in words and as a page: the conclusion first, then what it rests on."""

import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes

from heldout.reports import page, terminal
from heldout.reports.plots import COLOURS, name_rows, plot
from heldout_callbacks import Finding

Diagnosis = dict[str, Any]
WIDTH = 100
SKILLS = ("train", "skill")
MEANINGS = {
    "optimization": "training itself fails",
    "underfitting": "it does not fit even its training rows",
    "overfitting": "it has learnt its training rows by heart",
    "leakage": "the validation score is too good to be true",
    "shift": "the validation rows are unlike the training rows",
    "subgroup": "it fails on one part of the data",
    "no_signal": "the inputs do not predict the target",
}


def conclusion(diagnosis: Diagnosis) -> str:
    if diagnosis["causes"]:
        cause = diagnosis["causes"][0]["cause"]
        return f"{cause.replace('_', ' ').capitalize()}: {MEANINGS[cause]}."
    if diagnosis["doubts"]:
        return "No cause is shown, but the evidence is not enough to rule all out."
    return "No cause found: this run looks healthy."


def _skill(diagnosis: Diagnosis) -> str:
    (trivial, perfect), metric = diagnosis["limits"], diagnosis["metric"]
    return (
        f"Skill is the {metric} on a scale from 0 (trivial: {trivial:z.3g}) to 1 ({perfect:z.3g})."
    )


def text(diagnosis: Diagnosis) -> str:
    lines = [_wrapped(said, f"{step + ':':<10}") for step, said in diagnosis["steps"].items()]
    arms = terminal.table([[row[0], *row[2:]] for row in _arms(diagnosis)])
    lines += ["", arms, _skill(diagnosis), ""]
    shown = [f for f in diagnosis["findings"] if f["severity"] != "note" and f["kind"] != "leakage"]
    lines += [f"{Finding(**finding)}\n" for finding in shown]
    lines.append(conclusion(diagnosis))
    for number, each in enumerate(diagnosis["causes"], 1):
        lines += [f"{number}. {each['cause']}", _wrapped(each["evidence"], "   ")]
        lines.append(f"   Next: {each['next']}")
    lines += [_wrapped(doubt, "Unsure: ") for doubt in diagnosis["doubts"]]
    lines += [_wrapped(each, "Not tried: ") for each in diagnosis["untried"]]
    lines.append(f"Page: {Path(diagnosis['folder']) / 'report.html'}")
    return "\n".join(lines + [f"Next: {diagnosis['train']}"] * (not diagnosis["causes"]))


def render(diagnosis: Diagnosis) -> str:
    return page.render(
        "diagnosis.html",
        diagnosis=diagnosis,
        conclusion=conclusion(diagnosis),
        skill=_skill(diagnosis),
        arms=_arms(diagnosis),
        plots=_plots(diagnosis),
    )


def _wrapped(said: str, opening: str) -> str:
    indents = {"initial_indent": opening, "subsequent_indent": " " * len(opening)}
    return textwrap.fill(said, WIDTH, **indents, break_long_words=False, break_on_hyphens=False)  # type: ignore[arg-type]


def _arms(diagnosis: Diagnosis) -> list[list[str]]:
    metric = diagnosis["metric"]
    rows = [["arm", "change", metric, "train skill", "held out", "gain", "seeds", "CPU s"]]
    for arm in diagnosis["arms"]:
        cells = ["", "", "failed", "", "", ""]
        if arm["seeds"]:
            cells = [
                f"{arm['score']:z.3f}".replace("nan", "–"),
                *(f"{arm[key]:.3g}" if arm[key] < -9 else f"{arm[key]:z.2f}" for key in SKILLS),
                f"{arm['gain']:+z.2f} ± {arm['half_width']:z.2f}" * (arm["name"] != "baseline"),
                str(arm["seeds"]),
                f"{arm['cpu_seconds']:,.1f}",
            ]
        rows.append([arm["name"], " ".join(arm["keys"]), *cells])
    return rows


def _plots(diagnosis: Diagnosis) -> list[Markup]:
    drawn: dict[Callable[[Any, Axes], None], Any] = {
        _splits: diagnosis["splits"],
        _gains: [arm for arm in diagnosis["arms"][1:] if arm["seeds"]],
        _training: [row for row in diagnosis["history"] if "gap/loss" in row],
        _learning: diagnosis["learning"][1:] and diagnosis["learning"],
        _subgroups: diagnosis["subgroups"],
        _memorizing: diagnosis["memorizing"],
    }
    named = (_splits, _gains, _subgroups)
    return [plot(partial(draw, part), fit=draw in named) for draw, part in drawn.items() if part]


def _around_zero(axes: Axes) -> None:
    axes.axvline(0, color="black", linewidth=0.8)
    # A model that has blown up would squeeze all the others into one line.
    low, high = axes.get_xlim()
    axes.set_xlim(max(low, -1.5), min(high, 1.5))


def _splits(splits: list[tuple[float, float]], axes: Axes) -> None:
    skills, widths = zip(*splits, strict=True)
    axes.barh(range(3), skills, 0.55, xerr=widths, color=[COLOURS[n] for n in (0, 2, 1)])
    name_rows(axes, ["training", "reserved from\ntraining", "validation"])
    axes.set(title="Where the skill is lost", xlabel="skill (0 is the trivial model)")
    _around_zero(axes)


def _gains(arms: list[dict[str, Any]], axes: Axes) -> None:
    for place, arm in enumerate(arms):
        ink = COLOURS[2] if arm["helps"] else "#666666"
        axes.errorbar(arm["gain"], place, xerr=arm["half_width"], fmt="o", color=ink, linewidth=2)
    name_rows(axes, [arm["name"] for arm in arms])
    axes.set(title="What helps", xlabel="gain in held-out skill")
    _around_zero(axes)


def _training(history: list[dict[str, float]], axes: Axes) -> None:
    steps, train, gap = ([row[k] for row in history] for k in ("step", "train/loss", "gap/loss"))
    marker = "." * (len(history) < 9)
    axes.plot(steps, train, label="train (matched)", marker=marker)
    axes.plot(steps, [*map(sum, zip(train, gap, strict=True))], label="validation", marker=marker)
    axes.set(title="Training curve: loss", xlabel="updates")
    axes.legend()


def _learning(points: list[dict[str, float]], axes: Axes) -> None:
    rows = [point["rows"] for point in points]
    for key, label in zip(SKILLS, ("train", "held out"), strict=True):
        axes.plot(rows, [point[key] for point in points], "o-", label=label)
    axes.set(title="Learning curve: skill", xlabel="training rows", xticks=rows)
    axes.legend()


def _subgroups(subgroups: list[dict[str, Any]], axes: Axes) -> None:
    places = range(len(subgroups))
    inks = [COLOURS[1] if each["fails"] else COLOURS[0] for each in subgroups]
    axes.barh(places, [each["skill"] for each in subgroups], 0.55, color=inks)
    axes.plot([each["rest"] for each in subgroups], places, "|", color="black", markersize=12)
    name_rows(axes, [f"{each['name']} ({each['rows']:,})" for each in subgroups])
    axes.set(title="Subgroups (rows)", xlabel="skill; | marks the other rows'")
    _around_zero(axes)


def _memorizing(memorizing: dict[str, Any], axes: Axes) -> None:
    for attempt in memorizing["attempts"]:
        axes.plot(
            attempt["losses"], label=f"lr {memorizing['anatomy']['lr'] * attempt['scale']:.2g}"
        )
    axes.set(title=f"Memorizing {memorizing['rows']} rows: loss", xlabel="updates")
    if (first := next(iter(memorizing["attempts"][0]["losses"]), 0) or 0) > 0:
        axes.set_ylim(0, 2 * first)
    axes.legend()
