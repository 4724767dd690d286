"""`heldout compare`: how runs differ, and whether their scores compare. It imports no torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout.analysis.compare.records import RunRecord, from_folders
from heldout.analysis.study.arms import INCIDENTAL
from heldout.errors import UserError, unknown
from heldout.files import Place, write_text
from heldout.reports import compare as shown
from heldout.reports import terminal
from heldout_callbacks.findings import listed
from heldout_callbacks.ledger import project_root
from heldout_callbacks.selection.metric_names import direction

CURVES = 5  # the best runs, whose curves are drawn
TITLE_BYTES = 1000  # at the start of a page, within which its title lies
# Keys that are not shown as settings. `optimizers` is W&B's record of the optimizers as built.
NO_SETTINGS = (*INCIDENTAL, "optimizers")


@dataclass
class Comparison:
    """What `heldout.compare` returns.

    Example: `heldout.compare("runs").best["run"]` is the folder of the best run.
    """

    metric: str
    higher_is_better: bool | None
    settings: list[str]  # the keys that differ
    runs: list[dict[str, Any]]  # each is compared with the first
    notes: list[str]
    page: Path
    report: str | None = None  # the address of the W&B Report, if one was saved

    @property
    def best(self) -> dict[str, Any] | None:
        """The best of the runs that are comparable with the first. None unless there are two."""
        rivals = [r for r in self.runs if r["comparable"] and r["val"].get(self.metric) is not None]
        if len(rivals) < 2 or self.higher_is_better is None:
            return None
        return (max if self.higher_is_better else min)(rivals, key=lambda r: r["val"][self.metric])

    def to_json(self) -> dict[str, Any]:
        best = self.best
        return vars(self) | {
            "comparable": all(run["comparable"] for run in self.runs),
            "best": best["name"] if best else None,
            "page": str(self.page),
        }


def compare(
    runs: Sequence[Place],
    wandb: str | None = None,
    out: Place | None = None,
    metric: str | None = None,
    report: bool = False,
) -> Comparison:
    if report and not wandb:
        raise UserError(
            "--report saves a Report in W&B.\n  Name the project: --wandb ENTITY/PROJECT"
        )
    page = _page(out)
    if wandb:
        from heldout.analysis.compare.wandb_records import from_wandb

        records = from_wandb(wandb, [os.fspath(run) for run in runs])
    else:
        records = from_folders(runs)
    result = _compared(records, metric, page)
    plain = result.to_json()
    histories = {record.name: record.history for record in records}
    curves = {run["name"]: histories[run["name"]]() for run in shown.ranked(plain)[:CURVES]}
    write_text(page, shown.render(plain, curves))
    terminal.say(shown.text(plain))
    if wandb and report:
        from heldout.analysis.compare.wandb_report import save_comparison

        logged = {key for history in curves.values() for row in history for key in row}
        result.report = save_comparison(wandb, plain, records, logged)
        if result.report:
            terminal.say(f"W&B:  {result.report}")
    return result


def _page(out: Place | None) -> Path:
    """Where the page goes. It replaces an earlier comparison, and no other file."""
    page = Path(out or os.path.relpath(project_root() / "runs" / "compare.html"))
    if page.is_dir() or not (page.is_file() or page.suffix in (".html", ".htm")):
        page /= "compare.html"
    if page.is_file():
        with page.open("rb") as file:
            if not re.search(rb"<title>\d+ runs compared", file.read(TITLE_BYTES)):
                raise UserError(
                    f"{page} exists, and is not a comparison.\n  Name a new file with --out."
                )
    return page


def _compared(records: list[RunRecord], metric: str | None, page: Path) -> Comparison:
    first = next((record for record in records if record.scores("val")), records[0])
    logged = dict.fromkeys(name for record in records for name in record.scores("val"))
    if metric is not None and metric not in logged:
        raise unknown("validation score", metric, logged)
    metric = metric or _headline(first)
    keys = sorted({key for record in records for key in record.config})
    keys = [key for key in keys if key.split(".")[0] not in NO_SETTINGS]
    settings = [
        key for key in keys if any(r.config.get(key) != first.config.get(key) for r in records)
    ]
    notes: dict[str, list[str]] = {}
    runs = []
    for record in records:
        obstacle = _obstacle(record, first, metric)
        factors = _factors(record, first, settings)
        # A run that is not comparable gets only the note that says why.
        for note in [obstacle] if obstacle else _doubts(record, first, factors):
            notes.setdefault(note, []).append(record.name)
        runs.append(_entry(record, settings) | {"factors": factors, "comparable": not obstacle})
    lines = [f"{listed(names, 4)}: {note}" for note, names in notes.items()]
    return Comparison(metric, _higher_is_better(metric, first), settings, runs, lines, page)


def _headline(record: RunRecord) -> str:
    """The score that the user chose to monitor, else the task's own, else a usual one."""
    scores, monitored = record.scores("val"), _monitored(record)
    if record.config.get("stopping.monitor") and monitored in scores:
        return monitored
    if record.summary.get("metric"):
        return record.summary["metric"]
    usual = (name for name in ("auroc", "accuracy", "r2", "f1", "loss") if name in scores)
    return next(usual, next(iter(scores), "loss"))


def _monitored(record: RunRecord) -> str:
    return re.sub(r"^val[/_]", "", record.summary.get("monitor") or "")


def _higher_is_better(metric: str, record: RunRecord) -> bool | None:
    """The score's direction as the run monitored it, else by its name. None if that is unknown."""
    mode = None
    if _monitored(record) == metric:
        mode = record.summary.get("monitor_mode") or record.config.get("stopping.mode")
    mode = mode or direction(metric)
    return None if mode is None else mode == "max"


def _entry(record: RunRecord, settings: list[str]) -> dict[str, Any]:
    summary = record.summary
    entry = {
        "name": record.name,
        "run": record.place,
        "settings": {key: record.config.get(key) for key in settings},
        **{key: summary.get(key) for key in ("status", "best_epoch")},
        "intervals": summary.get("intervals", {}).get("val", {}),
        **{group: record.scores(group) for group in ("train", "val", "gap", "cost")},
    }
    if record.scores("test"):
        entry |= {"test": record.scores("test"), "looks": summary.get("looks")}
    return entry


def _obstacle(record: RunRecord, first: RunRecord, metric: str) -> str | None:
    """Why this run's score is not comparable with the first run's, or None if it is."""
    if not record.scores("val"):
        return f"not comparable, having no validation score ({record.summary.get('status')})."
    theirs, ours = (each.summary.get("metric") for each in (record, first))
    rows = [each.summary.get("val_fingerprint") for each in (record, first)]
    limits = [each.config.get("trainer.limit_val_batches") for each in (record, first)]
    reasons = []
    if all(rows) and rows[0] != rows[1]:
        reasons.append("other validation rows or targets")
    elif limits[0] != limits[1]:
        reasons.append("another share of the validation rows")
    if theirs and ours and theirs != ours:
        reasons.append(f"another metric ({theirs}, not {ours})")
    elif metric not in record.scores("val"):
        reasons.append(f"another metric (no {metric})")
    if not reasons:
        return None
    return f"not comparable with {first.name}, having {' and '.join(reasons)}."


def _factors(record: RunRecord, first: RunRecord, settings: list[str]) -> list[str]:
    """The keys that differ from `first`, except the seed and a swapped class's arguments."""
    keys = [k for k in settings if k != "seed" and record.config.get(k) != first.config.get(k)]
    swapped = tuple(key.removesuffix("class_path") for key in keys if key.endswith(".class_path"))
    return [key for key in keys if key.endswith(".class_path") or not key.startswith(swapped)]


def _doubts(record: RunRecord, first: RunRecord, factors: list[str]) -> list[str]:
    doubts = []
    if len(factors) > 1:
        doubts.append(
            f"more than one factor changed from {first.name}, so a difference cannot be put down "
            "to any one."
        )
    if record.summary.get("status") != "finished":
        doubts.append(f"not finished ({record.summary.get('status')}).")
    if record is not first and record.scores("val"):
        if not all(each.summary.get("val_fingerprint") for each in (record, first)):
            doubts.append(f"nothing shows whether the validation rows are those of {first.name}.")
        if any(key.startswith("module.") for key in factors):
            doubts.append(f"the module differs from {first.name}'s, so its loss may too.")
    return doubts
