"""`heldout diagnose`: `collect` measures, `verdict` names the causes, and this writes them out."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.analysis.diagnose import wording
from heldout.analysis.diagnose.causes import CauseRow, Remedy
from heldout.analysis.diagnose.collect import EvidenceCollector
from heldout.analysis.diagnose.details import cause_table, details
from heldout.analysis.diagnose.verdict import judge
from heldout.analysis.study.folder import StudyFolder
from heldout.analysis.study.wandb_summary import publish_diagnosis
from heldout.config.schema import Recipe
from heldout.files import Place, write_text
from heldout.reports import diagnosis as report
from heldout.reports import terminal
from heldout.runs.store.folder import FORMAT


@dataclass(frozen=True)
class Diagnosis:
    """What `heldout.diagnose` returns.

    Args:
        causes: Each with its `cause`, `evidence` and `next` command, the strongest first. A healthy
            run has none. Evidence that begins with "Unsure" is not beyond chance.
        metric: The score in whose units the table's estimates are.
        table: For every cause, its `estimate`, `interval`, `share` of the shortfall and `remedy`.
        doubts: Where the evidence is not enough.
        untried: What could not be tried, and what to add so that it can.
        folder: Holds the page and the runs.

    Example:
        for each in heldout.diagnose("digits").causes:
            print(each["cause"], each["next"])
    """

    causes: list[dict[str, str]]
    metric: str
    table: list[dict[str, Any]]
    doubts: list[str]
    untried: list[str]
    folder: Path

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "folder": str(self.folder)}


def diagnose(
    recipe: Recipe, out: Place | None = None, workers: int | None = None, *, quiet: bool = False
) -> Diagnosis:
    """Into `out`, else where this diagnosis was interrupted, else a new folder under runs/.

    `workers` is the number of arms trained at once: by default, one for each core or GPU.
    """
    collector = EvidenceCollector(recipe, out, quiet, workers)
    with collector.runner as runner:
        evidence, folder = collector.collect(), runner.path
        verdict = judge(evidence)
        # The next commands name this file, and so need none of the flags again.
        saved = folder / f"{Path(recipe.name).name}.yaml"
        write_text(saved, recipes.to_yaml(recipe))
        causes = [
            {
                "cause": row.cause,
                "evidence": _evidence(row, verdict.rival_sentence),
                "next": _command(row.remedy, saved, collector.allow),
            }
            for row in verdict.causes
        ]
        table, metric = cause_table(evidence, verdict), evidence.scale.metric
        diagnosis = Diagnosis(causes, metric, table, verdict.doubts, evidence.untried, folder)
        text = json.dumps({"format": FORMAT, **diagnosis.to_json()}, indent=2, ensure_ascii=False)
        write_text(folder / "diagnosis.json", text + "\n")
        shown = diagnosis.to_json() | details(evidence, verdict)
        shown["next"] = causes[0]["next"] if causes else terminal.command("train", saved)
        write_text(folder / "report.html", report.render(shown))
    # The remedies may name columns, and no part of the data is sent to W&B.
    columns = ["cause", "estimate", "share", "low", "high"]
    rows = [
        [report.cause_label(shown, row), row["estimate"], row["share"]]
        + (row["interval"] or [None, None])
        for row in table
    ]
    conclusion = report.conclusion(shown)
    shown["url"] = publish_diagnosis(folder, conclusion, columns, rows, metric)
    if not quiet:
        terminal.say(report.text(shown))
    return diagnosis


def resume(folder: StudyFolder) -> Diagnosis:
    """Continue the diagnosis in this folder."""
    return diagnose(folder.recipe, folder.path)


def _evidence(row: CauseRow, rival_sentence: str | None) -> str:
    said = list(row.evidence) if row.is_sure else ["Unsure.", *row.evidence]
    if rival_sentence and row.cause in ("underfitting", "overfitting"):
        said.append(rival_sentence)
    return " ".join(said)


def _command(remedy: Remedy, recipe: Path, waived: list[str]) -> str:
    """The command that tries a remedy. A study tries it against the baseline."""
    settings = wording.settings(remedy.change)
    flags = [f"--{setting}" for setting in settings]
    if remedy.verb == "study" and "data.folds" not in remedy.change:
        flags = [word for setting in settings for word in ("--vary", setting)]
    if remedy.verb in ("study", "train", "tune"):
        flags += [f"--allow+={check}" for check in waived]
    return terminal.command(remedy.verb, recipe, flags)
