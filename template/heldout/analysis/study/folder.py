"""A study's folder: study.json, report.html, and a folder of runs for each arm."""

import dataclasses
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from heldout import recipe as recipes
from heldout.analysis.study.arms import arm_key, differences
from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.files import Place, write_text
from heldout.migrations.studies import upgrade
from heldout.reports.labels import as_typed
from heldout.runs.store.folder import Run

if TYPE_CHECKING:
    from heldout.analysis.study.setup import StudySetup

RECORD = "study.json"
FORMAT = 3
NAME_LENGTH = 80  # of an arm's folder
GROUP_LENGTH = 100  # before the time stamp. W&B allows a group 128 characters.


@dataclass
class StudyFolder:
    """`record` is study.json: the `request`, a hash of the `data`, and each arm's folder."""

    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, path: Place) -> Self:
        file = Path(path) / RECORD
        try:
            folder = cls(Path(path), json.loads(file.read_bytes()))
        except ValueError as error:
            raise UserError(f"{file} is damaged: {error}.\n  Restore it from a copy.") from None
        if folder.record["format"] > FORMAT:
            raise UserError(f"{file} was written by a newer heldout.\n  Upgrade to open it.")
        if folder.record["format"] < FORMAT:
            folder.record = upgrade(folder.record, folder.path)
        return folder

    @classmethod
    def claim(cls, out: Path | None, setup: "StudySetup", request: dict[str, Any]) -> Self:
        """The folder for this `request`.

        That is `out` if given, else the one in which the same request was interrupted, else a new
        one under runs/. A folder that holds other work is refused.
        """
        request = request | {"recipe": recipes.to_tree(setup.baseline)}
        request = json.loads(json.dumps(request, default=str))  # as it will be read back
        parent = Path(os.path.relpath(setup.root / "runs"))
        record = {"format": FORMAT, "status": "interrupted", "request": request}
        record["data"] = setup.fingerprint
        if out is None:
            out = next(
                (each.path for each in cls._all(parent) if each._awaits(record, setup)), None
            )
        if out is not None and (out / RECORD).exists():
            earlier = cls.open(out)
            problem = earlier._conflict(record, setup)
            if problem:
                raise UserError(f"{out} holds {problem}name a new folder with --out.")
            return cls(out, earlier.record | record)
        if out is not None and (out.is_file() or any(out.glob("[!.]*"))):
            raise UserError(f"{out} is not empty, and holds no study.\n  Name another with --out.")
        path = Run.create(out, parent, f"{setup.baseline.name}-{request['verb']}").path
        stamped = f"{path.resolve().name[:GROUP_LENGTH]}-{time.strftime('%Y%m%d-%H%M%S')}"
        return cls(path, record | {"group": stamped if out else path.name, "arms": {}})

    @classmethod
    def _all(cls, parent: Path) -> list[Self]:
        found = []
        for file in sorted(parent.glob(f"*/{RECORD}"), reverse=True):
            try:
                found.append(cls.open(file.parent))
            except UserError:
                continue  # damaged or newer, and so not the one to continue
        return found

    @property
    def recipe(self) -> Recipe:
        """The baseline. If the project has moved, its data has moved along."""
        tree = self.record["request"]["recipe"]
        classes.refuse_code_in(self.path, tree)
        recipe = recipes.from_tree(tree)
        runs = self.runs("baseline") or self.runs("trials/*")
        if runs:
            source = runs[0].relocated({}).data.source
            recipe.data = dataclasses.replace(recipe.data, source=source)
        return recipe

    def arm(self, difference: dict[str, Any], name: str) -> Path:
        """The folder of the arm with this `difference` from the baseline. A new one gets `name`."""
        key, known = arm_key(difference), self.record["arms"]
        if key not in known:
            taken = {other.casefold() for other in known.values()}
            known[key] = f"{name}-{key[:6]}" if name.casefold() in taken else name
        return self.path / known[key]

    def save(self, **entries: Any) -> None:
        self.record |= entries
        text = json.dumps(self.record, indent=2, ensure_ascii=False, default=str)
        write_text(self.path / RECORD, text + "\n")

    def runs(self, arm: str) -> list[Run]:
        """The runs in the arm's folder. `arm` may be a glob pattern."""
        files = self.path.glob(f"{arm}/seed-*/summary.json")
        return [Run(file.parent) for file in sorted(files)]

    def _awaits(self, record: dict[str, Any], setup: "StudySetup") -> bool:
        """Whether this study was interrupted in the very request that `record` holds."""
        now, then = ({**each["request"], "recipe": None} for each in (record, self.record))
        unfinished = self.record["status"] == "interrupted"
        return unfinished and then == now and not self._conflict(record, setup)

    def _conflict(self, record: dict[str, Any], setup: "StudySetup") -> str | None:
        """Why this folder cannot take that request, as the middle of an error message."""
        now, then = record["request"], self.record["request"]
        if now["verb"] != then["verb"]:
            return f"the runs of `heldout {then['verb']}`.\n  Use that, or "
        # Read as recipes, both have today's keys. The hash of the data stands for its path.
        changed = differences(*(recipes.from_tree(each["recipe"]) for each in (then, now)))
        keys = [key for key in changed if not key.startswith("data.source")]
        if keys:
            flags = " ".join(f"--{key}={as_typed(changed[key])}" for key in keys)
            return f"a study with another {keys[0]}.\n  Give {flags}, or "
        # Another release may hash the same table differently, so a run's own rows are checked too.
        runs = self.runs("baseline")[:1]
        if record["data"] != self.record["data"] and not any(map(setup.has_the_rows_of, runs)):
            return "a study of data that has since changed.\n  Restore the data, or "
        for key in ("search", "folds", "metric") if now["verb"] == "tune" else ():
            if now[key] != then[key]:
                return f"a search with another --{key}: {as_typed(then[key])}.\n  Give that, or "
        return None


def folder_name(label: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", label)[:NAME_LENGTH].strip("-.")
