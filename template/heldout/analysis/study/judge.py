"""From the outcomes of a study's runs to each arm's scores, cost and verdict."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from heldout.analysis.executors.jobs import Outcome
from heldout.analysis.study.arms import Plan
from heldout.analysis.study.results import Arm, Study, finite
from heldout.scoring import stats

FEW_BLOCKS = 10  # below this, a note says that the intervals are rough

Grid = np.ndarray  # an arm's `RunScore`s, seeds by folds


def judge(study: Study, plans: Sequence[Plan], outcomes: Sequence[list[Outcome]]) -> None:
    """Fill in `study`. An arm's outcomes go seed by seed, and each measured a `RunScore`."""
    study.arms = [_arm(study, plan, own) for plan, own in zip(plans, outcomes, strict=True)]
    grids = {  # by the number of each arm that has not failed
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
    # One failed run fails the arm, since the seeds that survived would flatter it.
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if errors:
        part = f"{len(errors)} of {len(outcomes)} runs: " if len(errors) < len(outcomes) else ""
        arm.verdict, arm.error = "failed", part + errors[0]
        return arm
    own = outcomes[0].measured.metric
    if own != study.metric:
        arm.verdict = "failed"
        arm.error = f"its module reports {own}, not {study.metric}.\n  Name one with --metric."
        return arm
    summaries = [run.summary for run in arm.runs]
    arm.train = _mean(summary["train"].get(study.metric) for summary in summaries)
    rows = _mean(summary["rows"].get("train") for summary in summaries)
    arm.train_rows = None if rows is None else round(rows)
    costs = [summary["cost"] for summary in summaries]
    shared = [key for key in costs[0] if all(key in cost for cost in costs)]
    arm.cost = {key: sum(cost[key] for cost in costs) / len(costs) for key in shared}
    arm.cost |= {key: round(arm.cost[key]) for key in ("steps", "parameters")}
    gpus = outcomes[0].measured.gpus
    if gpus:
        arm.cost["gpu_seconds"] = arm.cost["seconds"] * gpus
    return arm


def _findings(arms: list[Arm]) -> list[dict[str, str]]:
    """The findings of all runs, each once. If only some arms have one, it names them."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for arm in arms:
        for finding in (each for run in arm.runs for each in run.summary["findings"]):
            by_arm = found.setdefault((finding["check"], finding["where"]), {})
            by_arm.setdefault(arm.label, finding)
    merged = []
    for by_arm in found.values():
        finding = next(iter(by_arm.values()))
        opening = f"in {', '.join(by_arm)}: " if len(by_arm) < len(arms) else ""
        merged.append(finding | {"message": opening + finding["message"]})
    return merged


def _scorable(study: Study, grids: dict[int, Grid]) -> dict[int, Grid]:
    """Drop the folds on which no run has a score. An arm that still lacks a score fails."""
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


def _compare(study: Study, plans: Sequence[Plan], grids: dict[int, Grid]) -> None:
    """Give each arm its difference from the baseline, its interval and its verdict."""
    comparisons = max(1, len({repr(plan.recipe) for plan in plans}) - 1)
    in_time = grids[0][0, 0].in_time
    notes, unsettled = [], []
    for number, grid in grids.items():
        if number == 0:
            continue
        arm, rows = study.arms[number], _each(np.concatenate([grid, grids[0]]), "rows")
        rows_are_known = all(rows.flat)
        by_row = rows_are_known and bool((rows == rows[0]).all())
        ours, baseline = _table(grid, by_row), _table(grids[0], by_row)
        blocks = ours.shape[1]
        arm.difference = float(np.mean(arm.scores) - np.mean(study.arms[0].scores))
        if plans[number].recipe == plans[0].recipe:
            notes.append(f"{arm.label} is the baseline's own setting, so it shares those runs.")
        elif np.array_equal(ours, baseline):
            notes.append(f"{arm.label} scored exactly as the baseline did. Is that key in use?")
        elif not rows_are_known:
            notes.append(_without_rows(study))
        elif not by_row:
            notes.append(
                "The validation rows differ from seed to seed. So they are not resampled, and a "
                "search has trained on some of them. Fix the split in your data module."
            )
        elif (_each(grid, "weights") != _each(grids[0], "weights")).any():
            notes.append(
                f"{arm.label} weighs the rows otherwise than the baseline, as another tokenizer "
                f"does. So their {study.metric} does not compare, and there is no verdict."
            )
            continue
        elif blocks == 1 or not np.isfinite([ours, baseline]).all():
            notes.append(f"The scored rows are too few to resample {study.metric}: no verdict.")
            continue
        elif blocks < FEW_BLOCKS:
            notes.append(f"The scored rows make only {blocks} blocks, so the intervals are rough.")
        arm.interval = stats.interval(ours, baseline, comparisons, in_time)
        arm.verdict = stats.verdict(arm.interval, study.higher_is_better)
        is_unsettled = arm.interval and arm.verdict == "unclear" and arm.difference
        if is_unsettled and study.seeds == 2:
            notes.append("Two seeds cannot tell how many more an unclear arm needs. Try --seeds 5.")
        elif is_unsettled:
            arm.seeds_needed = stats.seeds_to_settle(ours, baseline, comparisons, in_time)
            unsettled.append(arm)
    if study.seeds == 1 and len(plans) > 1:
        notes.append("One seed cannot tell an effect from luck. Use --seeds 5.")
    study.notes += [*dict.fromkeys(notes), *_on_more_seeds(unsettled)]


def _without_rows(study: Study) -> str:
    note = (
        "The validation rows could not be scored one by one, so the intervals cover the seeds "
        "alone, and not the luck of those rows."
    )
    if not study.folds:
        note += " Each epoch was scored on the rows that chose it, which favours noisy arms."
    return note


def _on_more_seeds(unsettled: Sequence[Arm]) -> list[str]:
    notes = [
        f"If the difference holds, about {arm.seeds_needed} seeds would settle {arm.label}."
        for arm in unsettled
        if arm.seeds_needed
    ]
    labels = [arm.label for arm in unsettled if not arm.seeds_needed]
    if labels:
        notes.append(
            f"If the difference holds, even {stats.MOST_SEEDS} seeds would not settle "
            f"{', '.join(labels)}."
        )
    return notes


def _each(grid: Grid, name: str) -> np.ndarray:
    return np.array([[getattr(scored, name) for scored in row] for row in grid], dtype=object)


def _table(grid: Grid, by_row: bool) -> np.ndarray:
    """Pseudo-values, seeds by blocks. Unless `by_row`, all the rows are one block."""
    if not by_row:
        return np.array([[np.mean([scored.score for scored in row])] for row in grid])
    return np.array([stats.joined([scored.pseudo_values for scored in row]) for row in grid])


def _mean(values: Iterable[Any]) -> float | None:
    return finite(np.array(list(values) or [None], dtype=float).mean())
