"""What, if anything, keeps this network from learning: from the tiny batch, and from the guards."""

from dataclasses import dataclass

from heldout.analysis.diagnose.evidence import NARROW, Anatomy, Evidence, Memorizing
from heldout_callbacks.findings import listed

MOST = 0.9  # of a layer's units. In a sound network, about half are silent on a few rows
VANISHING, EXPLODING = 1e-4, 100  # a ratio of gradient norms, and the size of the outputs
FAR = 20  # times the usual learning rate, or that part of it
# The guards' checks whose faults no setting can mend.
WRONG_LOSS = ("loss-broadcasts", "loss-wrong-input")
WIRING = (*WRONG_LOSS, "one-class-batches")


@dataclass(frozen=True)
class Fault:
    text: str
    wiring: bool = False  # no setting can mend it, even if a wider network hides it


def other_scales(anatomy: Anatomy) -> list[float]:
    """Factors on the rate: to the usual one or, if the recipe is near that, one to each side."""
    to_usual = anatomy["usual_lr"] / anatomy["lr"] if anatomy["lr"] else 1e3
    return [0.1, 10] if FAR / 4 > to_usual > 4 / FAR else [to_usual]


def rate_scales(memorizing: Memorizing | None) -> tuple[list[float], list[float]]:
    """The factors that the tiny batch or common practice speak for, and the others."""
    if memorizing is None:
        return [], [0.1, 10]
    scales = other_scales(memorizing["anatomy"])
    better = [each["scale"] for each in memorizing["attempts"][1:] if each["memorized"]]
    suspected = better or [scale for scale in scales if not 1 / FAR < scale < FAR]
    return suspected, [scale for scale in scales if scale not in suspected]


def is_broken(evidence: Evidence) -> bool:
    """Whatever the score: the loss is not the one meant, or most parameters cannot learn."""
    if any(
        each["check"] in WRONG_LOSS and each["severity"] != "note" for each in evidence["findings"]
    ):
        return True
    anatomy = evidence["memorizing"] and evidence["memorizing"]["anatomy"]
    return bool(anatomy and sum(anatomy["unmoved"].values()) > anatomy["parameters"] / 2)


def outcome(memorizing: Memorizing | None) -> str:
    if memorizing is None:
        return "The tiny batch could not be tried."
    (own, *others), lr = memorizing["attempts"], memorizing["anatomy"]["lr"]
    rows, losses = f"{memorizing['rows']} rows", own["losses"]
    if own["memorized"]:
        return f"With regularization off it memorizes {rows} in {len(losses)} updates."
    if not losses:
        return f"It cannot memorize {rows}: no update can be made."
    loss = (
        "is not finite" if losses[-1] is None else f"goes from {losses[0]:.3g} to {losses[-1]:.3g}"
    )
    text = f"At lr {lr:.2g} it does not memorize {rows} in {len(losses)} updates: the loss {loss}."
    if others and others[-1]["memorized"]:
        return (
            f"{text} At lr {lr * others[-1]['scale']:.2g} it does, in {len(others[-1]['losses'])}."
        )
    tried = " or ".join(f"{lr * attempt['scale']:.2g}" for attempt in others)
    return f"{text} Nor does it at {tried}." if others else text


def faults(evidence: Evidence) -> list[Fault]:
    found = [
        Fault(f"{each['message'][:1].upper()}{each['message'][1:]} Fix: {each['fix']}", wiring=True)
        for each in evidence["findings"]
        if each["check"] in WIRING and each["severity"] != "note"
    ]
    if (memorizing := evidence["memorizing"]) is None:
        return found
    anatomy, attempts = memorizing["anatomy"], memorizing["attempts"]
    failed = not any(attempt["memorized"] for attempt in attempts)
    found += [Fault(text, wiring=True) for text in _wiring(anatomy, failed)]
    found += map(Fault, _signals(memorizing))
    losses = [loss for attempt in attempts for loss in attempt["losses"] if loss is not None]
    if (
        not found
        and losses
        and min(losses) > 0.8 * losses[0] > 0
        and anatomy["narrowest"] >= NARROW
    ):
        found.append(Fault("The loss hardly falls, though no layer is narrow"))
    return found


def _wiring(anatomy: Anatomy, failed: bool) -> list[str]:
    states = {
        "get no gradient (a detach()?) or are in no optimizer": anatomy["unmoved"],
        "are frozen": anatomy["frozen"] if failed else {},  # else it may well be meant
    }
    texts = []
    for state, counts in states.items():
        if sum(counts.values()) > 0.1 * anatomy["parameters"]:
            fraction = f"{sum(counts.values()):,} of {anatomy['parameters']:,}"
            texts.append(f"{fraction} parameters {state}: {listed(counts, 3)}")
    if anatomy["mixes_rows"]:
        texts.append("A row's loss depends on its place in the batch: look for a wrong reshape")
    if anatomy["clones"]:
        texts.append(f"The units of {anatomy['clones'][0]} all start equal: draw them at random")
    return texts


def _signals(memorizing: Memorizing) -> list[str]:
    anatomy, own = memorizing["anatomy"], memorizing["attempts"][0]
    norms = {name: norm for name, norm in anatomy["gradients"].items() if norm}
    texts = []
    if anatomy["dead"] >= MOST:
        texts.append(f"{anatomy['dead']:.0%} of one layer's units are dead from the start")
    elif own["dead"] >= MOST and not own["memorized"]:
        texts.append(f"{own['dead']:.0%} of one layer's units die on the way")
    if anatomy["saturated"] >= MOST:
        texts.append(f"{anatomy['saturated']:.0%} of one layer's activations start saturated")
    if None in anatomy["gradients"].values():
        texts.append("The first gradients are not finite")
    elif anatomy["largest"] > EXPLODING:
        texts.append(
            f"Weights or inputs are too large: the first outputs are {anatomy['largest']:.2g}, "
            f"and gradients explode to a norm of {max(norms.values(), default=0):.3g}"
        )
    elif norms and not own["memorized"]:
        small, large = (pick(norms, key=norms.__getitem__) for pick in (min, max))
        if norms[small] < VANISHING * norms[large]:
            texts.append(
                f"Gradients vanish: their norm is {norms[small]:.1e} in {small}, and "
                f"{norms[large]:.1e} in {large}"
            )
    return texts
