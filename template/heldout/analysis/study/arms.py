"""From `--vary` to the recipes of a study's arms, refusing those that could not be compared."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from heldout import recipe as recipes
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.reports.labels import as_typed

Change = Mapping[str, Any]
Vary = str | Iterable[str] | Mapping[str, Any]

_SPLIT = ("target", "task", "group", "time", "split", "val_share", "test_share", "folds", "fold")
_DECIDE_THE_ROWS = (
    *(f"data.{key}" for key in (*_SPLIT, "id", "gap", "modality", "validation", "weight")),
    *(f"trainer.{key}" for key in ("limit_val_batches", "overfit_batches", "fast_dev_run")),
)
# These say how a run is named or where it is trained, and change no result.
INCIDENTAL = ("name", "wandb", "cluster", "search")


@dataclass(frozen=True)
class Plan:
    """An arm (the baseline with a change) before training. `change` holds the parsed values."""

    change: dict[str, Any]
    recipe: Recipe
    label: str


def changes_of(vary: Vary) -> list[Change]:
    """An arm for each value of each `KEY=V1,V2`, or of each key's list."""
    return [{key: value} for key, values in values_of(vary, "--vary") for value in values]


def values_of(given: Vary, flag: str) -> Iterator[tuple[str, Sequence[Any]]]:
    """Each key with its values, from a mapping or from `KEY=V1,V2` texts given with `flag`."""
    if isinstance(given, Mapping):
        for key, value in given.items():
            yield key, value if isinstance(value, list | tuple | range) else [value]
        return
    for text in [given] if isinstance(given, str) else given:
        key, _, values = text.removeprefix("--").partition("=")
        parts = split_values(values)
        if not key or not all(parts):
            raise UserError(
                f"{flag} {text} lacks a key or a value.\n  Write it as {flag} model.dropout=0,0.3"
            )
        yield key, parts


def plan(baseline: Recipe, change: Change, label: str | None = None) -> Plan:
    """The arm that makes this change. `StudySetup.plan` adds the checks that need the data."""
    if "seed" in change:
        raise UserError("every arm runs over the same seeds.\n  Set how many with --seeds.")
    recipe = recipes.changed(baseline, change)
    after = recipes.flat(recipe)
    typed = {key: after.get(key.replace(".init_args", ""), v) for key, v in change.items()}
    pairs = (f"{key}={as_typed(value)}" for key, value in typed.items())
    arm = Plan(typed, recipe, label or " ".join(pairs) or "baseline")
    if differences(recipe, baseline).keys() & _DECIDE_THE_ROWS:
        raise other_rows(arm)
    return arm


def differences(recipe: Recipe, other: Recipe) -> dict[str, Any]:
    """The values of `recipe` that `other` does not share, and that bear on the result."""
    ours, theirs = recipes.flat(recipe), recipes.flat(other)
    keys = sorted(key for key in ours | theirs if key.split(".")[0] not in INCIDENTAL)
    return {key: ours.get(key) for key in keys if ours.get(key) != theirs.get(key)}


def arm_key(difference: Mapping[str, Any]) -> str:
    """An arm's key in study.json: a hash of its `differences` from the baseline."""
    plain = {key: as_typed(value) for key, value in difference.items()}  # 0 is 0.0
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def other_rows(arm: Plan) -> UserError:
    return UserError(
        f"{arm.label} changes the evaluation rows or their targets, so its score would not compare "
        "with the baseline's.\n  Give it as a plain flag, in a study of its own."
    )


def split_values(values: str) -> list[str]:
    """Split the text at the commas outside brackets, so that a value may be a list."""
    parts, depth = [""], 0
    for piece in re.split(r"([,\[\]{}])", values):
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth -= 1
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts]
