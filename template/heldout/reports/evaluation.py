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


def headline(found: dict[str, Any]) -> str:
    name, where = found["metric"], f"On {found['rows']:,} new rows"
    was = number(found["val"][name])
    if found["scores"] is None:
        return f"{where} without labels, expect {name} {number(found['expected'][name])}. Validation had {was}."
    verdict = {"unclear": "not clearly different from"}.get(
        v := found["changes"][name]["verdict"], f"{v} than"
    )
    return f"{where}, {name} is {number(found['scores'][name])}: {verdict} validation's {was}."


def rows(found: dict[str, Any]) -> list[list[str]]:
    """A row for each score."""
    table = [["", *_sets(found), *["change"] * bool(found["changes"])]]
    for name in found["val"]:
        cells = [f"{number(s.get(name))} {span(b.get(name))}" for s, b in _sets(found).values()]
        if change := found["changes"].get(name):
            cells.append(f"{number(change['difference'], True)} {change['verdict']:7}")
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
        return "No cause found: no change in the columns, the classes or the rule is both sure and large enough to matter."
    return "Nothing that matters has changed" + (
        " in the inputs." if found["scores"] is None else "."
    )


def _sets(found: dict[str, Any]) -> dict[str, tuple[dict, dict]]:
    sets = {
        "validation": (found["val"], found["val_intervals"]),
        "expected": (found["expected"], found["expected_intervals"]),
    }
    return sets | ({"new rows": (found["scores"], found["intervals"])} if found["scores"] else {})


def _intervals(found: dict[str, Any], axes: Any) -> None:
    from heldout.reports.plots import name_rows

    name = found["metric"]
    for place, (scores, bounds) in enumerate(_sets(found).values()):
        axes.plot(bounds.get(name, []), [place] * len(bounds.get(name, [])), color=f"C{place}")
        axes.plot([scores[name]], [place], "o", color=f"C{place}")
    name_rows(axes, list(_sets(found)))
    axes.set(title=f"{name}, with its 95% interval")
