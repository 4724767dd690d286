"""Which arm to train next. The plan ends as soon as the evidence is decisive."""

from collections.abc import Iterator

from heldout.analysis.diagnose import evidence as arm
from heldout.analysis.diagnose.changes import Change, Changes
from heldout.analysis.diagnose.evidence import BASELINE, Evidence
from heldout.analysis.diagnose.faults import faults, rate_scales
from heldout.analysis.diagnose.reading import FITTING, RATES, leaks, memorizes
from heldout.analysis.diagnose.scores import Scores

WELL_FITTED = 0.9  # with this skill on its training rows, a model has no need to fit them better


def plan(evidence: Evidence, changes: Changes, epochs: int) -> Iterator[tuple[str, Change]]:
    """Each arm must be in `evidence` before the next is asked for. A change may be empty."""

    def now() -> Scores:
        return Scores(evidence)

    def mended() -> bool:
        return any(map(now().closes, (*FITTING, *RATES)))

    def rates(scales: list[float]) -> Iterator[tuple[str, Change]]:
        for scale in scales:
            if not mended():
                yield RATES[scale > 1], changes.rate(scale)

    moved = [each for each in evidence["findings"] if each["check"] == "shift" and now().shifted]
    for finding in (leaks(evidence) or moved)[:1]:
        yield arm.DROPPED, {k: v for k, v in finding.get("remedy", {}).items() if k == "data.drop"}
    if now().stale:
        yield arm.MOMENTUM, changes.momentum()
        return
    if any(each.wiring for each in faults(evidence)):
        yield arm.BUILT_IN, changes.built_in()
        return
    suspected, others = rate_scales(evidence["memorizing"])
    if not now().trained:
        yield from rates([*suspected, *(scale for scale in others if scale < 1)])
        return

    short = bool(now().best())  # of what a model of another kind reaches
    if (fraction := changes.recipe.data.fraction) < 1:
        yield arm.ALL_DATA, {"data.fraction": 1.0}
    if memorizes(now()) and now().has_signal:
        yield arm.TIGHTER, changes.tighter()
        yield arm.HALF_DATA, {"data.fraction": fraction / 2}
    # Boosted trees show what a table allows. Of other data, only training a larger network does.
    if (arm.TREES in now().arms and not short) or now().fitted(BASELINE) >= WELL_FITTED:
        return
    if (best := now().best()) and now().fitted(BASELINE) > now().skill(best).value:
        return  # it fits well enough, and generalizes badly
    if not short and memorizes(now()):
        return
    baseline = now().arms[BASELINE]["fits"][0]
    improving = baseline["best_step"] > 0.6 * baseline["steps"]
    singles = {
        arm.CAPACITY: changes.capacity(),
        arm.LOOSER: changes.looser(),
        arm.UPDATES: changes.updates(baseline, epochs) if improving or short else {},
    }
    singles = {name: change for name, change in singles.items() if change}
    together = {key: value for change in singles.values() for key, value in change.items()}
    yield from rates(suspected)
    if not short and not mended() and len(singles) > 1:
        yield arm.TOGETHER, together
        singles = singles if now().best() else {}
    for name, change in singles.items():
        if not any(map(now().closes, (*singles, *RATES))):
            yield name, change
    if now().best() or now().fitted(BASELINE) < 0.5:
        yield from rates(others)
    if now().best() and not mended():
        yield arm.BUILT_IN, changes.built_in()
        if not now().closes(arm.BUILT_IN) and len(singles) > 1:
            yield arm.TOGETHER, together
