"""Save a W&B Report. Each is a new one, so none that a user has edited is overwritten."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import wandb_workspaces.reports.v2 as wr
from wandb_workspaces import expr

from heldout.runs.wandb.names import ARM

TITLE_LENGTH = 128  # W&B's limit
GRID_COLUMNS, PANEL_HEIGHT = 24, 9  # in the units of W&B's grid


@dataclass
class ReportSection:
    """Panels over the runs with these ids. `by_arm` averages the runs of each configuration."""

    heading: str
    run_ids: Sequence[str]
    panels: list[Any]
    by_arm: bool = False


def save_report(
    path: str, title: str, paragraphs: Sequence[str], sections: Sequence[ReportSection]
) -> str:
    """Save a report in the project `path`, which is ENTITY/PROJECT, and return its URL."""
    entity, project = path.split("/")
    blocks: list[Any] = [wr.P(text) for text in paragraphs]  # plain text, and not Markdown
    for section in sections:
        if section.run_ids and section.panels:
            blocks += [wr.H2(section.heading), _grid(section)]
    title = re.sub(r"[^\w .-]+", " ", title)[:TITLE_LENGTH].strip()  # it is part of the address
    return wr.Report(project, entity, title, blocks=blocks, width="fluid").save().url


def _grid(section: ReportSection) -> Any:
    across = min(2, len(section.panels))
    width = GRID_COLUMNS // across
    for place, panel in enumerate(section.panels):
        row, column = divmod(place, across)
        panel.layout = wr.Layout(column * width, row * PANEL_HEIGHT, width, PANEL_HEIGHT)
    # By id, because the library rewrites any = or < in a filter's values, such as an arm's label.
    chosen = expr.And(expr.Metric("ID").isin(list(section.run_ids)))
    groupby = [f"config.{ARM}"] if section.by_arm else []
    runs = wr.Runset(name=section.heading, filters=chosen, groupby=groupby)
    return wr.PanelGrid(runsets=[runs], panels=section.panels)
