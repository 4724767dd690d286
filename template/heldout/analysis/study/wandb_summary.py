"""The result of a study, a search or a diagnosis in W&B: one more run, and a Report.

The run holds the tables and charts, and has no score that could be taken for an arm's. Errors and
findings are not sent, since they may quote the data.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import wandb

from heldout.analysis.study.folder import StudyFolder
from heldout.analysis.study.results import Study
from heldout.reports import study as study_report
from heldout.runs import tracking
from heldout.runs.store.folder import Run
from heldout.runs.wandb import lineage, session
from heldout.runs.wandb.names import TRIAL
from heldout_callbacks.ledger import project_root

SCORES = ("train", "mean", "spread", "difference")
COSTS = ("seconds", "cpu_seconds", "gpu_seconds", "steps", "parameters")


@dataclass
class Contents:
    """What is sent. `paragraphs` start with the verdict, and `runs` are those of the arms."""

    metric: str
    paragraphs: list[str]
    runs: Sequence[Run]
    tables: dict[str, wandb.Table]
    charts: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    trials: Sequence[Run] = ()
    space: dict[str, str] = field(default_factory=dict)  # of a search


def publish_study(study: Study) -> str | None:
    """Send the study to W&B, and return its address if that is online. A failure only warns."""
    with session.harmless():
        return _publish(StudyFolder.open(study.folder), _study_contents(study))
    return None


def publish_diagnosis(
    folder: Path, verdict: str, columns: list[str], rows: list[list[Any]], metric: str
) -> str | None:
    """Send the diagnosis in `folder` as `publish_study` would. Its table must hold no data."""
    with session.harmless():
        opened = StudyFolder.open(folder)
        table = wandb.Table([*columns], rows, allow_mixed_types=True)
        contents = Contents(metric, [verdict], opened.runs("*"), {"diagnosis/causes": table})
        return _publish(opened, contents)
    return None


def _study_contents(study: Study) -> Contents:
    plain = study.to_json()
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
    contents = Contents(
        study.metric,
        [study_report.conclusion(plain), f"The score is {study_report.method(plain)}."],
        [run for arm in study.arms if not arm.error for run in arm.runs],
        {"study/arms": wandb.Table(["arm", *SCORES, "low", "high", "verdict", *COSTS], rows)},
        charts=_differences(study) | _sweeps(plain),
        config={"study": {"metric": study.metric, "seeds": study.seeds, "folds": study.folds}},
        summary={"study/score": study.winner.mean if study.winner else None},
    )
    trials = plain.get("trials")
    if trials:
        keys = ("number", "state", "score")
        rows = [[*(trial[key] for key in keys), *trial["change"].values()] for trial in trials]
        columns = [*keys, *trials[0]["change"]]
        contents.tables["study/trials"] = wandb.Table(columns, rows, allow_mixed_types=True)
        # Every trial has a run on the first fold, so those runs compare.
        contents.trials = [Run(Path(trial["runs"][0])) for trial in trials if trial["runs"]]
        contents.space = plain["search"]["space"]
    return contents


def _differences(study: Study) -> dict[str, Any]:
    """A chart with a horizontal line for each arm, from one end of its interval to the other."""
    labels, xs, ys = [], [], []
    for place, arm in enumerate(study.arms):
        if arm.interval:
            labels.append(f"{arm.label}: {arm.verdict}")
            xs.append([arm.interval[0], arm.difference, arm.interval[1]])
            ys.append([-place] * 3)
    if not labels:
        return {}
    title = "Differences from the baseline, with 95% intervals"
    return {"study/differences": wandb.plot.line_series(xs, ys, labels, title, study.metric)}


def _sweeps(study: dict[str, Any]) -> dict[str, Any]:
    """The scores against each numeric key. For `data.fraction` that is the learning curve."""
    charts = {}
    for key, points in study_report.sweeps(study).items():
        lines = {"held out": [arm["mean"] for arm in points.values()]}
        if all(arm["train"] is not None for arm in points.values()):
            lines["train"] = [arm["train"] for arm in points.values()]
        title, x_label = study_report.sweep_titles(study["metric"], key)
        name = "learning_curve" if key == "data.fraction" else "by_" + key.replace(".", "_")
        xs: Any = list(points)
        charts[f"study/{name}"] = wandb.plot.line_series(
            xs, list(lines.values()), list(lines), title, x_label
        )
    return charts


def _publish(folder: StudyFolder, contents: Contents) -> str | None:
    recipe, verb, root = folder.recipe, folder.record["request"]["verb"], project_root()
    group = recipe.wandb.group or folder.record["group"]
    settings = tracking.named(recipe, folder.path)
    settings = dataclasses.replace(settings, group=group, job_type=verb, name=verb)
    scored = [run for run in contents.runs if run.summary["val"]]
    with tracking.tracked(settings, root, contents.config, folder.record.get("wandb")) as tracker:
        folder.save(wandb=tracking.reference(tracker))
        if tracker.disabled or not scored:
            return None
        tracker.log(contents.tables | contents.charts)
        tracker.summary.update(contents.summary | {"conclusion": contents.paragraphs[0]})
        session.attempt("the split", lambda: lineage.use_split(tracker, scored[0].summary))
        if not session.is_online(tracker):
            return None
        tracking.offer_workspace(tracker, root, contents.metric, scored[0].history[-1])
        # A finished study that is only shown again keeps its report.
        about = [contents.paragraphs, _ids([*scored, *contents.trials])]
        if folder.record.get("report", {}).get("about") != about:
            url = session.attempt("the report", lambda: _save_report(tracker, contents, scored))
            if url is None:
                return tracker.url
            folder.save(report={"url": url, "about": about})
        return folder.record["report"]["url"]


def _save_report(tracker: Any, contents: Contents, runs: Sequence[Run]) -> str:
    from heldout.runs.wandb import panels
    from heldout.runs.wandb.report import ReportSection, save_report

    metric, ids = contents.metric, _ids(runs)
    results = [*map(panels.logged_table, contents.tables), *panels.logged_charts(contents.charts)]
    by_arm = [*panels.curves(metric, runs[0].history[-1]), *panels.best_scores(metric)]
    each_run = panels.costs(metric)
    fractions = {run.recipe.data.fraction for run in runs}
    if len(fractions) > 1 and "study/learning_curve" not in contents.charts:
        each_run.insert(0, panels.learning_curve(metric))
    on_log_scale = [key for key, text in contents.space.items() if text.startswith("log:")]
    search = panels.parallel_coordinates([*contents.space], f"{TRIAL}/val/{metric}", on_log_scale)
    sections = [
        ReportSection("The result", [tracker.id], results),
        ReportSection("Curves and scores by arm", ids, by_arm, by_arm=True),
        ReportSection("Each run", ids, each_run),
        ReportSection(
            "The trials, on rows set aside from training", _ids(contents.trials), [search]
        ),
    ]
    path = f"{tracker.entity}/{tracker.project}"
    return save_report(path, tracker.group, contents.paragraphs, sections)


def _ids(runs: Sequence[Run]) -> list[str]:
    references = (run.summary.get("wandb") for run in runs)
    return list(dict.fromkeys(reference["id"] for reference in references if reference))
