"""Everything that `evaluate` reports, measured in order: scores, the estimate, then the causes."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from heldout.analysis.evaluate import parts
from heldout.analysis.evaluate.advice import next_step
from heldout.analysis.evaluate.causes import Cause, Comparison
from heldout.analysis.evaluate.columns import damaged_inputs
from heldout.analysis.evaluate.limits import limits
from heldout.analysis.evaluate.new_rows import NewRows
from heldout.analysis.evaluate.pairs import Pair
from heldout.analysis.evaluate.samples import Sample, scoring_module
from heldout.data.read.frames import is_in_memory
from heldout.probes.bins import binned
from heldout.runs.predict import Predictor
from heldout.runs.store import ancestry, reference
from heldout.runs.store.folder import Run
from heldout.scoring import stats
from heldout.scoring.intervals import class_counts, estimates, intervals, whole_groups
from heldout.scoring.results import RowResults

INDEPENDENT_SCORES = 2  # a run's scores move together, as about two separate ones would
BOTH_CLASSES = ("f1", "average_precision")  # scores that compare only where two classes occur
BROKEN_LEAD = 2  # a broken column is named first unless another cause does twice its harm
MOST_HISTOGRAMS, BARS = 12, 8


def measure(run: Run, source: Any) -> dict[str, Any]:
    """The fields of `Evaluated` that are measured."""
    predictor, recipe = Predictor(run), run.relocated({})
    module, new = scoring_module(predictor), NewRows(run, recipe.data, predictor, source)
    answered = Sample(
        module, predictor.encoder, pa.table({}), new.groups, new.in_time, new.weights, new.targets
    ).answered(new.rows, new.index)
    comparison, labelled = _compared(run, new, answered)
    scored = None if new.labelled is None else answered.take(np.flatnonzero(new.labelled))
    if scored is not None:
        ancestry.remember_scored(run, new.rows, new.index[new.labelled])

    found = _scores(run, comparison, scored)
    name = None if is_in_memory(source) else str(source)
    causes = _ranked(comparison.causes(labelled), found, run, name, new)
    moved = [column for cause in causes for column in cause["columns"]]
    by_group, group_findings = parts.by_group(new, scored)
    by_overlap, overlap_findings = parts.by_overlap(run, new, scored, predictor.encoder)
    findings = [*new.findings, *group_findings, *overlap_findings]
    covered = {*comparison.broken, *comparison.moving, *comparison.pair.unseen}
    findings += [each for each in new.unfamiliar if each.where not in covered]
    findings += limits(comparison, labelled, scored)
    return found | {
        "rows": len(scored or answered),
        "causes": causes,
        "findings": [asdict(each) for each in findings if not each.waived_by(recipe.allow)],
        "left_out": new.left_out,
        "parts": by_group + by_overlap,
        "pretrained": _pretrained(run, scored, new) if scored else None,
        "moved_on": comparison.ignored,
        "shifts": _moved_columns(comparison, moved),
    }


def _compared(run: Run, new: NewRows, answered: Sample) -> tuple[Comparison, Sample | None]:
    """Compare validation with a sample of the new rows. Also returns the sample's labelled rows."""
    known, stored = reference.rows_of(run)
    most = reference.most_rows(answered.encoder, new.rows, answered.outputs.shape[1])
    some = whole_groups(new.groups, most)
    sample, index = answered.take(some), new.index[some]
    if (run.path / reference.CHECKPOINT).exists():  # a refit has no validation rows of its own
        earlier = Predictor(run.path / reference.CHECKPOINT)
        sample = replace(sample, module=scoring_module(earlier), encoder=earlier.encoder)
        sample = sample.answered(new.rows, index)
    table = reference.compared_columns(sample.encoder, new.rows, index, known.schema)
    sample, val = replace(sample, table=table), replace(sample, **stored)
    damaged = damaged_inputs(new.unfamiliar)
    comparison = Comparison(known, val, sample.without_labels(), new.settings.time, damaged)
    if new.labelled is None or not new.labelled[some].any():
        return comparison, None
    return comparison, sample.take(np.flatnonzero(new.labelled[some]))


def _scores(run: Run, comparison: Comparison, scored: Sample | None) -> dict[str, Any]:
    """Validation's, the expected and the new scores, each with its intervals."""
    summary, before = run.summary, comparison.val.results
    val = estimates(before)
    if "intervals" in summary:  # the summary covers all validation rows, and `before` only a sample
        for name, score in summary["val"].items():
            if name in val and score is not None:
                val[name] = replace(val[name], value=score)
    expected = comparison.expected()
    found: dict[str, Any] = {
        "val": {name: estimate.value for name, estimate in val.items()},
        "val_intervals": intervals(before, val) | summary.get("intervals", {}).get("val", {}),
        "expected": expected.scores if expected else None,
        "expected_intervals": expected.intervals() if expected else {},
    }
    now = estimates(scored.results) if scored else {}
    changes = {
        name: _change(now[name] - val[name], name, before)
        for name in now
        if name in val and math.isfinite(now[name].value - val[name].value)
    }
    if "auroc" in now and math.isnan(now["auroc"].value):  # the new rows are all of one class
        changes = {name: change for name, change in changes.items() if name not in BOTH_CLASSES}
    # Where the run's headline score is undefined, the next one takes its place.
    names = [comparison.val.task.metric, *(name for name in val if name != "loss")]
    return found | {
        "scores": scored.scores if scored else None,
        "intervals": intervals(scored.results, now) if scored else found["expected_intervals"],
        "changes": changes,
        "metric": next((name for name in names if name in (changes or val)), "loss"),
        "classes": class_counts(scored.results) if scored else {},
    }


def _change(change: stats.Estimate, name: str, results: RowResults) -> dict[str, Any]:
    half_width, ends = change.half_width(INDEPENDENT_SCORES), None
    if math.isfinite(half_width):
        ends = (change.value - half_width, change.value + half_width)
    higher = bool(getattr(results.metrics.get(name), "higher_is_better", False))
    return {"difference": change.value, "interval": ends, "verdict": stats.verdict(ends, higher)}


def _ranked(
    causes: list[Cause], found: dict[str, Any], run: Run, source: str | None, new: NewRows
) -> list[dict[str, Any]]:
    """Each cause with its part in the drop of the headline score, or else of another that fell."""
    worse = [name for name, change in found["changes"].items() if change["verdict"] == "worse"]
    name = worse[-1] if worse and found["metric"] not in worse else found["metric"]

    def share(cause: Cause) -> float | None:
        change = cause.change(name)
        if change is None or not worse:
            return None
        return change / found["changes"][name]["difference"]

    def harm(cause: Cause) -> float:
        if cause.cause == "broken_input":
            return BROKEN_LEAD * (share(cause) or 0) if worse else math.inf
        return (share(cause) if worse else cause.change("loss")) or 0

    if all(cause.steps for cause in causes):  # else they stay in the order in which they were found
        causes = sorted(causes, key=harm, reverse=True)
    described = []
    for cause in causes:
        part = share(cause)
        described.append(
            {
                "cause": cause.cause,
                "evidence": cause.evidence,
                "next": next_step(cause, run, source, new, bool(worse)),
                "columns": cause.columns,
                "metric": name,
                "change": cause.change(name),
                "share": None if part is None else min(max(part, 0.0), 1.0),
            }
        )
    return described


def _pretrained(run: Run, scored: Sample, new: NewRows) -> dict[str, Any] | None:
    """A language model's scores on the same rows before fine-tuning. None for other models."""
    if not scored.task.generative:
        return None
    from heldout.runs.reloaded import ReloadedRun

    start = replace(scored, module=ReloadedRun(run).load("initial"))
    results = start.answered(new.rows, new.index[new.labelled]).results
    return {"scores": results.scores, "intervals": intervals(results)}


def _moved_columns(comparison: Comparison, first: list[str]) -> list[dict[str, Any]]:
    """The columns that moved beyond chance, each with a histogram. Those in `first` lead."""
    names = [*first, *(drift.column for drift in comparison.pair.moved)]
    names = [name for name in dict.fromkeys(names) if name in comparison.val.table.column_names]
    pair = Pair(comparison.val, comparison.new, names[:MOST_HISTOGRAMS])
    drifts = {drift.column: drift for drift in pair.drift(pair.columns.values())}
    return [
        {
            "column": name,
            "rule": drifts[name].condition,
            "before": drifts[name].before,
            "after": drifts[name].after,
            "histogram": _histogram(pair, name),
        }
        for name in pair.columns
        if drifts[name].significant
    ]


def _histogram(pair: Pair, name: str) -> list[tuple[str, float, float]]:
    """Each bar's label, and its share of the old and of the new rows."""
    bars = binned(name, pair.table[name], quantiles=np.arange(1, BARS) / BARS, most=BARS)
    before, after = (
        bars.shares(pair.weights * side).tolist() for side in (~pair.is_new, pair.is_new)
    )
    return [bar for bar in zip(bars.labels, before, after, strict=True) if any(bar[1:])]
