"""study.json as earlier releases wrote it, upgraded on reading."""

from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.analysis.study.arms import arm_key, differences
from heldout.runs.store.folder import Run


def upgrade(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The record in today's format. `inherited` lists the runs that an earlier release trained."""
    if record["format"] == 1:
        request = record["request"] | {"verb": "study", "tune_lr": False}
        record = record | {"request": request, "arms": _arms_of_format_1(record, folder)}
    runs = sorted(file.parent for file in folder.glob("*/seed-*/summary.json"))
    return record | {"format": 3, "inherited": [run.relative_to(folder).as_posix() for run in runs]}


def _arms_of_format_1(record: dict[str, Any], folder: Path) -> dict[str, str]:
    """The folder of each arm (a variant of the recipe), keyed by its differences from the baseline.

    Format 1 keyed them by a hash of the whole recipe, which every new setting would change.
    """
    stored = {}
    for name in record["arms"].values():
        files = sorted((folder / name).glob("seed-*/summary.json"))
        if files:
            stored[name] = Run(files[0].parent).recipe
    baseline = stored.get("baseline") or recipes.from_tree(record["request"]["recipe"])
    baseline.data.fold = 0
    arms = {}
    for name, recipe in stored.items():
        recipe.seed, recipe.data.fold = baseline.seed, 0
        arms[arm_key(differences(recipe, baseline))] = name
    return arms
