"""A comparison in words and as a page, from what `Comparison.to_json` gives."""

from collections.abc import Mapping
from typing import Any

from heldout.reports import page, terminal
from heldout.reports.labels import brief, count, last_parts
from heldout.reports.numbers import number
from heldout.reports.overlay import History, by_setting, overlay

ComparisonJson = dict[str, Any]
Table = list[list[str]]
ROWS, COLUMNS = 20, 6  # of runs and settings in the terminal. The page has them all.
PLOTS = 12  # of a setting against the score, on the page


def conclusion(comparison: ComparisonJson) -> str:
    metric, runs = comparison["metric"], comparison["runs"]
    apart = sum(not run["comparable"] for run in runs)
    if len(runs) == 1:
        return "There is only one run, and so nothing to compare it with."
    if comparison["best"] is None:
        if apart:
            return "These runs are not comparable, so none is named best."
        return f"None is named best: it is not clear whether a higher {metric} is better."
    best = next(run for run in runs if run["name"] == comparison["best"])
    among = f" of the {len(runs) - apart} runs that are comparable" if apart else ""
    return (
        f"{best['name']} has the best validation {metric}{among}: {number(best['val'][metric])}. "
        "The best of several is partly luck; `heldout study` tells whether a change helps."
    )


def looks_lines(comparison: ComparisonJson) -> list[str]:
    return [
        f"{run['name']}: "
        + (terminal.looks_line(run) if run["looks"] else "Its looks are unknown.")
        for run in comparison["runs"]
        if "test" in run
    ]


def ranked(comparison: ComparisonJson) -> list[dict[str, Any]]:
    """The best first, and those that do not compare last."""
    metric, sign = comparison["metric"], {True: -1, False: 1, None: 0}

    def rank(run: dict[str, Any]) -> tuple[bool, float]:
        score = run["val"].get(metric) if run["comparable"] else None
        return score is None, sign[comparison["higher_is_better"]] * (score or 0)

    return sorted(comparison["runs"], key=rank)


def tables(comparison: ComparisonJson, runs: list[dict[str, Any]], keys: list[str]) -> list[Table]:
    """A table with a row for each run. Too many settings for it go into a second table."""
    metric, tested = comparison["metric"], any("test" in run for run in runs)
    beside = keys if len(keys) <= max(COLUMNS, len(runs)) else []
    header = [f"val {metric}", "95% interval", "train", "gap"]
    if tested:
        header += ["test", "looks"]
    rows = [["run", *header, *last_parts(beside), "epoch", "seconds", "parameters"]]
    for run in runs:
        bounds = " to ".join(map(number, run["intervals"].get(metric) or [None]))
        cells = [number(run["val"].get(metric)), bounds, number(run["train"].get(metric))]
        cells.append(number(run["gap"].get(metric), signed=True))
        if tested:
            cells += [number(run.get("test", {}).get(metric)), count(run.get("looks"))]
        cells += [*(brief(run["settings"][key]) for key in beside), count(run["best_epoch"])]
        cells += [count(run["cost"].get("seconds"), 1), count(run["cost"].get("parameters"))]
        rows.append([run["name"] if run["comparable"] else f"{run['name']} *", *cells])
    settings = [[key, *(brief(run["settings"][key]) for run in runs)] for key in keys]
    return [rows] if beside == keys else [rows, [["", *(run["name"] for run in runs)], *settings]]


def text(comparison: ComparisonJson) -> str:
    runs, keys = ranked(comparison), comparison["settings"]
    shown = keys if len(runs) < len(keys) else sorted(_most_varied(runs, keys)[:COLUMNS])
    lines = ["\n\n".join(map(terminal.table, tables(comparison, runs[:ROWS], shown)))]
    if len(runs) > ROWS or shown != keys:
        lines.append(f"The page has all {len(runs)} runs and {len(keys)} settings.")
    lines += [*looks_lines(comparison), *(f"Note: {note}" for note in comparison["notes"])]
    return "\n".join([*lines, conclusion(comparison), f"Page: {comparison['page']}"])


def render(comparison: ComparisonJson, histories: Mapping[str, History]) -> str:
    metric, runs = comparison["metric"], ranked(comparison)
    curves = [(name, [history]) for name, history in histories.items() if history]
    drawn = [overlay(name, curves) for name in dict.fromkeys([metric, "loss"])]
    scored = [run for run in runs if run["comparable"] and run["val"].get(metric) is not None]
    keys = _most_varied(scored, comparison["settings"]) if len(scored) > len(curves) else []
    for key in sorted(keys[:PLOTS]):
        pairs = [(run["settings"][key], run["val"][metric]) for run in scored]
        if len({brief(value) for value, _ in pairs}) > 1 and key != "seed":
            points = {"a run": pairs, "": [], "best": pairs[:1] if comparison["best"] else []}
            drawn.append(by_setting(key, metric, points, comparison["higher_is_better"]))
    return page.render(
        "compare.html",
        comparison=comparison,
        conclusion=conclusion(comparison).replace("`", ""),
        looks=looks_lines(comparison),
        tables=tables(comparison, runs, comparison["settings"]),
        plots=list(filter(None, drawn)),
        curves=len(curves),
    )


def _most_varied(runs: list[dict[str, Any]], keys: list[str]) -> list[str]:
    return sorted(keys, key=lambda key: -len({brief(run["settings"][key]) for run in runs}))
