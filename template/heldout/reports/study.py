"""A study in words and as a page, from what `Study.to_json` gives."""

from collections.abc import Sequence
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

StudyJson = dict[str, Any]
ArmJson = dict[str, Any]
INK = {"better": COLOURS[2], "worse": COLOURS[1], "unclear": "#666666"}
FRACTION = "data.fraction"  # the key whose arms make a learning curve


def conclusion(study: StudyJson) -> str:
    metric, (baseline, *others) = study["metric"], study["arms"]
    if study["winner"] is None:
        return "Every arm failed."
    best = study["arms"][study["winner"]]
    if baseline["mean"] is None:
        return f"The baseline failed. {best['label']} has the best {metric} of the rest."
    if not others:
        spread = f", with a spread of {_spread(best)} over seeds" if study["seeds"] > 1 else ""
        return f"The baseline's {metric} is {number(best['mean'])}{spread}."
    if best is baseline:
        text = f"No change is shown to improve {metric}: keep the baseline."
    else:
        change = f"{number(best['difference'], signed=True)} ({_interval(best)})"
        text = f"{best['label']} is better than the baseline: {metric} {change}."
    for verdict, opening in (("better", "Also better"), ("worse", "Worse"), ("failed", "Failed")):
        labels = [arm["label"] for arm in others if arm["verdict"] == verdict and arm is not best]
        if labels:
            text += f" {opening}: {', '.join(labels)}."
    return text


def method(study: StudyJson) -> str:
    """How the arms were scored, as in "auroc (higher is better) over 5 seeds"."""
    way = "higher" if study["higher_is_better"] else "lower"
    text = f"{study['metric']} ({way} is better) over "
    text += "1 seed" if study["seeds"] == 1 else f"{study['seeds']} seeds"
    if study["folds"]:
        text += f" × {study['folds']} folds"
    if study["trivial"] is not None:
        text += f"; the trivial answer scores {number(study['trivial'])}"
    return text


def rows(study: StudyJson) -> list[list[str]]:
    """A header, then a row for each arm. The costs are those of one run."""
    device = "GPU" if any("gpu_seconds" in arm["cost"] for arm in study["arms"]) else "CPU"
    is_retuned = study["arms"][0]["lr_scale"] is not None
    header = ["arm", "train", "folds" if study["folds"] else "val", "spread"]
    header += ["difference", "95% interval", "verdict", f"{device} s", "steps", "parameters"]
    table = [[*header, "lr_scale"] if is_retuned else header]
    for arm in study["arms"]:
        row = [arm["label"], number(arm["train"]), number(arm["mean"]), _spread(arm)]
        if arm["change"]:
            row += [number(arm["difference"], signed=True), _interval(arm)]
        else:
            row += ["", ""]
        cost = arm["cost"]
        row += [arm["verdict"] or "", count(cost.get(f"{device.lower()}_seconds"), 1)]
        row += [count(cost.get("steps")), count(cost.get("parameters"))]
        if is_retuned:
            row.append(brief(arm["lr_scale"]))
        table.append(row)
    return table


def text(study: StudyJson) -> str:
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


def render(study: StudyJson, histories: Sequence[Sequence[History]]) -> str:
    """The page. `histories` has the histories of each arm's runs."""
    search = None
    if "trials" in study:
        search = {
            "luck": tune.luck(study),
            "flags": tune.flags(study),
            "rows": tune.rows(study),
            "plots": tune.plots(study),
        }
    return page.render(
        "study.html",
        study=study,
        conclusion=conclusion(study),
        method=method(study),
        rows=rows(study),
        plots=_plots(study, histories),
        search=search,
        final=_final(study) if study["final"] else None,
    )


def sweeps(study: StudyJson) -> dict[str, dict[float, ArmJson]]:
    """For each numeric key with enough values to draw: the arms that change it alone, by value.

    For `data.fraction`, the value is the number of training rows.
    """
    found = {}
    for key, unchanged in study["baseline"].items():
        points = {}
        for arm in _distinct(study):
            value = arm["change"].get(key, unchanged)
            if arm["change"].keys() <= {key} and type(value) in (int, float):
                points[arm["train_rows"] if key == FRACTION else value] = arm
        if len(points) >= (2 if key == FRACTION else 3):  # two points are in the table already
            found[key] = dict(sorted(points.items()))
    return found


def sweep_titles(metric: str, key: str) -> tuple[str, str]:
    """The title of a key's plot, and the label of its x axis."""
    if key == FRACTION:
        return f"Learning curve: {metric}", "training rows"
    return f"{metric} by {key}", key


def _distinct(study: StudyJson) -> list[ArmJson]:
    """The arms that have a score, without those that share an earlier arm's runs."""
    by_first_run: dict[str, ArmJson] = {}
    for arm in study["arms"]:
        if arm["mean"] is not None:
            by_first_run.setdefault(arm["runs"][0], arm)
    return list(by_first_run.values())


def _plots(study: StudyJson, histories: Sequence[Sequence[History]]) -> list[Markup]:
    arms = _distinct(study)
    size = (4.6, max(3.1, 1 + 0.3 * len(arms)))  # inches
    drawn = []
    compared = [arm for arm in arms if arm["difference"] is not None]
    if compared:
        drawn.append(plot(partial(_differences, study, compared), size, fit=True))
    drawn.append(plot(partial(_scores, study, arms), size, fit=True))
    drawn += [plot(partial(_sweep, study, key, points)) for key, points in sweeps(study).items()]
    curves = [(arm["label"], histories[study["arms"].index(arm)]) for arm in arms]
    overlays = [overlay(name, curves) for name in dict.fromkeys([study["metric"], "loss"])]
    return drawn + [each for each in overlays if each]


def _final(study: StudyJson) -> str:
    return terminal.command("final", Path(study["final"]))


def _spread(arm: ArmJson) -> str:
    return number(arm["spread"], signed=True).removeprefix("+")  # in the decimals of a difference


def _interval(arm: ArmJson) -> str:
    return " to ".join(number(bound, signed=True) for bound in arm["interval"] or [None])


def _differences(study: StudyJson, arms: list[ArmJson], axes: Axes) -> None:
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


def _scores(study: StudyJson, arms: list[ArmJson], axes: Axes) -> None:
    for place, arm in enumerate(arms):
        hide = "_" if place else ""  # matplotlib leaves such a label out of the legend
        if arm["train"] is not None:
            axes.plot([arm["train"], arm["mean"]], [place] * 2, color="#dddddd", zorder=0)
            axes.plot(arm["train"], place, "s", color=COLOURS[0], label=f"{hide}train")
        seeds, places = arm["scores"], [place] * len(arm["scores"])
        axes.plot(seeds, places, "|", color=COLOURS[1], markersize=10, label=f"{hide}a seed")
        axes.plot(arm["mean"], place, "o", color=COLOURS[1], label=f"{hide}held out")
    name_rows(axes, [arm["label"] for arm in arms])
    axes.set(title="Scores and their gap", xlabel=study["metric"])
    axes.figure.legend(loc="outside lower right", ncols=3, handletextpad=0, columnspacing=1)


def _sweep(study: StudyJson, key: str, points: dict[float, ArmJson], axes: Axes) -> None:
    values, arms, baseline = list(points), list(points.values()), study["arms"][0]
    # Values such as 0, 0.001 and 1 are spaced evenly. Numbers of rows keep a log scale.
    places = values if key == FRACTION else list(range(len(values)))
    if all(arm["train"] is not None for arm in arms):
        axes.plot(places, [arm["train"] for arm in arms], "s-", color=COLOURS[0], label="train")
    means, spreads = [arm["mean"] for arm in arms], [arm["spread"] or 0 for arm in arms]
    axes.errorbar(places, means, spreads, fmt="o-", color=COLOURS[1], label="held out, ± spread")
    if baseline in arms:
        axes.axvline(places[arms.index(baseline)], color=GREY, linestyle=":", label="baseline")
    if key == FRACTION:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(places, [f"{v:,}" if isinstance(v, int) else f"{v:g}" for v in values])
    title, x_label = sweep_titles(study["metric"], key)
    axes.set(title=title, xlabel=x_label)
    axes.legend()
