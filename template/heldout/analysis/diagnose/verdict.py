"""From the table of causes to a verdict: which causes to name, in what order, or "healthy"."""

import math
from dataclasses import replace
from typing import Any

from heldout.analysis.audit import split_shift
from heldout.analysis.diagnose import arms, causes
from heldout.analysis.diagnose.causes import CauseRow
from heldout.analysis.diagnose.evidence import Evidence
from heldout.analysis.diagnose.scores import BLOWN_UP, Scores
from heldout.probes.probe import LARGE
from heldout.runs.fit import outcome

MOST_SKILL = 0.5  # underfitting that costs this much skill is named before a suspected leak
VAGUE = 0.2  # with an interval this wide on each side of the skill, most causes could hide


class Verdict:
    """A run is healthy if it beats the trivial model, has no warning, and no cause stands.

    Attributes:
        rows: A row for every cause, by its name. A cause *stands* if it is large enough to matter.
        causes: The rows that are reported, the strongest first. Empty only for a healthy run.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.scores = Scores(evidence)
        self.rows = {cause.__name__: cause(self.scores) for cause in causes.CAUSES}
        self.causes = {name: self.rows[name] for name in self._standing()} or self._largest()

    def table(self) -> list[dict[str, Any]]:
        """The rows in the score's own units. Where a cause was not measured, they are None."""
        scale, shortfall = self.scores.scale, self.scores.shortfall()
        table = []
        for cause, row in self.rows.items():
            entry: dict[str, Any] = {"cause": cause, "estimate": None, "interval": None}
            entry |= {"share": None, "remedy": row.remedy.words}
            if row.size and math.isfinite(row.cost):
                ends = row.cost - row.size.half_width(), row.cost + row.size.half_width()
                entry["estimate"] = max(row.cost, 0.0) * scale.span  # a harmful arm shows no cost
                if math.isfinite(ends[1]):
                    entry["interval"] = [max(end, 0.0) * scale.span for end in ends]
                # A leak does not add to the shortfall that is seen. It hides part of the true one.
                whole = shortfall + row.cost if cause == "leakage" else shortfall
                entry["share"] = min(max(row.cost / max(whole, 1e-12), 0.0), 1.0)
                if round(entry["estimate"], scale.decimals) == 0 and cause not in self.causes:
                    entry["remedy"] = "no cost was found"
            table.append(entry)
        return table

    def doubts(self) -> list[str]:
        """Sentences on where the evidence is too weak to rule causes out."""
        scores, skill, said = self.scores, self.scores.skill(), []
        if not scores.trained:
            said.append("The baseline did not finish, so other causes may hide behind this one.")
        elif skill.half_width() > VAGUE and skill.value > BLOWN_UP:
            said.append(
                f"{scores.rows:,} held-out rows fix the {scores.scale.name} only to "
                f"{scores.shown_margin(skill)}. They are too few, or too alike, to rule out other "
                "causes."
            )
        for name, arm in scores.evidence.arms.items():
            if arm.error and name != arms.BASELINE:
                said.append(f"The run with {name} failed: {arm.error.splitlines()[0]}")
        return said

    def rival(self) -> str | None:
        """A sentence, if a linear model or boosted trees clearly beat every network."""
        scores, best = self.scores, self.scores.best()
        if best not in arms.REFERENCES:
            return None
        if not scores.gain(best).positive() or scores.skill(best).value < LARGE:
            return None
        networks = [name for name, arm in scores.arms.items() if arm.change is not None]
        network = scores.best(name for name in networks if name != arms.DROPPED)
        against = f", against {scores.shown(network)}" if network else ""
        library = "HistGradientBoosting" if best == arms.TREES else "linear"
        return (
            f"{best.capitalize()} did better than every network tried: {scores.scale.name} "
            f"{scores.shown(best)}{against}. Consider scikit-learn's {library} models."
        )

    def _standing(self) -> list[str]:
        """The causes that stand: first what makes the scores meaningless, then what lowers them."""
        standing = {name: row for name, row in self.rows.items() if row.stands}
        if "optimization" in standing:
            return [name for name in ("optimization", "leakage") if name in standing]
        if "no_signal" in standing:
            return [name for name in ("leakage", "no_signal") if name in standing]

        def rank(name: str) -> tuple[bool, float]:
            cost = standing[name].cost
            if name == "subgroup" and "shift" in standing:
                cost += standing["shift"].cost  # the shift lies in that subgroup
            return not standing[name].is_sure, -cost

        found = sorted((name for name in standing if name != "leakage"), key=rank)
        if "leakage" in standing:
            # A suspicion that the validation score is too high cannot explain why it is too low.
            place, is_certain = 0, causes.leaks(self.scores)[0].finding.severity == "error"
            for number, name in enumerate(found, 1):
                is_poor = name == "underfitting" and standing[name].cost >= MOST_SKILL
                if not is_certain and (name == "shift" or is_poor):
                    place = number
            found.insert(place, "leakage")
        return found

    def _largest(self) -> dict[str, CauseRow]:
        """Where no cause stands and the run is not healthy either: the largest, as unsure."""
        scores, skill = self.scores, self.scores.skill()
        checks = (leak.finding.check for leak in scores.evidence.warnings)
        # Warnings of a shift are left out, since the shift itself was measured.
        warned = [check for check in checks if check not in split_shift.CHECKS]
        beats_trivial = skill.positive() or (scores.uses_inputs and skill.value > 0)
        if beats_trivial and not warned:
            return {}
        why = "The run does not clearly beat the trivial model"
        if warned:
            why = f"The run has a warning standing ({warned[0]})"
        costs = {name: row.cost for name, row in self.rows.items()}
        is_poor = not beats_trivial or any(check in outcome.POOR for check in warned)
        has_no_skill = costs.pop("no_signal") > 1 - LARGE
        name = "no_signal" if is_poor and has_no_skill else max(costs, key=costs.__getitem__)
        said = [f"{why}. No cause is clear, and this is the largest.", *self.rows[name].evidence]
        return {name: replace(self.rows[name], evidence=said, stands=True)}
