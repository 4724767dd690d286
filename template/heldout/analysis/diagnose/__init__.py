"""Why is it poor on new data? `gather` measures, and `reading` derives the causes from that."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.analysis.diagnose.details import details, doubts
from heldout.analysis.diagnose.gather import Gathering
from heldout.analysis.diagnose.reading import causes
from heldout.config.schema import Recipe
from heldout.reports import diagnosis as report
from heldout.reports import terminal
from heldout.runs.folder import FORMAT, Run, require_empty, write_text
from heldout.runs.signals import Interrupted
from heldout_callbacks.ledger import project_root


@dataclass(frozen=True)
class Diagnosis:
    causes: list[dict[str, str]]  # cause, evidence and next; strongest first
    doubts: list[str]  # where the evidence is not enough
    folder: Path

    def to_json(self) -> dict[str, Any]:
        return {"causes": self.causes, "doubts": self.doubts, "folder": str(self.folder)}


def diagnose(
    recipe: Recipe, out: str | os.PathLike[str] | None = None, *, quiet: bool = False
) -> Diagnosis:
    """Into the folder `out`, or into a new one under the project's runs/."""
    place = None if out is None else Path(out)
    if place:
        require_empty(place)
    gathering = Gathering(recipe, quiet)
    parent = Path(os.path.relpath(project_root() / "runs"))
    folder = Run.create(place, parent, f"{recipe.name}-diagnosis").path
    try:
        evidence = gathering.train(folder)
    except Interrupted:
        raise KeyboardInterrupt from None  # unlike a run or a study, it cannot be resumed
    # The next commands name this file, and so need none of the flags again.
    saved = folder / f"{Path(recipe.name).name}.yaml"
    write_text(saved, recipes.to_yaml(recipe))
    waived = [key for key in gathering.recipe.allow if key not in recipe.allow]
    found = []
    for each in causes(evidence):
        allow = [f"--allow+={key}" for key in waived] if each.verb == "study" else []
        command = report.command(each.verb, saved, [*each.flags, *allow])
        found.append({"cause": each.cause, "evidence": " ".join(each.evidence), "next": command})
    diagnosis = Diagnosis(found, doubts(evidence), folder)
    text = json.dumps({"format": FORMAT, **diagnosis.to_json()}, indent=2, ensure_ascii=False)
    write_text(folder / "diagnosis.json", text + "\n")
    shown = diagnosis.to_json() | details(evidence) | {"train": report.command("train", saved, [])}
    write_text(folder / "report.html", report.render(shown))
    if not quiet:
        terminal.say(report.text(shown))
    return diagnosis
