"""What `evaluate` found, for the terminal and as a page."""

from functools import partial
from typing import Any

from heldout.reports import page, terminal
from heldout.reports.numbers import number, span
from heldout_callbacks import Finding


def text(found: dict[str, Any]) -> str:
    lines = [
        headline(found),
        terminal.table(rows(found)),
        terminal.classes_line(found["classes"]),
        " ",
    ]
    for cause in found["causes"]:
        lines += [
            f"{cause['cause']}: {effect(cause)}".rstrip(": "),
            f"  {cause['evidence']}",
            f"  next: {cause['next']}",
        ]
    lines += [no_cause(found), *(str(Finding(**finding)) for finding in found["findings"])]
    return "\n".join(
        line.rstrip() for line in [*lines, f"Page: {found['folder']}/report.html"] if line
    )


def render(found: dict[str, Any]) -> str:
    from heldout.reports.plots import plot

    return page.render(
        "evaluation.html",
        found=found,
        headline=headline(found),
        scores=rows(found),
        classes=terminal.classes_line(found["classes"]),
        effects=[effect(cause) for cause in found["causes"]],
        no_cause=no_cause(found),
        plots=[plot(partial(_intervals, found), (4.6, 1.7), fit=True)],
    )


def score_sets(found: dict[str, Any]) -> dict[str, tuple[dict, dict]]:
    """The scores and intervals of `val`, `expected` and, with labels, `new`."""
    sets = {key: (found[key], found[f"{key}_intervals"]) for key in ("val", "expected")}
    return sets | ({"new": (found["scores"], found["intervals"])} if found["scores"] else {})


def headline(found: dict[str, Any]) -> str:
    name, where = found["metric"], f"On {found['rows']:,} new rows"
    was = f"validation's {number(found['val'][name])}"
    if found["scores"] is None:
        expected = number(found["expected"][name])
        return f"{where} without labels, expect {name} {expected}, against {was}."
    verdict = found["changes"][name]["verdict"]
    how = "not clearly different from" if verdict == "unclear" else f"{verdict} than"
    return f"{where}, {name} is {number(found['scores'][name])}: {how} {was}."


def rows(found: dict[str, Any]) -> list[list[str]]:
    """A row for each score."""
    sets = score_sets(found)
    table = [["", *sets, *["change", ""] * bool(found["changes"])]]
    for name in found["val"]:
        cells = [f"{number(s.get(name))} {span(bounds.get(name))}" for s, bounds in sets.values()]
        if change := found["changes"].get(name):
            cells += [number(change["difference"], True), change["verdict"]]
        table.append([name, *cells])
    return table


def effect(cause: dict[str, Any]) -> str:
    if cause["change"] is None:
        return ""
    moved = f"{cause['metric']} {number(cause['change'], True)}"
    return moved if cause["share"] is None else f"{cause['share']:.0%} of the drop ({moved})"


def no_cause(found: dict[str, Any]) -> str:
    if found["causes"]:
        return ""
    if any(change["verdict"] == "worse" for change in found["changes"].values()):
        return "No change in the columns, the classes or the rule is both sure and large."
    return f"No change that matters was found{' in the inputs' * (found['scores'] is None)}."


def _intervals(found: dict[str, Any], axes: Any) -> None:
    from heldout.reports.plots import name_rows

    name = found["metric"]
    for place, (scores, bounds) in enumerate(score_sets(found).values()):
        axes.plot(bounds.get(name, []), [place] * len(bounds.get(name, [])), color=f"C{place}")
        axes.plot([scores[name]], [place], "o", color=f"C{place}")
    name_rows(axes, list(score_sets(found)))
    axes.set(title=f"{name}, with its 95% interval")
