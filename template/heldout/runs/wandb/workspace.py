"""Save one workspace view for each W&B project. It is never written again, so edits last."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb

from heldout.runs.wandb import session
from heldout.runs.wandb.names import ARM, NOT_COMPARED, STEP, interval_keys

NAME = "heldout"
MOST_LINES = 30  # on one chart. W&B's default of 10 would hide arms.


def save_once(tracker: Any, root: Path, metric: str, logged: Collection[str]) -> str | None:
    """Save the view unless the tracker's project has had one. Returns a new view's address.

    A file in the W&B folder spares later runs a request, and keeps simultaneous runs from saving a
    view each. Other machines learn of the view from the summary of the run that saved it.
    """
    project = f"{tracker.settings.base_url}/{tracker.entity}/{tracker.project}"
    folder = Path(os.environ.get("WANDB_DIR") or root) / "wandb"
    marker = folder / f"workspace-{hashlib.sha256(project.encode()).hexdigest()[:16]}.txt"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return None

    def find_or_save() -> tuple[str, bool]:
        url = _saved_elsewhere(tracker)
        return (url, False) if url else (_save(tracker, metric, logged), True)

    found = session.attempt("the workspace view", find_or_save)
    if found is None:
        marker.unlink()  # so that the next run tries again
        return None
    url, is_new = found
    marker.write_text(url + "\n", "utf-8")
    tracker.summary["workspace"] = url
    return url if is_new else None


def _saved_elsewhere(tracker: Any) -> str | None:
    path = f"{tracker.entity}/{tracker.project}"
    filters = {"summary_metrics.workspace": {"$exists": True}}
    with suppress(Exception):  # at worst, the project gets a second view
        for run in wandb.Api().runs(path, filters, per_page=1, lazy=False):
            return run.summary_metrics.get("workspace")
    return None


def _save(tracker: Any, metric: str, logged: Collection[str]) -> str:
    # These take a quarter of a second to import, and only a project's first run needs them.
    import wandb_workspaces.workspaces as ws

    from heldout.runs.wandb import panels

    sections = {
        "Curves and gap": panels.curves(metric, logged),
        "Best scores": panels.best_scores(metric),
        "Cost": panels.costs(metric),
        "Findings": panels.findings(),
    }
    columns = [f"val/{metric}", *interval_keys("val", metric), f"gap/{metric}"]
    columns += ["cost/seconds", "findings"]
    view = ws.Workspace(
        entity=tracker.entity,
        project=tracker.project,
        name=NAME,
        sections=[ws.Section(name, panels=own, is_open=True) for name, own in sections.items()],
        settings=ws.WorkspaceSettings(x_axis=STEP, max_runs=MOST_LINES),
        runset_settings=ws.RunsetSettings(
            filters=f"Metric('JobType') not in {NOT_COMPARED}",
            groupby=[ws.Config(ARM)],
            pinned_columns=[f"summary:{key}" for key in columns],
        ),
    )
    return view.save().url
