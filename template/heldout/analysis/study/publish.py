"""Show a finished study: its page, its table and plots in W&B, and a few lines of text."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from heldout.analysis.study.folder import StudyFolder
from heldout.analysis.study.results import Study
from heldout.errors import UserError
from heldout.files import write_text
from heldout.reports import study as report
from heldout.reports import terminal, tune
from heldout.runs import tracking
from heldout_callbacks.ledger import project_root

SCORES = ("train", "mean", "spread", "difference")
COSTS = ("seconds", "cpu_seconds", "gpu_seconds", "steps", "parameters")


def publish(study: Study) -> Study:
    if study.winner is None:
        raise UserError(f"every arm failed. The baseline: {study.arms[0].error}")
    plain = study.to_json()
    histories = [[] if arm.error else [run.history for run in arm.runs] for arm in study.arms]
    plots = report.plots(plain, histories)
    of_search = tune.plots(plain) if "trials" in plain else {}
    write_text(study.folder / "report.html", report.render(plain, plots, of_search))
    url = None
    try:
        url = _log(study, plots | of_search)
    except Exception as error:  # an outage must not cost the results
        warnings.warn(f"W&B did not take the study's table: {str(error)[:200]}", stacklevel=2)
    terminal.say(f"W&B:  {url}\n" * bool(url) + report.text(plain))
    return study


def _log(study: Study, plots: Mapping[str, str]) -> str | None:
    """One more run in the study's group. It has no scores that could be taken for an arm's."""
    folder = StudyFolder.open(study.folder)
    recipe, verb = folder.recipe, folder.record["request"]["verb"]
    given = tracking.named(recipe, study.folder)
    group = recipe.wandb.group or folder.record["group"]
    settings = dataclasses.replace(given, group=group, job_type=verb, name=verb)
    config = {"study": {"metric": study.metric, "seeds": study.seeds, "folds": study.folds}}
    with tracking.tracked(settings, project_root(), config, folder.record.get("wandb")) as tracker:
        if not tracker.disabled:
            tracker.log(_panels(study, plots))
            tracker.summary["conclusion"] = report.conclusion(study.to_json())
            tracker.summary["study/score"] = study.winner and study.winner.mean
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
    tables = {"study/arms": wandb.Table(["arm", *SCORES, "low", "high", "verdict", *COSTS], rows)}
    if trials := getattr(study, "trials", None):
        keys = ("number", "state", "score")
        rows = [[*(trial[key] for key in keys), *trial["change"].values()] for trial in trials]
        columns = [*keys, *trials[0]["change"]]
        tables["study/trials"] = wandb.Table(columns, rows, allow_mixed_types=True)
    pictures = {f"study/{name}": wandb.Html(str(svg)) for name, svg in plots.items()}
    return tables | pictures
