"""`heldout evaluate`: score a run on new rows, and say why it does worse there."""

import dataclasses
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from heldout.analysis.evaluate.measure import measure
from heldout.data.read.frames import is_in_memory
from heldout.errors import UserError
from heldout.files import Place, write_text
from heldout.reports import evaluation as report
from heldout.runs import tracking
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.store.folder import Run


@dataclass(frozen=True)
class Evaluated:
    """What `evaluate` found. `print` it, or read its fields, which are the keys of its JSON.

    Example:
        >>> [cause["cause"] for cause in heldout.evaluate("runs/churn", "june.csv").causes]
        ['broken_input']
    """

    rows: int  # those that were scored, or without labels those that were used
    scores: dict[str, float] | None  # None without labels
    intervals: dict[str, list[float]]  # of `scores`, or without labels of `expected`
    expected: dict[str, float] | None  # from the inputs alone; None where no estimate can be made
    causes: list[dict[str, Any]]  # the most harmful first
    findings: list[dict[str, str]]
    expected_intervals: dict[str, list[float]]
    val: dict[str, float]
    val_intervals: dict[str, list[float]]
    changes: dict[str, dict[str, Any]]  # from validation: `difference`, `interval`, `verdict`
    metric: str
    classes: dict[str, int]
    left_out: dict[str, int]  # the run's own rows, by split
    parts: list[dict[str, Any]]  # `name`, `rows`, `scores` and `intervals` of some of the rows
    pretrained: dict[str, Any] | None  # a language model's `scores` and `intervals` before tuning
    shifts: list[dict[str, Any]]  # the columns that have moved, each with its `histogram`
    moved_on: list[str]  # dates, counters and ids whose new values were not counted as a change
    run: str
    source: str
    folder: str

    def to_json(self) -> dict[str, Any]:
        """The fields as plain values. An undefined score is None, since JSON has no NaN."""
        return json.loads(json.dumps(dataclasses.asdict(self)), parse_constant=lambda _: None)

    def __str__(self) -> str:
        return report.text(self.to_json())


def evaluate(path: Place, source: Any, out: Place | None = None) -> Evaluated:
    """Compare a run's scores on `source`, a path or a table in memory, with its validation."""
    run, name = Run.open(path), "a table in memory" if is_in_memory(source) else str(source)
    if out and Path(out, "report.html").exists() and not Path(out, "evaluation.json").exists():
        raise UserError(f"{out} holds another report.\n  Name a new folder with --out.")
    with no_chatter():
        found = measure(run, source)
    folder = Run.create(Path(out) if out else None, run.path / "evaluations", Path(name).stem).path
    result = Evaluated(**found, run=str(run), source=name, folder=str(folder))
    plain = result.to_json()
    write_text(folder / "evaluation.json", json.dumps(plain, indent=2, ensure_ascii=False) + "\n")
    write_text(folder / "report.html", report.render(plain))
    _track(run, folder, plain)
    return result


def _track(run: Run, folder: Path, found: dict[str, Any]) -> None:
    """Log to a W&B run in the same group. Only numbers and ids go: evidence may quote the data."""
    earlier = run.summary["wandb"]
    if not earlier:
        return
    flat = {"rows": found["rows"], "causes": [cause["cause"] for cause in found["causes"]]}
    for key, (scores, bounds) in report.score_sets(found).items():
        for name, score in scores.items():
            flat[f"{key}/{name}"] = score
            if name in bounds:
                flat[f"{key}/{name}_low"], flat[f"{key}/{name}_high"] = bounds[name]
    settings = tracking.named(run.recipe, run.path)
    name = f"{settings.name}/{folder.name}"
    settings = replace(settings, project=earlier["project"], job_type="evaluate", name=name)
    with (
        tracking.tracked(settings, run.root, {"run": earlier["id"]}) as logged,
        tracking.harmless(),
    ):
        logged.summary.update(flat)
