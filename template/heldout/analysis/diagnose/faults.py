"""Read the memorizing step: what, if anything, keeps this network from learning."""

from dataclasses import dataclass

from heldout.analysis.diagnose.evidence import NARROW, Anatomy, Attempt, Memorizing

MOST = 0.9  # of a layer's units. In a sound network, about half are silent on a few rows
VANISHING, EXPLODING = 1e-4, 100  # a ratio of gradient norms, and of losses


@dataclass(frozen=True)
class Fault:
    text: str
    wiring: bool = False  # no setting can mend it, even if a wider network hides it


def diverged(error: str) -> bool:
    return "the training loss became" in error or "[monitor-not-finite]" in error


def unlearnable(anatomy: Anatomy) -> bool:
    still = anatomy["frozen"] | anatomy["no_gradient"] | anatomy["no_optimizer"]
    return sum(still.values()) == anatomy["parameters"]


def cut_off(anatomy: Anatomy) -> float:
    """The share of parameters that are meant to learn, and cannot."""
    count = sum((anatomy["no_gradient"] | anatomy["no_optimizer"]).values())
    return count / max(anatomy["parameters"], 1)


def lowest(attempt: Attempt) -> float | None:
    return min((loss for loss in attempt["losses"] if loss is not None), default=None)


def outcome(memorizing: Memorizing) -> str:
    own, *others = memorizing["attempts"]
    rows, updates = f"{memorizing['rows']} rows", len(own["losses"])
    if own["memorized"]:
        return f"With regularization off it memorizes {rows} in {updates} updates."
    if not updates:
        return f"It cannot memorize {rows}: no update can be made."
    last, trivial = own["losses"][-1], memorizing["trivial"]
    loss = "not finite" if last is None else f"{last:.3g}, against {trivial:.3g} for a constant"
    text = (
        f"At lr {own['lr']:g} it cannot memorize {rows} in {updates} updates: the loss is {loss}."
    )
    if others[-1]["memorized"]:
        return f"{text} At lr {others[-1]['lr']:g} it does, in {len(others[-1]['losses'])}."
    tried = " or ".join(f"{attempt['lr']:g}" for attempt in others)
    return f"{text} Nor can it at {tried}."


def faults(memorizing: Memorizing) -> list[Fault]:
    anatomy, attempts = memorizing["anatomy"], memorizing["attempts"]
    failed = not any(attempt["memorized"] for attempt in attempts)
    found = [*_wiring(anatomy, failed), *map(Fault, _signals(memorizing))]
    floors = [floor for attempt in attempts if (floor := lowest(attempt)) is not None]
    stuck = min(floors, default=0) > 0.8 * memorizing["trivial"]
    if not found and stuck and anatomy["narrowest"] >= NARROW:
        found.append(Fault("The loss hardly falls, though no layer is narrow"))
    return found


def _wiring(anatomy: Anatomy, failed: bool) -> list[Fault]:
    states = {
        "get no gradient, as after a detach()": anatomy["no_gradient"],
        "are in no optimizer": anatomy["no_optimizer"],
        "are frozen": anatomy["frozen"] if failed else {},  # else it may well be meant
    }
    texts = []
    for state, counts in states.items():
        if counts:
            names = ", ".join(list(counts)[:3]) + ", …" * (len(counts) > 3)
            share = f"{sum(counts.values()):,} of {anatomy['parameters']:,}"
            texts.append(f"{share} parameters {state}: {names}")
    if anatomy["squashed"] and failed:
        texts.append(f"The outputs come out of {anatomy['squashed']}, and the loss needs them raw")
    if anatomy["mixes_rows"]:
        texts.append("A row's output depends on its place in the batch: look for a wrong reshape")
    if anatomy["clones"]:
        texts.append(f"The units of {anatomy['clones'][0]} all start equal: draw them at random")
    return [Fault(text, wiring=True) for text in texts]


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
    elif (first := next(iter(own["losses"]), 0) or 0) > EXPLODING * memorizing["trivial"]:
        texts.append(
            f"The weights start too large: the first loss is {first:.3g}, and gradients "
            f"explode to a norm of {max(norms.values(), default=0):.3g}"
        )
    elif norms and not own["memorized"]:
        small, large = (pick(norms, key=norms.__getitem__) for pick in (min, max))
        if norms[small] < VANISHING * norms[large]:
            texts.append(
                f"Gradients vanish: their norm is {norms[small]:.1e} in {small}, and "
                f"{norms[large]:.1e} in {large}"
            )
    return texts
