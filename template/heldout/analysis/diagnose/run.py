"""Why is it poor on new data? `gather` measures, and `reading` derives the causes from that."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.analysis.diagnose.details import details, doubts
from heldout.analysis.diagnose.gather import Gathering
from heldout.analysis.diagnose.reading import Cause, causes, keys_of
from heldout.analysis.study.folder import StudyFolder
from heldout.config.schema import Recipe
from heldout.files import Place, write_text
from heldout.reports import diagnosis as report
from heldout.reports import terminal
from heldout.runs.store.folder import FORMAT


@dataclass(frozen=True)
class Diagnosis:
    """What `heldout.diagnose` returns.

    Args:
        causes: each with its `cause`, `evidence` and `next` command, the strongest first.
        doubts: where the evidence is not enough.
        untried: what could not be tried, and what to add so that it can.
        folder: holds the page, the evidence and the runs.

    Example:
        for each in heldout.diagnose("digits").causes:
            print(each["cause"], each["next"])
    """

    causes: list[dict[str, str]]
    doubts: list[str]
    untried: list[str]
    folder: Path

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "folder": str(self.folder)}


def diagnose(recipe: Recipe, out: Place | None = None, *, quiet: bool = False) -> Diagnosis:
    """Into `out`, else where this diagnosis was interrupted, else a new folder under runs/."""
    gathering = Gathering(recipe, out, quiet)
    with gathering.runner as runner:
        evidence, folder = gathering.gather(), runner.path
        # The next commands name this file, and so need none of the flags again.
        saved = folder / f"{Path(recipe.name).name}.yaml"
        write_text(saved, recipes.to_yaml(recipe))
        found = [
            {
                "cause": each.cause,
                "evidence": " ".join(each.evidence),
                "next": _next(each, saved, gathering.allow),
            }
            for each in causes(evidence)
        ]
        diagnosis = Diagnosis(found, doubts(evidence), evidence["untried"], folder)
        text = json.dumps({"format": FORMAT, **diagnosis.to_json()}, indent=2, ensure_ascii=False)
        write_text(folder / "diagnosis.json", text + "\n")
        write_text(folder / "evidence.json", json.dumps(evidence))
        train = terminal.command("train", saved, [])
        shown = diagnosis.to_json() | details(evidence) | {"train": train}
        write_text(folder / "report.html", report.render(shown))
    if not quiet:
        terminal.say(report.text(shown))
    return diagnosis


def resume(folder: StudyFolder) -> Diagnosis:
    """Continue the diagnosis in this folder."""
    return diagnose(folder.recipe, folder.path)


def _next(cause: Cause, recipe: Path, waived: list[str]) -> str:
    keys, verb = keys_of(cause.change), cause.verb
    flags = [f"--{key}" for key in keys]
    if verb == "study" and "data.folds" not in cause.change:
        flags = [word for key in keys for word in ("--vary", key)]
    # A study will not compare the losses of modules that differ.
    flags += ["--metric=loss"] * (cause.by_loss and not any(k.startswith("module") for k in keys))
    allow = [f"--allow+={check}" for check in waived if verb in ("study", "train")]
    return terminal.command(verb, recipe, [*flags, *allow])
