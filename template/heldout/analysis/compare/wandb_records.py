"""Runs read back through W&B's public API."""

import itertools
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from heldout.analysis.compare.records import RunRecord
from heldout.config.values import flatten
from heldout.errors import UserError, unknown
from heldout.runs.wandb import names, session

SUGGESTED_FROM = 100  # the latest runs, among which a misspelt name is looked for


def from_wandb(project: str, chosen: Sequence[str] = ()) -> list[RunRecord]:
    """The project's runs, or those whose name, id or group is among `chosen`.

    A study's baseline comes first, and otherwise the oldest. A trial must be named to be included.
    """
    if not re.fullmatch(r"[^/]+/[^/]+", project):
        raise UserError(f"--wandb {project} is not ENTITY/PROJECT.\n  Both are in its address.")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if not session.logged_in():  # the client would prompt for a key, and wait for ever
        raise UserError("nobody is logged in to W&B.\n  Run `wandb login`, or name run folders.")
    runs = _chosen(project, chosen) if chosen else _all(project)
    if not runs:
        raise UserError(f"{project} has no runs.\n  Upload offline ones with `wandb sync`.")
    name_counts = Counter(run.name for run in runs)
    records = [_record(run, has_unique_name=name_counts[run.name] == 1) for run in runs]
    _recount_looks(project, records)
    return records


def _query(project: str, filters: dict[str, Any] | None, latest: int | None = None) -> list[Any]:
    """The runs that pass the server's `filters`, oldest first. Or only the `latest` ones."""
    import wandb

    try:
        api = wandb.Api(timeout=session.PATIENCE_SECONDS)
        order = "-created_at" if latest else "+created_at"
        return list(itertools.islice(api.runs(project, filters, order, lazy=False), latest))
    except Exception as error:  # the client raises many kinds, and few are its own
        raise UserError(
            f"cannot read {project} from W&B: {session.reason(error)}\n"
            "  Check the name, the network and `wandb login`."
        ) from None


def _all(project: str) -> list[Any]:
    runs = _query(project, {"jobType": {"$nin": names.NOT_COMPARED}})
    return _baseline_first([run for run in runs if run.job_type not in names.NOT_COMPARED])


def _chosen(project: str, chosen: Sequence[str]) -> list[Any]:
    among = {"$in": list(chosen)}
    in_group = {"$and": [{"group": among}, {"jobType": {"$nin": names.NOT_COMPARED}}]}
    runs = _query(project, {"$or": [{"name": among}, {"display_name": among}, in_group]})
    picked: dict[str, Any] = {}
    for name in chosen:
        found = [
            run
            for run in runs
            if name in (run.id, run.name)
            or (name == run.group and run.job_type not in names.NOT_COMPARED)
        ]
        if not found:
            latest = _query(project, None, SUGGESTED_FROM)
            known = (each for run in latest for each in (run.group, run.name) if each)
            raise unknown("run or group", name, known)
        picked |= {run.id: run for run in _baseline_first(found)}
    return sorted(picked.values(), key=lambda run: run.job_type == names.TRIAL)


def _baseline_first(runs: list[Any]) -> list[Any]:
    """Put the oldest study's baseline first. Its workers race, so it may not be the oldest run."""
    baselines = [run for run in runs if run.job_type == names.BASELINE]
    if not baselines:
        return runs
    of_oldest_study = (run for run in baselines if run.group == baselines[0].group)
    first = min(of_oldest_study, key=lambda run: run.name)
    return [first, *(run for run in runs if run is not first)]


def _recount_looks(project: str, records: Sequence[RunRecord]) -> None:
    """Update `looks`, how often a test set was scored, from later runs on the same split."""
    tested = [record.summary for record in records if record.scores("test")]
    tested = [summary for summary in tested if summary.get("val_fingerprint")]
    if not tested:
        return
    filters = {
        "summary_metrics.val_fingerprint": {"$in": [each["val_fingerprint"] for each in tested]},
        "summary_metrics.looks": {"$gt": 0},
    }
    for other in (run.summary_metrics for run in _query(project, filters)):
        for summary in tested:
            is_same_split = other.get("val_fingerprint") == summary["val_fingerprint"]
            if is_same_split and _is_number(other.get("looks")):
                summary["looks"] = max(summary.get("looks") or 0, other["looks"])


def _record(run: Any, has_unique_name: bool) -> RunRecord:
    summary = _summary(_as_usual(run, run.summary_metrics))
    summary = {"status": run.state, **summary, "wandb": {"id": run.id}}
    config = flatten(run.config)
    summary[names.ARM] = config.pop(names.ARM, None)
    name = run.name if has_unique_name and run.name else f"{run.name} ({run.id})"
    return RunRecord(name, run.url, config, summary, lambda: _history(run))


def _summary(logged: dict[str, Any]) -> dict[str, Any]:
    """The run's summary in the form of summary.json, from keys such as `val/loss` or `val_loss`."""
    summary = {key: logged[key] for key in names.FACTS if key in logged}
    for key, value in logged.items():
        group, *name = re.split(r"/|_(?!trivial/)", key, maxsplit=1)
        if isinstance(value, dict) and len(value) == 1:  # as in {"min": 0.3}
            [value] = value.values()
        if group in names.SCORE_GROUPS and any(name) and _is_number(value):
            summary.setdefault(group, {})[name[0]] = value
    summary["intervals"] = {"val": {}}
    for score in summary.get("val", ()):
        bounds = [logged.get(key) for key in names.interval_keys("val", score)]
        if None not in bounds:
            summary["intervals"]["val"][score] = bounds
    if "gap" not in summary:
        summary.pop("train", None)  # logged in train mode, so it does not compare
    return summary


def _history(run: Any) -> list[dict[str, float]]:
    try:
        logged = run.history(pandas=False)
    except Exception as error:
        warnings.warn(f"W&B gave no curves: {session.reason(error)}", stacklevel=2)
        return []
    rows = []
    for place, row in enumerate(logged):
        numbers = {key: value for key, value in _as_usual(run, row).items() if _is_number(value)}
        rows.append(numbers | {"step": row.get(names.STEP, row.get("_step", place))})
    return rows


def _as_usual(run: Any, logged: dict[str, Any]) -> dict[str, Any]:
    """`logged`, without the prefix that a search's trial puts before its keys."""
    prefix = f"{names.TRIAL}/" if run.job_type == names.TRIAL else ""
    return {key.removeprefix(prefix): value for key, value in logged.items()}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
