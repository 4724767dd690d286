"""`heldout diagnose`: `collect` measures, `verdict` names the causes, and this writes them out."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.analysis.diagnose import arms
from heldout.analysis.diagnose.causes import Remedy
from heldout.analysis.diagnose.collect import EvidenceCollector
from heldout.analysis.diagnose.samples import SPLITS
from heldout.analysis.diagnose.scores import Scores
from heldout.analysis.diagnose.verdict import Verdict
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
    """Diagnose into `out`, else the folder where it was interrupted, else a new one under runs/.

    `workers` is the number of runs trained at once: by default, one for each core or GPU.
    """
    collector = EvidenceCollector(recipe, out, quiet, workers)
    with collector.runner as runner:
        verdict, folder = Verdict(collector.collect()), runner.path
        # The next commands name this file, and so need none of the flags again.
        saved = folder / f"{Path(recipe.name).name}.yaml"
        write_text(saved, recipes.to_yaml(recipe))
        diagnosis, shown = describe(verdict, saved, collector.allow)
        text = json.dumps({"format": FORMAT, **diagnosis.to_json()}, indent=2, ensure_ascii=False)
        write_text(folder / "diagnosis.json", text + "\n")
        write_text(folder / "report.html", report.render(shown))
    # The remedies may name columns, and no part of the data is sent to W&B.
    columns = ["cause", "estimate", "share", "low", "high"]
    rows = [
        [report.cause_label(shown, row), row["estimate"], row["share"]]
        + (row["interval"] or [None, None])
        for row in diagnosis.table
    ]
    shown["url"] = publish_diagnosis(
        folder, report.conclusion(shown), columns, rows, diagnosis.metric
    )
    if not quiet:
        terminal.say(report.text(shown))
    return diagnosis


def resume(folder: StudyFolder) -> Diagnosis:
    """Continue the diagnosis in this folder."""
    return diagnose(folder.recipe, folder.path)


def describe(verdict: Verdict, recipe: Path, waived: list[str]) -> tuple[Diagnosis, report.Shown]:
    """The diagnosis, and all that its reports show, as plain values in the score's own units.

    Args:
        verdict: What was found.
        recipe: The file that the next commands name, in the diagnosis's folder.
        waived: The checks that had to be allowed for the baseline to train.
    """
    scores, rival, causes = verdict.scores, verdict.rival(), []
    evidence, scale = scores.evidence, scores.scale
    for cause, row in verdict.causes.items():
        said = row.evidence if row.is_sure else ["Unsure.", *row.evidence]
        if rival and cause in ("underfitting", "overfitting"):
            said = [*said, rival]
        command = _command(row.remedy, recipe, waived)
        causes.append({"cause": cause, "evidence": " ".join(said), "next": command})
    diagnosis = Diagnosis(
        causes, scale.metric, verdict.table(), verdict.doubts(), evidence.untried, recipe.parent
    )
    splits = [scores.skill(splits=[split]) for split in SPLITS if scores.trained]
    sizes = [name for name in (arms.HALF_ROWS, arms.BASELINE, arms.ALL_ROWS) if name in scores.arms]
    attempts = evidence.tiny_batch.attempts if evidence.tiny_batch else []
    return diagnosis, diagnosis.to_json() | {
        "name": evidence.name,
        "next": causes[0]["next"] if causes else terminal.command("train", recipe),
        "metric_name": scale.name,
        "decimals": scale.decimals,
        "trivial": scale.trivial,
        "perfect": scale.perfect,
        "shortfall": scores.shortfall() * scale.span,
        "is_sure": not causes or verdict.causes[causes[0]["cause"]].is_sure,
        "has_signal": scores.has_signal and "no_signal" not in verdict.causes,
        "rival": None if verdict.causes.keys() & {"underfitting", "overfitting"} else rival,
        "summary": _summary(scores),
        "held_out": scores.rows,
        "arms": [_arm(scores, name) for name in evidence.arms],
        "splits": [(scale.score(each.value), each.half_width() * scale.span) for each in splits],
        "learning": [_arm(scores, name) for name in sizes],
        "history": [row for row in evidence.history if "gap/loss" in row],
        "attempts": [asdict(attempt) for attempt in attempts],
        "findings": [asdict(leak.finding) for leak in evidence.findings],
    }


def _summary(scores: Scores) -> str:
    """A few sentences on the baseline, whatever the verdict."""
    scale, said = scores.scale, str(scores.evidence.tiny_batch or "")
    if scores.trained:
        train, reserved, val = (scores.shown(splits=[split]) for split in SPLITS)
        said += (
            f" The baseline's {scale.name} is {train} on training rows, {reserved} on rows "
            f"reserved from among them, and {val} on validation rows. That of "
            f"{scale.trivial_model} is {scale.shown(scale.trivial)}."
        )
    return said.lstrip()


def _arm(scores: Scores, name: str) -> dict[str, Any]:
    arm, scale, gain = scores.evidence.arms[name], scores.scale, scores.gain(name)
    return {
        "name": name,
        "keys": arms.settings(arm.change),
        "failed": not arm.skills,
        "rows": arm.rows,
        "train": scale.score(scores.fitted(name)),
        "score": scale.score(scores.skill(name).value),
        "gain": gain.value * scale.span,
        "half_width": gain.half_width() * scale.span,
        "helps": scores.helps(name),
        "cpu_seconds": arm.cpu_seconds,
    }


def _command(remedy: Remedy, recipe: Path, waived: list[str]) -> str:
    """The command that tries a remedy. A study tries it against the baseline."""
    settings = arms.settings(remedy.change)
    flags = [f"--{setting}" for setting in settings]
    if remedy.verb == "study" and "data.folds" not in remedy.change:
        flags = [word for setting in settings for word in ("--vary", setting)]
    if remedy.verb in ("study", "train", "tune"):
        flags += [f"--allow+={check}" for check in waived]
    return terminal.command(remedy.verb, recipe, flags)
