"""What `evaluate` found, for the terminal and as a page."""

from typing import Any

from heldout.reports import page, terminal
from heldout.reports.numbers import number, span
from heldout_callbacks.findings import Finding, listed

BAR_WIDTH = 20  # characters, for a bar that holds every row
VERDICTS = {"better": "better than", "worse": "worse than", "unclear": "not clearly different from"}


def text(found: dict[str, Any]) -> str:
    scores = [headline(found), terminal.table(rows(found)), terminal.classes_line(found["classes"])]
    paragraphs = [scores, [terminal.table(part_rows(found))]]
    histograms = {shift["column"]: shift for shift in found["shifts"]}
    for cause in found["causes"]:
        lines = [f"{cause['cause']}: {effect(cause)}".rstrip(": "), f"  {cause['evidence']}"]
        if cause["cause"] != "concept_shift" and cause["columns"]:
            lines += _bars(histograms.get(cause["columns"][0]))
        is_repeat = cause is not found["causes"][0] and cause["next"] == found["causes"][0]["next"]
        paragraphs.append([*lines, f"  next: {'as above' if is_repeat else cause['next']}"])
    findings = [str(Finding(**finding)) for finding in found["findings"]]
    where = f"Page: {found['folder']}/report.html"
    paragraphs.append([no_cause(found), moved_on(found), *findings, where])
    return "\n\n".join(filter(None, ("\n".join(filter(None, lines)) for lines in paragraphs)))


def render(found: dict[str, Any]) -> str:
    return page.render(
        "evaluation.html",
        found=found,
        headline=headline(found),
        scores=rows(found),
        part_scores=part_rows(found),
        classes=terminal.classes_line(found["classes"]),
        effects=[effect(cause) for cause in found["causes"]],
        no_cause=no_cause(found),
        moved_on=moved_on(found),
    )


def score_sets(found: dict[str, Any]) -> dict[str, tuple[dict, dict]]:
    """The scores and intervals of those of `val`, `expected`, `pretrained` and `new` that exist."""
    sets = {"val": (found["val"], found["val_intervals"])}
    if found["expected"]:
        sets["expected"] = found["expected"], found["expected_intervals"]
    if found["pretrained"]:
        sets["pretrained"] = found["pretrained"]["scores"], found["pretrained"]["intervals"]
    if found["scores"]:
        sets["new"] = found["scores"], found["intervals"]
    return sets


def headline(found: dict[str, Any]) -> str:
    name, where = found["metric"], f"On {found['rows']:,} new rows"
    was = f"validation's {number(found['val'][name])}"
    if found["scores"] is None:
        if found["expected"] is None:
            return f"{where} without labels, no estimate of {name} can be made."
        expected = number(found["expected"][name])
        return f"{where} without labels, expect {name} {expected}, against {was}."
    how = VERDICTS[found["changes"].get(name, {}).get("verdict", "unclear")]
    sentence = f"{where}, {name} is {number(found['scores'][name])}: {how} {was}."
    worse = [other for other, change in found["changes"].items() if change["verdict"] == "worse"]
    if worse and name not in worse:
        sentence += f" But it is clearly worse in {listed(worse)}."
    if found["pretrained"]:
        sentence += f" The pretrained model's is {number(found['pretrained']['scores'][name])}."
    return sentence


def rows(found: dict[str, Any]) -> list[list[str]]:
    """A header, then a row for each score."""
    sets = score_sets(found)
    table = [["", *sets, "change", ""] if found["changes"] else ["", *sets]]
    for name in found["val"]:
        cells = [_cell(scores, bounds, name) for scores, bounds in sets.values()]
        if name in found["changes"]:
            change = found["changes"][name]
            cells += [number(change["difference"], True), change["verdict"]]
        elif found["changes"]:
            cells += ["", ""]
        table.append([name, *cells])
    return table


def part_rows(found: dict[str, Any]) -> list[list[str]]:
    """The headline score of each part of the new rows. Empty if they were not divided."""
    name = found["metric"]
    table = [
        [part["name"], f"{part['rows']:,}", _cell(part["scores"], part["intervals"], name)]
        for part in found["parts"]
    ]
    return [["", "rows", name], *table] if table else []


def effect(cause: dict[str, Any]) -> str:
    if cause["change"] is None:
        return ""
    moved = f"{cause['metric']} {number(cause['change'], True)}"
    return moved if cause["share"] is None else f"{cause['share']:.0%} of the drop ({moved})"


def no_cause(found: dict[str, Any]) -> str:
    """What to say where no cause was found."""
    if found["causes"]:
        return ""
    worse = [name for name, change in found["changes"].items() if change["verdict"] == "worse"]
    if worse:
        return (
            f"No cause was found for the worse {listed(worse)}: no column, class or slice of the "
            "rows has changed both clearly and by much."
        )
    if found["scores"] is None:
        return "No change that matters was found in the inputs."
    return "No change that matters was found."


def moved_on(found: dict[str, Any]) -> str:
    names = listed(found["moved_on"])
    return f"New values of {names} were not counted as a change." if found["moved_on"] else ""


def _cell(scores: dict[str, Any], bounds: dict[str, list[float]], name: str) -> str:
    if scores.get(name) is None:
        return "undefined"
    return (
        f"{number(scores[name])} {span(bounds[name])}" if name in bounds else number(scores[name])
    )


def _bars(shift: dict[str, Any] | None) -> list[str]:
    """One column's histogram, as indented lines."""
    if not shift:
        return []

    def bar(share: float) -> str:
        return f"{share:4.0%} {'█' * round(share * BAR_WIDTH)}"

    table = [(shift["column"], "validation", "new")]
    table += [(repr(label)[1:-1], bar(was), bar(now)) for label, was, now in shift["histogram"]]
    first, second = (max(len(row[place]) for row in table) for place in (0, 1))
    return [f"    {label:{first}}  {was:{second}}  {now}".rstrip() for label, was, now in table]
