"""A saved view or Report, as wandb-workspaces reads it back."""

import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws


def described(panel):
    if isinstance(panel, wr.ParallelCoordinatesPlot):
        keys = [column.metric for column in panel.columns]
    elif isinstance(panel, wr.ScatterPlot):
        keys = [panel.x, panel.y]
    elif isinstance(panel, wr.CustomChart):
        keys = [panel.query["summaryTable"]["tableKey"]]
    elif isinstance(panel, wr.WeavePanelSummaryTable):
        keys = [panel.table_name]
    else:
        keys = getattr(panel, "y", getattr(panel, "metrics", []))
    return [type(panel).__name__, *(getattr(key, "name", key) for key in keys)]


def grid(runs, panels):
    groupby = [getattr(key, "name", key) for key in runs.groupby]
    return {"filters": runs.filters, "groupby": groupby, "panels": list(map(described, panels))}


def read_report(url):
    blocks = wr.Report.from_url(url).blocks
    grids = [block for block in blocks if isinstance(block, wr.PanelGrid)]
    return {
        "text": [block.text for block in blocks if isinstance(block, wr.P)],
        "grids": [grid(each.runsets[0], each.panels) for each in grids],
    }


def read_view(url):
    view = ws.Workspace.from_url(url)
    panels = [panel for section in view.sections for panel in section.panels]
    return grid(view.runset_settings, panels) | {"columns": view.runset_settings.pinned_columns}
