"""From the table of causes to a verdict: which causes to name, in what order, or "healthy"."""

from dataclasses import dataclass, replace

from heldout.analysis.audit import split_shift
from heldout.analysis.diagnose import arms, causes, data_causes, wording
from heldout.analysis.diagnose.causes import CauseRow
from heldout.analysis.diagnose.evidence import Evidence
from heldout.analysis.diagnose.scores import BLOWN_UP, Scores
from heldout.probes.probe import LARGE
from heldout.runs.fit import outcome
from heldout_callbacks import Finding

MOST_SKILL = 0.5  # a model that lacks this much is poor, whatever may leak
VAGUE = 0.2  # with an interval this wide on each side of the skill, most causes could hide


@dataclass(frozen=True)
class Verdict:
    """What the evidence comes to.

    Args:
        table: A row for every cause, always in the same order.
        causes: Those that are named, the strongest first. There is none only for a healthy run.
        doubts: Where the evidence is not enough.
        rival_sentence: Says so if a linear model or boosted trees clearly beat every network.
    """

    table: list[CauseRow]
    causes: list[CauseRow]
    doubts: list[str]
    rival_sentence: str | None


def judge(evidence: Evidence) -> Verdict:
    """A run is healthy if it beats the trivial model, has no warning, and no cause stands."""
    scores = Scores(evidence)
    table = [
        causes.optimization(scores),
        causes.underfitting(scores),
        causes.overfitting(scores),
        data_causes.leakage(scores),
        data_causes.shift(scores),
        data_causes.subgroup(scores),
        data_causes.no_signal(scores),
    ]
    rows = {row.cause: row for row in table}
    named = _ordered(scores, rows) or _largest(scores, rows)
    return Verdict(table, named, _doubts(scores), _rival_sentence(scores))


def warnings_of(evidence: Evidence) -> list[Finding]:
    """The errors and warnings that stand. Those of shift give way to its measured cost."""
    findings = (leak.finding for leak in evidence.findings)
    return [f for f in findings if f.severity != "note" and f.check not in split_shift.CHECKS]


def _ordered(scores: Scores, rows: dict[str, CauseRow]) -> list[CauseRow]:
    """What makes the scores meaningless comes before what makes them low."""
    standing = {name: row for name, row in rows.items() if row.stands}
    if "optimization" in standing:
        return [standing[name] for name in ("optimization", "leakage") if name in standing]
    if "no_signal" in standing:
        return [standing[name] for name in ("leakage", "no_signal") if name in standing]

    def rank(row: CauseRow) -> tuple[bool, float]:
        size = _size(row)
        if row.cause == "subgroup" and "shift" in standing:
            size += _size(standing["shift"])  # the shift lies in that subgroup
        return not row.is_sure, -size

    found = sorted((row for row in standing.values() if row.cause != "leakage"), key=rank)
    if "leakage" in standing:
        # A suspicion that the validation score is too high cannot explain why it is too low.
        place = 0
        if data_causes.leaks(scores.evidence)[0].finding.severity != "error":
            for number, row in enumerate(found, 1):
                if row.cause == "shift" or (
                    row.cause == "underfitting" and _size(row) >= MOST_SKILL
                ):
                    place = number
        found.insert(place, standing["leakage"])
    return found


def _largest(scores: Scores, rows: dict[str, CauseRow]) -> list[CauseRow]:
    """Where no cause stands and the run is not healthy either: the largest, marked as unsure."""
    warned = warnings_of(scores.evidence)
    beats_trivial = scores.skill().positive() or (scores.uses_inputs and scores.skill().value > 0)
    if beats_trivial and not warned:
        return []
    why = "The run does not clearly beat the trivial model"
    if warned:
        why = f"The run has a warning standing ({warned[0].check})"
    is_poor = not beats_trivial or any(each.check in outcome.POOR for each in warned)
    if is_poor and _size(rows["no_signal"]) > 1 - LARGE:
        row = rows["no_signal"]
    else:
        row = max((row for row in rows.values() if row.cause != "no_signal"), key=_size)
    opening = f"{why}. No cause is clear, and this is the largest."
    return [replace(row, evidence=[opening, *row.evidence], stands=True)]


def _size(row: CauseRow) -> float:
    return row.size.value if row.size else 0.0


def _doubts(scores: Scores) -> list[str]:
    said = []
    if not scores.trained:
        said.append("The baseline did not finish, so other causes may hide behind this one.")
    elif scores.skill().half_width() > VAGUE and scores.skill().value > BLOWN_UP:
        half_width = scores.scale.shown(scores.skill().half_width() * scores.scale.span)
        said.append(
            f"{scores.rows():,} held-out rows fix the {scores.scale.name} only to ± {half_width}. "
            "They are too few, or too alike, to rule out other causes."
        )
    for name, arm in scores.evidence.arms.items():
        if arm.error and name != arms.BASELINE:
            said.append(f"The run with {name} failed: {arm.error.splitlines()[0]}")
    return said


def _rival_sentence(scores: Scores) -> str | None:
    best = scores.best()
    if (
        best not in arms.REFERENCES
        or not scores.gain(best).positive()
        or scores.skill(best).value < LARGE
    ):
        return None
    networks = [name for name, arm in scores.arms.items() if arm.change is not None]
    network = scores.best(name for name in networks if name != arms.DROPPED)
    against = f", against {wording.score(scores, network)}" if network else ""
    library = "HistGradientBoosting" if best == arms.TREES else "linear"
    return (
        f"{best.capitalize()} did better than every network tried: {scores.scale.name} "
        f"{wording.score(scores, best)}{against}. Consider scikit-learn's {library} models."
    )
