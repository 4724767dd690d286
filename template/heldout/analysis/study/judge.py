"""From the outcomes of a study's runs to each arm's scores, cost and verdict."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from heldout.analysis.executors.jobs import Outcome
from heldout.analysis.study.arms import Plan
from heldout.analysis.study.results import Arm, Study, finite
from heldout.scoring import stats

FEW_BLOCKS = 10


def judge(study: Study, plans: Sequence[Plan], outcomes: Sequence[list[Outcome]]) -> None:
    """Fill in `study`. An arm's outcomes go seed by seed, and each measured a Scored."""
    study.arms = [_arm(study, plan, own) for plan, own in zip(plans, outcomes, strict=True)]
    grids = {  # by arm: a Scored for each seed and fold
        number: np.array([outcome.measured for outcome in own]).reshape(study.seeds, -1)
        for number, own in enumerate(outcomes)
        if not study.arms[number].error
    }
    grids = _scorable(study, grids)
    for number, grid in grids.items():
        arm, scores = study.arms[number], _table(grid, by_row=False)[:, 0]
        arm.scores, arm.mean = scores.tolist(), float(scores.mean())
        arm.spread = float(scores.std(ddof=1)) if study.seeds > 1 else None
    study.findings = _findings([study.arms[number] for number in grids])
    if grids and not study.folds:
        first = (run.summary for run in study.arms[min(grids)].runs)
        study.trivial = _mean(summary["trivial"].get(study.metric) for summary in first)
    if 0 in grids:
        _compare(study, plans, grids)
    elif grids:
        study.notes.append("The baseline failed, so there is nothing to compare the arms with.")


def _arm(study: Study, plan: Plan, outcomes: list[Outcome]) -> Arm:
    arm = Arm(plan.change, plan.label, [outcome.run for outcome in outcomes if outcome.run])
    arm.verdict = "unclear" if plan.change else None
    # The seeds that survived would flatter the arm.
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        part = f"{len(errors)} of {len(outcomes)} runs: " * (len(errors) < len(outcomes))
        arm.verdict, arm.error = "failed", part + errors[0]
        return arm
    if (own := outcomes[0].measured.metric) != study.metric:
        arm.verdict = "failed"
        arm.error = f"its module reports {own}, not {study.metric}.\n  Name one with --metric."
        return arm
    summaries = [run.summary for run in arm.runs]
    arm.train = _mean(summary["train"].get(study.metric) for summary in summaries)
    rows = _mean(summary["rows"].get("train") for summary in summaries)
    arm.train_rows = None if rows is None else round(rows)
    costs = [summary["cost"] for summary in summaries]
    arm.cost = {key: sum(cost[key] for cost in costs) / len(costs) for key in costs[0]}
    arm.cost |= {key: round(arm.cost[key]) for key in ("steps", "parameters")}
    if gpus := outcomes[0].measured.gpus:
        arm.cost["gpu_seconds"] = arm.cost["seconds"] * gpus
    return arm


def _findings(arms: list[Arm]) -> list[dict[str, str]]:
    """Each once. One that only some arms have names them."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for arm in arms:
        for finding in (each for run in arm.runs for each in run.summary["findings"]):
            found.setdefault((finding["check"], finding["where"]), {})[arm.label] = finding
    merged = []
    for by_arm in found.values():
        finding = next(iter(by_arm.values()))
        opening = f"in {', '.join(by_arm)}: " * (len(by_arm) < len(arms))
        merged.append(finding | {"message": opening + finding["message"]})
    return merged


def _scorable(study: Study, grids: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Without the folds on which no run has a score, and the arms that lack one elsewhere."""
    if not grids:
        return grids
    known = {n: np.isfinite(_each(grid, "score").astype(float)) for n, grid in grids.items()}
    folds = np.any([mask.any(0) for mask in known.values()], axis=0)
    if folds.any() and not folds.all():
        lost = (~folds).sum()
        study.notes.append(f"{study.metric} is undefined on {lost} folds, which are left out.")
    for number, mask in known.items():
        if not (folds.any() and mask[:, folds].all()):
            arm = study.arms[number]
            arm.verdict = "failed"
            arm.error = f"its {study.metric} is not a finite number.\n  Choose another --metric."
    return {n: grid[:, folds] for n, grid in grids.items() if not study.arms[n].error}


def _compare(study: Study, plans: Sequence[Plan], grids: dict[int, np.ndarray]) -> None:
    distinct = {repr(plan.recipe) for plan in plans}
    in_time = grids[0][0, 0].in_time
    notes = []
    for number, grid in grids.items():
        if not number:
            continue
        arm, both = study.arms[number], np.concatenate([grid, grids[0]])
        rows = _each(both, "rows")
        by_row = all(rows.flat) and bool((rows == rows[0]).all())
        tables = _table(grid, by_row), _table(grids[0], by_row)
        arm.difference = float(np.mean(arm.scores) - np.mean(study.arms[0].scores))
        if plans[number].recipe == plans[0].recipe:
            notes.append(f"{arm.label} is the baseline's own setting, so it shares those runs.")
        elif np.array_equal(*tables):
            notes.append(f"{arm.label} scored exactly as the baseline did. Is that key in use?")
        elif not all(rows.flat):
            notes.append(
                "The validation rows could not be scored one by one, so the intervals "
                "cover the seeds alone, and not the luck of those rows."
                + " Each epoch was scored on the rows that chose it, which favours noisy arms."
                * (not study.folds)
            )
        elif not by_row:
            notes.append(
                "The validation rows differ from seed to seed. So they are not resampled, and a "
                "search has trained on some of them. Fix the split in your data module."
            )
        elif (count := tables[0].shape[1]) == 1 or not np.isfinite(tables).all():
            notes.append(f"The scored rows are too few to resample {study.metric}: no verdict.")
            continue
        elif count < FEW_BLOCKS:
            notes.append(f"The scored rows make only {count} blocks, so the intervals are rough.")
        arm.interval = stats.interval(*tables, max(1, len(distinct) - 1), in_time)
        arm.verdict = stats.verdict(arm.interval, study.higher_is_better)
    if study.seeds == 1 and len(plans) > 1:
        notes.append("One seed cannot tell an effect from luck. Use --seeds 5.")
    study.notes += dict.fromkeys(notes)


def _each(grid: np.ndarray, name: str) -> np.ndarray:
    return np.array([[getattr(scored, name) for scored in row] for row in grid], dtype=object)


def _table(grid: np.ndarray, by_row: bool) -> np.ndarray:
    """Seeds by blocks, from seeds by folds."""
    if not by_row:
        return np.array([[np.mean([scored.score for scored in row])] for row in grid])
    return np.array([stats.joined([scored.pseudo_values for scored in row]) for row in grid])


def _mean(values: Iterable[Any]) -> float | None:
    return finite(np.array(list(values) or [None], dtype=float).mean())
