"""The names under which runs and their scores appear in W&B."""

from collections.abc import Mapping
from typing import Any

STEP = "trainer/global_step"
ARM = "arm"  # the config key that groups the runs of one configuration, such as a study's seeds

# Job types.
BASELINE, TRIAL = "baseline", "trial"
# Hidden in the workspace. A trial of `tune` is scored on other rows, and the rest train nothing.
NOT_COMPARED = [TRIAL, "study", "tune", "diagnose", "evaluate"]

SCORE_GROUPS = ("train", "val", "gap", "trivial", "test", "test_trivial", "cost", "rows")
FACTS = (
    "status",
    "epochs",
    "best_epoch",
    "looks",
    "metric",
    "monitor",
    "monitor_mode",
    "val_fingerprint",
)


def flat_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """A run's summary.json as columns of the runs table, under the keys of the curves."""
    flat = {key: summary[key] for key in FACTS if key in summary}
    for group in SCORE_GROUPS:
        flat |= {f"{group}/{name}": value for name, value in (summary.get(group) or {}).items()}
    for split, intervals in summary.get("intervals", {}).items():
        for name, bounds in intervals.items():
            flat |= dict(zip(interval_keys(split, name), bounds, strict=True))
    if summary.get("threshold"):
        flat["threshold"] = summary["threshold"]["value"]
    # The ids alone: a finding's message may quote the data.
    flat["findings"] = sorted({finding["check"] for finding in summary["findings"]})
    flat["warnings"] = sum(finding["severity"] != "note" for finding in summary["findings"])
    return flat


def interval_keys(split: str, name: str) -> tuple[str, str]:
    return f"interval/{split}/{name}_low", f"interval/{split}/{name}_high"


def for_job_type(job_type: str | None, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with a trial's scores under `trial/`.

    A trial is scored on other rows, and the best of many is lucky. Under the usual names, it would
    come out on top of a sorted table.
    """
    if job_type != TRIAL:
        return dict(values)
    renamed = {}
    for key, value in values.items():
        is_shared = key in (*FACTS, STEP, "epoch", "findings", "warnings")
        renamed[key if is_shared or key.startswith("cost/") else f"{TRIAL}/{key}"] = value
    return renamed
