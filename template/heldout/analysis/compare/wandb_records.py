"""Runs read back through W&B's public API."""

import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from heldout.analysis.compare.records import Record
from heldout.config.values import flatten
from heldout.errors import UserError, unknown
from heldout.runs.tracking import PATIENCE_SECONDS, PLAIN, logged_in

GROUPS = ("train", "val", "gap", "trivial", "test", "cost")
VERBS = ("study", "tune")  # the job types of the runs that hold a table, and train nothing


def from_wandb(project: str, chosen: Sequence[str] = ()) -> list[Record]:
    """The project's runs, oldest first; or those whose name, id or group is among `chosen`."""
    if not re.fullmatch(r"[^/]+/[^/]+", project):
        raise UserError(f"--wandb {project} is not ENTITY/PROJECT.\n  Both are in its address.")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if not logged_in():  # the client would prompt for a key, and wait for ever
        raise UserError("nobody is logged in to W&B.\n  Run `wandb login`, or name run folders.")
    try:
        pages = wandb.Api(timeout=PATIENCE_SECONDS).runs(project, order="+created_at", lazy=False)
        runs = [run for run in pages if getattr(run, "job_type", None) not in VERBS]
    except Exception as error:  # the client raises many kinds, and few are its own
        raise UserError(
            f"cannot read {project} from W&B: {_reason(error)}\n"
            "  Check the name, the network and `wandb login`."
        ) from None
    # A run knows only of the looks up to its own. Later ones on its split have counted on.
    looks: Counter[str] = Counter()
    for logged in (run.summary_metrics for run in runs):
        if (split := logged.get("val_fingerprint")) and _is_number(logged.get("looks")):
            looks[split] = max(looks[split], logged["looks"])
    runs = _picked(runs, chosen) if chosen else runs
    if not runs:
        raise UserError(f"{project} has no runs.\n  Upload offline ones with `wandb sync`.")
    names = Counter(run.name for run in runs)
    records = [_record(run, unique=names[run.name] == 1) for run in runs]
    for summary in (record.summary for record in records):
        summary["looks"] = looks.get(summary.get("val_fingerprint", ""), summary.get("looks"))
    return records


def _picked(runs: list[Any], chosen: Sequence[str]) -> list[Any]:
    picked: dict[str, Any] = {}
    for name in chosen:
        if not (found := {run.id: run for run in runs if name in (run.id, run.name, run.group)}):
            known = (each for run in runs for each in (run.group, run.name) if each)
            raise unknown("run or group", name, known)
        picked |= found
    return list(picked.values())


def _record(run: Any, unique: bool) -> Record:
    logged = run.summary_metrics
    summary = {"status": run.state} | {key: logged[key] for key in PLAIN if key in logged}
    for key, value in logged.items():
        group, name = re.match(r"([^/_]*)[/_]?(.*)", key, re.DOTALL).groups()  # type: ignore[union-attr]
        if isinstance(value, dict) and len(value) == 1:  # as in {"min": 0.3}
            [value] = value.values()
        if group in GROUPS and name and _is_number(value):
            summary.setdefault(group, {})[name] = value
    ends = {name: f"interval/val/{name}_" for name in summary.get("val", ())}
    bounds = {
        name: [logged.get(key + end) for end in ("low", "high")] for name, key in ends.items()
    }
    summary["intervals"] = {
        "val": {name: pair for name, pair in bounds.items() if None not in pair}
    }
    if "gap" not in summary:
        summary.pop("train", None)  # logged in train mode, so it does not compare
    name = run.name if unique and run.name else f"{run.name} ({run.id})"
    return Record(name, run.url, flatten(run.config), summary, lambda: _history(run))


def _history(run: Any) -> list[dict[str, float]]:
    rows: list[dict[str, float]] = []
    try:
        logged = run.history(pandas=False)
    except Exception as error:
        warnings.warn(f"W&B gave no curves: {_reason(error)}", stacklevel=2)
        return rows
    for row in logged:
        step = row.get("trainer/global_step", row.get("_step", len(rows)))
        rows.append({k: v for k, v in row.items() if _is_number(v)} | {"step": step})
    return rows


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _reason(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
