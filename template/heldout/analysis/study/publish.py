"""Show a finished study: its page, its table and plots in W&B, and a few lines of text."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from heldout import recipe as recipes
from heldout.analysis.study.folder import StudyFolder
from heldout.analysis.study.results import Study
from heldout.errors import UserError
from heldout.reports import study as report
from heldout.reports import terminal
from heldout.runs import tracking
from heldout.runs.folder import write_text
from heldout_callbacks.ledger import project_root

SCORES = ("train", "mean", "spread", "difference")
COSTS = ("seconds", "cpu_seconds", "gpu_seconds", "steps", "parameters")


def publish(study: Study) -> Study:
    if study.winner is None:
        raise UserError(f"every arm failed. The baseline: {study.arms[0].error}")
    plain = study.to_json()
    histories = [[] if arm.error else [run.history for run in arm.runs] for arm in study.arms]
    plots = report.plots(plain, histories)
    write_text(study.folder / "report.html", report.render(plain, list(plots.values())))
    url = None
    try:
        url = _log(study, plots)
    except Exception as error:  # an outage must not cost the results
        warnings.warn(f"W&B did not take the study's table: {str(error)[:200]}", stacklevel=2)
    terminal.say(f"W&B:  {url}\n" * bool(url) + report.text(plain))
    return study


def _log(study: Study, plots: Mapping[str, str]) -> str | None:
    """One more run in the study's group. It has no scores that could be taken for an arm's."""
    folder = StudyFolder.open(study.folder)
    recipe = recipes.from_tree(folder.record["request"]["recipe"])
    given, group = (
        tracking.named(recipe, study.folder),
        recipe.wandb.group or folder.record["group"],
    )
    settings = dataclasses.replace(given, group=group, job_type="study", name="study")
    config = {"study.metric": study.metric, "study.seeds": study.seeds, "study.folds": study.folds}
    earlier = folder.record.get("wandb", {}).get("id")
    with tracking.tracked(settings, project_root(), config, earlier) as tracker:
        if not tracker.disabled:
            tracker.log(_panels(study, plots))
            tracker.summary["conclusion"] = report.conclusion(study.to_json())
        reference = tracking.reference(tracker)
    folder.save(wandb=reference)
    return reference.get("url")


def _panels(study: Study, plots: Mapping[str, str]) -> dict[str, Any]:
    """Not the page itself: an error or a finding on it may quote the data."""
    import wandb

    rows = [
        [
            arm.label,
            *(getattr(arm, key) for key in SCORES),
            *(arm.interval or (None, None)),
            arm.verdict,
            *(arm.cost.get(key) for key in COSTS),
        ]
        for arm in study.arms
    ]
    table = wandb.Table(["arm", *SCORES, "low", "high", "verdict", *COSTS], rows)
    pictures = {f"study/{name}": wandb.Html(str(svg)) for name, svg in plots.items()}
    return {"study/arms": table, **pictures}
