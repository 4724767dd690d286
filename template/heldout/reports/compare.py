"""A comparison in words and as a page, from what `Comparison.to_json` gives."""

from collections.abc import Sequence
from typing import Any

from heldout.reports import page, terminal
from heldout.reports.labels import as_typed, count, shortened
from heldout.reports.numbers import number
from heldout.reports.overlay import History, overlay

Comparison = dict[str, Any]
COLUMNS = 3  # of settings beside the scores; more get a table of their own


def conclusion(comparison: Comparison) -> str:
    metric, runs = comparison["metric"], comparison["runs"]
    apart = sum(not run["comparable"] for run in runs)
    if len(runs) == 1:
        return "There is only one run, and so nothing to compare it with."
    if comparison["best"] is None:
        if apart:
            return "These runs are not comparable, so none is named best."
        return f"None is named best: it is not clear whether a higher {metric} is better."
    best = next(run for run in runs if run["name"] == comparison["best"])
    among = f" of the {len(runs) - apart} runs that are comparable" * bool(apart)
    return (
        f"{best['name']} has the best validation {metric}{among}: {number(best['val'][metric])}. "
        "Single runs also differ by luck; `heldout study` tells whether a change helps."
    )


def looks_lines(comparison: Comparison) -> list[str]:
    return [
        f"{run['name']}: "
        + (terminal.looks_line(run) if run["looks"] else "Its looks are unknown.")
        for run in comparison["runs"]
        if "test" in run
    ]


def tables(comparison: Comparison) -> list[list[list[str]]]:
    """The scores, and the settings that differ. Each has a header, then a row for each run."""
    metric, runs, keys = comparison["metric"], comparison["runs"], comparison["settings"]
    tested = any("test" in run for run in runs)
    names = ["run", *(run["name"] for run in runs)]
    settings = [keys, *([_setting(run["settings"][key]) for key in keys] for run in runs)]
    header = ["train", f"val {metric}", "gap", *["test", "looks"] * tested]
    scores = [[*header, "epoch", "seconds", "steps", "parameters"]]
    for run in runs:
        cells = [
            number(run[split].get(metric), split == "gap") for split in ("train", "val", "gap")
        ]
        if tested:
            cells += [number(run.get("test", {}).get(metric)), count(run.get("looks"))]
        cost = run["cost"]
        cells += [count(run["best_epoch"]), count(cost.get("seconds"), 1)]
        scores.append([*cells, count(cost.get("steps")), count(cost.get("parameters"))])
    if len(keys) <= COLUMNS:
        return [[[n, *s, *c] for n, s, c in zip(names, settings, scores, strict=True)]]
    own = [[name, *cells] for name, cells in zip(names, settings, strict=True)]
    if len(keys) > len(runs):
        own = [["setting", *names[1:]], *map(list, zip(*settings, strict=True))]
    return [[[name, *cells] for name, cells in zip(names, scores, strict=True)], own]


def text(comparison: Comparison) -> str:
    lines = ["\n\n".join(map(terminal.table, tables(comparison))), *looks_lines(comparison)]
    lines += [f"Note: {note}" for note in comparison["notes"]]
    return "\n".join([*lines, conclusion(comparison), f"Page: {comparison['page']}"])


def render(comparison: Comparison, histories: Sequence[History]) -> str:
    pairs = zip(comparison["runs"], histories, strict=True)
    curves = [(run["name"], [history]) for run, history in pairs if history]
    drawn = [overlay(name, curves) for name in dict.fromkeys([comparison["metric"], "loss"])]
    return page.render(
        "compare.html",
        comparison=comparison,
        conclusion=conclusion(comparison).replace("`", ""),
        looks=looks_lines(comparison),
        tables=tables(comparison),
        plots=list(filter(None, drawn)),
        curves=len(curves),
    )


def _setting(value: Any) -> str:
    return "–" if value is None else shortened(as_typed(value))
