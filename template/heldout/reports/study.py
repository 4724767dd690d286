"""A study in words and as a page, from what `Study.to_json` gives."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes

from heldout.reports import page, terminal, tune
from heldout.reports.labels import brief, count
from heldout.reports.numbers import number
from heldout.reports.overlay import History, overlay
from heldout.reports.plots import COLOURS, GREY, name_rows, plot
from heldout_callbacks import Finding

Study = dict[str, Any]
INK = {"better": COLOURS[2], "worse": COLOURS[1], "unclear": "#666666"}


def conclusion(study: Study) -> str:
    metric, (baseline, *others) = study["metric"], study["arms"]
    if study["winner"] is None:
        return "Every arm failed."
    best = study["arms"][study["winner"]]
    if baseline["mean"] is None:
        return f"The baseline failed. {best['label']} has the best {metric} of the rest."
    if not others:
        spread = f", with a spread of {_spread(best)} over seeds" * (study["seeds"] > 1)
        return f"The baseline's {metric} is {number(best['mean'])}{spread}."
    if best is baseline:
        text = f"No change is shown to improve {metric}: keep the baseline."
    else:
        change = f"{number(best['difference'], signed=True)} ({_interval(best)})"
        text = f"{best['label']} is better than the baseline: {metric} {change}."
    for verdict, opening in (("better", "Also better"), ("worse", "Worse"), ("failed", "Failed")):
        if labels := [a["label"] for a in others if a["verdict"] == verdict and a is not best]:
            text += f" {opening}: {', '.join(labels)}."
    return text


def method(study: Study) -> str:
    seeds = f"{study['seeds']} seed" + "s" * (study["seeds"] > 1)
    way = "higher" if study["higher_is_better"] else "lower"
    folds = f" × {study['folds']} folds" if study["folds"] else ""
    trivial = study["trivial"]
    floor = "" if trivial is None else f"; the trivial answer scores {number(trivial)}"
    return f"{study['metric']} ({way} is better) over {seeds}{folds}{floor}"


def rows(study: Study) -> list[list[str]]:
    """A header, then a row for each arm. The costs are those of one run."""
    scored = "folds" if study["folds"] else "val"
    header = ["arm", "train", scored, "spread", "difference", "95% interval", "verdict"]
    device = "GPU" if any("gpu_seconds" in arm["cost"] for arm in study["arms"]) else "CPU"
    table, clock = [[*header, f"{device} s", "steps", "parameters"]], f"{device.lower()}_seconds"
    if retuned := study["arms"][0]["lr_scale"] is not None:
        table[0].append("lr_scale")
    for arm in study["arms"]:
        scores = [number(arm["train"]), number(arm["mean"]), _spread(arm)]
        against = [number(arm["difference"], signed=True), _interval(arm), arm["verdict"] or ""]
        if not arm["change"]:
            against[:2] = ["", ""]
        cost = arm["cost"]
        spent = [count(cost.get(clock), 1), count(cost.get("steps")), count(cost.get("parameters"))]
        table.append([arm["label"], *scores, *against, *spent, *[brief(arm["lr_scale"])] * retuned])
    return table


def text(study: Study) -> str:
    lines = [f"{method(study)}:", terminal.table(rows(study))]
    lines += [f"{arm['label']} failed: {arm['error']}" for arm in study["arms"] if arm["error"]]
    lines += [str(Finding(**finding)) for finding in study["findings"]]
    lines += [f"Note: {note}" for note in study["notes"]]
    if "trials" in study:
        lines += [tune.luck(study), f"{study['arms'][1]['label']} is {tune.flags(study)}"]
    lines += [conclusion(study), f"Page: {Path(study['folder']) / 'report.html'}"]
    if study["final"]:
        lines.append(f"Next: {_final(study)}  (once, when you have chosen)")
    return "\n".join(lines)


def render(study: Study, drawn: Mapping[str, Markup], of_search: Mapping[str, Markup]) -> str:
    searched = "trials" in study
    return page.render(
        "study.html",
        study=study,
        conclusion=conclusion(study),
        method=method(study),
        rows=rows(study),
        plots=drawn.values(),
        search=searched
        and {
            "luck": tune.luck(study),
            "flags": tune.flags(study),
            "rows": tune.rows(study),
            "plots": of_search.values(),
        },
        final=study["final"] and _final(study),
    )


def plots(study: Study, histories: Sequence[Sequence[History]]) -> dict[str, Markup]:
    """By name. `histories` has the histories of each arm's runs."""
    distinct: dict[str, Any] = {}  # an arm that shares another's runs is drawn once
    for arm, runs in zip(study["arms"], histories, strict=True):
        if arm["mean"] is not None:
            distinct.setdefault(arm["runs"][0], (arm, runs))
    if not (scored := [arm for arm, _ in distinct.values()]):
        return {}
    size = (4.6, max(3.1, 1 + 0.3 * len(scored)))
    drawn = {}
    if compared := [arm for arm in scored if arm["difference"] is not None]:
        drawn["differences"] = plot(partial(_differences, study, compared), size, fit=True)
    drawn["scores"] = plot(partial(_scores, study, scored), size, fit=True)
    for key in study["baseline"]:
        if len(points := _points(study, scored, key)) > 1 + (key != "data.fraction"):
            drawn[key] = plot(partial(_sweep, study, key, points))
    curves = [(arm["label"], runs) for arm, runs in distinct.values()]
    for name in dict.fromkeys([study["metric"], "loss"]):
        if svg := overlay(name, curves):
            drawn[f"curves of {name}"] = svg
    return drawn


def _final(study: Study) -> str:
    return terminal.command("final", Path(study["final"]))


def _spread(arm: dict[str, Any]) -> str:
    return number(arm["spread"], signed=True).removeprefix("+")  # in the decimals of a difference


def _interval(arm: dict[str, Any]) -> str:
    return " to ".join(number(bound, signed=True) for bound in arm["interval"] or [None])


def _differences(study: Study, arms: list[dict[str, Any]], axes: Axes) -> None:
    axes.axvline(0, color="black", linewidth=0.8)
    for place, arm in enumerate(arms):
        ink = INK[arm["verdict"]]
        if arm["interval"]:
            axes.plot(arm["interval"], [place] * 2, color=ink, linewidth=2.5)
        axes.plot(arm["difference"], place, "o", color=ink)
        edge = axes.get_yaxis_transform()
        axes.text(1.02, place, arm["verdict"], color=ink, va="center", transform=edge)
    name_rows(axes, [arm["label"] for arm in arms])
    way = "right" if study["higher_is_better"] else "left"
    axes.set(title="Difference from the baseline", xlabel=f"{study['metric']} ({way} is better)")


def _scores(study: Study, arms: list[dict[str, Any]], axes: Axes) -> None:
    for place, arm in enumerate(arms):
        first = "_" * bool(place)  # one entry in the legend
        if arm["train"] is not None:
            axes.plot([arm["train"], arm["mean"]], [place] * 2, color="#dddddd", zorder=0)
            axes.plot(arm["train"], place, "s", color=COLOURS[0], label=f"{first}train")
        seeds, places = arm["scores"], [place] * len(arm["scores"])
        axes.plot(seeds, places, "|", color=COLOURS[1], markersize=10, label=f"{first}a seed")
        axes.plot(arm["mean"], place, "o", color=COLOURS[1], label=f"{first}held out")
    name_rows(axes, [arm["label"] for arm in arms])
    axes.set(title="Scores and their gap", xlabel=study["metric"])
    axes.figure.legend(loc="outside lower right", ncols=3, handletextpad=0, columnspacing=1)


def _points(study: Study, arms: list[dict[str, Any]], key: str) -> dict[float, dict[str, Any]]:
    """The arms that differ in this key alone, by its value, if that is a number."""
    points = {}
    for arm in arms:
        value = arm["change"].get(key, study["baseline"][key])
        if arm["change"].keys() <= {key} and type(value) in (int, float):
            points[arm["train_rows"] if key == "data.fraction" else value] = arm
    return dict(sorted(points.items()))


def _sweep(study: Study, key: str, points: dict[float, dict[str, Any]], axes: Axes) -> None:
    values, arms = list(points), list(points.values())
    # Values such as 0, 0.001 and 1 are spaced evenly. Numbers of rows keep a log scale.
    learning = key == "data.fraction"
    places = values if learning else list(range(len(values)))
    if all(arm["train"] is not None for arm in arms):
        axes.plot(places, [arm["train"] for arm in arms], "s-", color=COLOURS[0], label="train")
    means, spreads = [arm["mean"] for arm in arms], [arm["spread"] or 0 for arm in arms]
    axes.errorbar(places, means, spreads, fmt="o-", color=COLOURS[1], label="held out, ± spread")
    if not (baseline := study["arms"][0])["error"] and baseline in arms:
        axes.axvline(places[arms.index(baseline)], color=GREY, linestyle=":", label="baseline")
    if learning:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(places, [f"{v:,}" if isinstance(v, int) else f"{v:g}" for v in values])
    title = f"Learning curve: {study['metric']}" if learning else f"{study['metric']} by {key}"
    axes.set(title=title, xlabel="training rows" if learning else key)
    axes.legend()
