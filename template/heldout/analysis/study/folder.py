"""A study's folder: study.json, report.html, and a folder of runs for each arm."""

import hashlib
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from heldout import recipe as recipes
from heldout.analysis.study.arms import Plan
from heldout.errors import UserError
from heldout.runs.folder import FORMAT, Run, check_format, write_text

RECORD = "study.json"


@dataclass
class StudyFolder:
    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        file = Path(path) / RECORD
        try:
            record = json.loads(file.read_bytes())
        except ValueError as error:
            raise UserError(f"{file} is damaged: {error}.\n  Restore it from a copy.") from None
        check_format(record, file)
        return cls(Path(path), record)

    @classmethod
    def claim(cls, out: Path | None, root: Path, request: dict[str, Any], data: str | None) -> Self:
        """`out`, else where this very study was interrupted, else a new folder under runs/."""
        request = json.loads(json.dumps(request, default=str))  # as it will be read back
        parent, name = Path(os.path.relpath(root / "runs")), f"{request['recipe']['name']}-study"
        record = {"format": FORMAT, "status": "interrupted", "request": request, "data": data}
        if out is None:
            out = next(
                (f.path for f in cls._all(parent) if record.items() <= f.record.items()), None
            )
        if out is not None and (out / RECORD).exists():
            earlier = cls.open(out)
            earlier._require_same(request, data)
            return cls(out, earlier.record | record)
        if out is not None and (out.is_file() or any(out.glob("[!.]*"))):
            raise UserError(f"{out} is not empty, and holds no study.\n  Name another with --out.")
        path = Run.create(out, parent, name).path
        stamped = f"{path.resolve().name[:100]}-{time.strftime('%Y%m%d-%H%M%S')}"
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

    def arm(self, plan: Plan) -> Path:
        """The folder of this arm's runs. Equal recipes get the same one, in any later call too."""
        tree = json.dumps(recipes.to_tree(plan.recipe), sort_keys=True, default=str)
        key, known = hashlib.sha256(tree.encode()).hexdigest()[:16], self.record["arms"]
        if key not in known:
            name = re.sub(r"[^\w.=+-]+", "-", plan.label)[:80].strip("-.")
            taken = {other.casefold() for other in known.values()}
            known[key] = f"{name}-{key[:6]}" if name.casefold() in taken else name
        return self.path / known[key]

    def save(self, **entries: Any) -> None:
        self.record |= entries
        text = json.dumps(self.record, indent=2, ensure_ascii=False, default=str)
        write_text(self.path / RECORD, text + "\n")

    def _require_same(self, request: dict[str, Any], data: str | None) -> None:
        now, then = (recipes.flatten(each["recipe"]) for each in (request, self.record["request"]))
        if keys := [key for key in then if key in now and now[key] != then[key]] or sorted(
            now.keys() ^ then.keys()
        ):
            problem = f"with another {keys[0]}"
        elif data != self.record["data"]:
            problem = "of data that has since changed"
        else:
            return
        raise UserError(f"{self.path} holds a study {problem}.\n  Name a new folder with --out.")
