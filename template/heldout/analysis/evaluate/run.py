"""Score a run on new rows, and say why it does worse there."""

import dataclasses
import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from heldout.analysis.evaluate.causes import Cause, Explanation, explain
from heldout.analysis.evaluate.samples import Samples, note
from heldout.data.read.frames import is_in_memory
from heldout.errors import UserError
from heldout.files import Place, write_text
from heldout.reports import evaluation as report
from heldout.runs import tracking
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.store.folder import Run
from heldout.scoring import stats
from heldout.scoring.intervals import class_counts, estimates, intervals
from heldout.scoring.results import RowResults
from heldout_callbacks import Finding

UNLIKE = 0.05  # above this share of rows without a like in validation, the estimate is a guess
FEW_ROWS = 100  # below this, little but a broken column can be told from chance


@dataclass(frozen=True)
class Evaluated:
    """What `evaluate` found. `print` it, or read its fields, which are the keys of its JSON.

    Example:
        >>> [cause["cause"] for cause in heldout.evaluate("runs/churn", "june.csv").causes]
        ['broken_input']
    """

    rows: int  # those that were used
    scores: dict[str, float] | None  # None without labels
    intervals: dict[str, list[float]]  # of `scores`, or without labels of `expected`
    expected: dict[str, float]  # estimated from the inputs alone
    causes: list[dict[str, Any]]  # the most harmful first
    findings: list[dict[str, str]]
    expected_intervals: dict[str, list[float]]
    val: dict[str, float]
    val_intervals: dict[str, list[float]]
    changes: dict[str, dict[str, Any]]  # from validation: `difference`, `interval`, `verdict`
    metric: str
    classes: dict[str, int]
    left_out: dict[str, int]  # the run's own rows, by split
    shifts: list[dict[str, Any]]  # the columns that have moved, the most first
    run: str
    source: str
    folder: str

    def to_json(self) -> dict[str, Any]:
        # JSON has no NaN or infinity.
        return json.loads(json.dumps(dataclasses.asdict(self)), parse_constant=lambda _: None)

    def __str__(self) -> str:
        return report.text(self.to_json())


def evaluate(path: Place, source: Any, out: Place | None = None) -> Evaluated:
    """Compare a run's scores on `source`, a path or a table in memory, with its validation."""
    run, name = Run.open(path), "a table in memory" if is_in_memory(source) else str(source)
    if out and Path(out, "report.html").exists() and not Path(out, "evaluation.json").exists():
        raise UserError(f"{out} holds another report.\n  Name a new folder with --out.")
    with no_chatter():
        found = _measure(Samples(run, source), "INPUT" if is_in_memory(source) else name)
    folder = Run.create(Path(out) if out else None, run.path / "evaluations", Path(name).stem).path
    result = Evaluated(**found, run=str(run), source=name, folder=str(folder))
    plain = result.to_json()
    write_text(folder / "evaluation.json", json.dumps(plain, indent=2, ensure_ascii=False) + "\n")
    write_text(folder / "report.html", report.render(plain))
    _track(run, folder, plain)
    return result


def _measure(samples: Samples, source: str) -> dict[str, Any]:
    task, summary, scored = samples.model.task, samples.run.summary, samples.scored
    why = explain(
        samples.train,
        samples.val,
        samples.new,
        labels=task.labels if task.kind != "multilabel" else (),
        rerun=samples.rerun if samples.model.encoder.columnar else None,
        dates=[*samples.dates, samples.settings.time],
    )
    before, alike = samples.results(samples.val), samples.results(why.alike)
    # The summary has all the validation rows, and a threshold that was not chosen on them.
    stored = summary["val"] if "intervals" in summary else {}
    val = {k: replace(e, value=stored.get(k) or e.value) for k, e in estimates(before).items()}
    # The new rows' score also varies by chance about what is expected of them.
    wider = (1 + stats.effective_n(why.alike.weights) / len(scored)) ** 0.5
    expected = {k: replace(e, error=e.error * wider) for k, e in estimates(alike).items()}
    now = estimates(scored) if scored.target is not None else {}
    found: dict[str, Any] = {
        "rows": len(scored),
        "scores": scored.scores if now else None,
        "intervals": intervals(scored, now) if now else intervals(alike, expected),
        "expected": alike.scores,
        "expected_intervals": intervals(alike, expected),
        "val": {name: estimate.value for name, estimate in val.items()},
        "val_intervals": intervals(before, val) | summary.get("intervals", {}).get("val", {}),
        "changes": {name: _change(now[name] - val[name], name, scored) for name in now},
        "metric": task.metric if task.metric in val else "loss",
        "classes": class_counts(scored),
        "left_out": samples.left_out,
        "shifts": [{"rule": s.rule, "before": s.before, "after": s.after} for s in why.shifts],
    }
    findings = [*samples.findings, *_limits(len(scored), why, samples)]
    return found | {
        "causes": [_described(cause, samples, found, source) for cause in why.causes],
        "findings": [vars(f) for f in findings if not f.waived_by(samples.run.recipe.allow)],
    }


def _change(change: stats.Estimate, name: str, results: RowResults) -> dict[str, Any]:
    half_width = change.half_width(2)  # the scores move together, as about two would
    ends = (change.value - half_width, change.value + half_width) if half_width < math.inf else None
    higher = bool(getattr(results.metrics.get(name), "higher_is_better", False))
    return {"difference": change.value, "interval": ends, "verdict": stats.verdict(ends, higher)}


def _described(
    cause: Cause, samples: Samples, found: dict[str, Any], source: str
) -> dict[str, Any]:
    """With its part in the drop of the headline score, or else of another that has dropped."""
    worse = [name for name, change in found["changes"].items() if change["verdict"] == "worse"]
    name = found["metric"] if found["metric"] in worse or not worse else worse[-1]
    change = share = None
    if found["scores"]:
        change = cause.change(lambda sample: samples.results(sample).value(name))
        share = min(max(change / found["changes"][name]["difference"], 0), 1) if worse else None
    folder = samples.run.path
    run, recipe, source = (shlex.quote(str(x)) for x in (folder, folder / "recipe.yaml", source))
    if cause.cause == "broken_input":
        step = f"heldout evaluate {run} {source}  # after mending the input where it is made"
    elif not found["scores"]:
        step = f"heldout evaluate {run} {source}  # with labels for a few hundred of its rows"
    elif not worse and cause.cause != "concept_shift":
        step = f"heldout predict {run} {source} --out predictions.csv  # no score is clearly worse"
    else:
        # A source that holds the old rows as well is best learned from the start.
        start = "" if samples.left_out else f" --init_from={run}"
        step = f"heldout train {recipe} --data.source={source}{start}"
    return {
        "cause": cause.cause,
        "evidence": cause.evidence,
        "next": step,
        "columns": cause.columns,
        "metric": name,
        "change": change,
        "share": share,
    }


def _limits(rows: int, why: Explanation, samples: Samples) -> Iterator[Finding]:
    """What this comparison could not see."""
    if samples.new.targets is None:
        yield note(
            "no-labels",
            "without labels, a changed rule (concept shift) cannot be seen. The expected scores "
            "assume that like rows still have like outcomes.",
        )
    if (fewest := min(rows, len(samples.val.groups))) < FEW_ROWS:
        yield note("few-rows", f"one set has only {fewest} rows, so smaller changes go unseen.")
    for name in why.misleading:
        message = f"the model would do better here if {name} still had its earlier values."
        yield note("misleading-date", message, f"train it with --data.drop={shlex.quote(name)}")
    if why.unlike > UNLIKE:
        yield note(
            "unlike-rows",
            f"{why.unlike:.0%} of the rows are like no validation row. The expected scores, and "
            "the search for a changed rule, cover only the others.",
        )


def _track(run: Run, folder: Path, found: dict[str, Any]) -> None:
    """A W&B run in the same group. It gets numbers and ids alone: evidence may quote the data."""
    if not (earlier := run.summary["wandb"]):
        return
    flat = {"rows": found["rows"], "causes": [cause["cause"] for cause in found["causes"]]}
    for key, (scores, bounds) in report.score_sets(found).items():
        for name, score in scores.items():
            ends = zip(("_low", "_high"), bounds.get(name, ()), strict=False)
            flat |= {f"{key}/{name}{end}": value for end, value in (("", score), *ends)}
    settings = tracking.named(run.recipe, run.path)
    name = f"{settings.name}/{folder.name}"
    settings = replace(settings, project=earlier["project"], job_type="evaluate", name=name)
    with (
        tracking.tracked(settings, run.root, {"run": earlier["id"]}) as logged,
        tracking.harmless(),
    ):
        logged.summary.update(flat)
