"""A comparison of runs that are in W&B, saved there as a Report."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import wandb_workspaces.reports.v2 as wr

from heldout.analysis.compare.records import RunRecord
from heldout.reports import compare as report
from heldout.runs.wandb import panels, session
from heldout.runs.wandb.names import ARM
from heldout.runs.wandb.report import ReportSection, save_report


def save_comparison(
    project: str, comparison: dict[str, Any], records: Sequence[RunRecord], logged: Collection[str]
) -> str | None:
    """The Report's address, or None after a warning. `logged` has the keys of the runs' curves.

    Runs that do not compare are named in the text, and left off the charts.
    """
    metric = comparison["metric"]
    pairs = zip(records, comparison["runs"], strict=True)
    shown = [record for record, entry in pairs if entry["comparable"]]
    ids = [record.summary["wandb"]["id"] for record in shown]
    has_arms = all(record.summary[ARM] for record in shown)  # another program's runs have none
    by_arm = [*panels.curves(metric, logged), *panels.best_scores(metric)]
    each_run = [wr.RunComparer(diff_only=True), *panels.costs(metric)]
    if "data.fraction" in comparison["settings"]:
        each_run.append(panels.learning_curve(metric))
    keys = [key for key in comparison["settings"] if key != "seed"]
    if keys:
        spelt_with = "_" if f"val_{metric}" in logged else "/"
        each_run.append(panels.parallel_coordinates(keys, f"val{spelt_with}{metric}"))
    sections = [
        ReportSection("Curves and scores", ids, by_arm, by_arm=has_arms),
        ReportSection("Settings and cost", ids, each_run),
    ]
    title = f"{len(records)} runs compared on {time.strftime('%Y-%m-%d')}"
    text = [report.conclusion(comparison).replace("`", ""), *comparison["notes"]]
    text += report.looks_lines(comparison)
    return session.attempt("the report", lambda: save_report(project, title, text, sections))
