"""What, if anything, keeps this network from learning: from the tiny batch, and from the guards."""

import math
from dataclasses import dataclass

from heldout.analysis.diagnose.activations import NARROW
from heldout.analysis.diagnose.evidence import Evidence
from heldout.analysis.diagnose.tiny_batch import Network, TinyBatch
from heldout_callbacks.findings import listed

MOST_UNITS = 0.9  # of a layer. In a sound network, about half are silent on a few rows
VANISHING = 1e-4  # the smallest gradient norm, over the largest
EXPLODING = 100  # the spread of the first outputs. A sound network's is about 1
STUCK_PARAMETERS = 0.1  # a smaller share may be an unused head
STUCK_LOSS = 0.8  # of the first loss
# The guards' checks whose faults no setting can mend.
WRONG_LOSS = ("loss-broadcasts", "loss-wrong-input")
WIRING = (*WRONG_LOSS, "one-class-batches")


@dataclass(frozen=True)
class Fault:
    text: str
    wiring: bool = False  # no setting can mend it, even if a wider network hides it
    grave: bool = False  # whatever the score: the loss is not the one meant, or little can learn


def faults(evidence: Evidence) -> list[Fault]:
    """Those that the guards reported, then those that the tiny batch showed."""
    found = []
    for leak in evidence.findings:
        finding = leak.finding
        if finding.check in WIRING and finding.severity != "note":
            text = f"{finding.message[:1].upper()}{finding.message[1:]} Fix: {finding.fix}"
            found.append(Fault(text, wiring=True, grave=finding.check in WRONG_LOSS))
    if evidence.tiny_batch:
        found += tiny_batch_faults(evidence.tiny_batch)
    return found


def tiny_batch_faults(tiny: TinyBatch) -> list[Fault]:
    network = tiny.network
    failed = not any(attempt.memorized for attempt in tiny.attempts)
    found = _wiring(network, failed) + [Fault(text) for text in _signals(tiny)]
    losses = [loss for attempt in tiny.attempts for loss in attempt.losses if math.isfinite(loss)]
    is_stuck = bool(losses) and min(losses) > STUCK_LOSS * losses[0] > 0
    if not found and is_stuck and network.narrowest >= NARROW:
        found.append(Fault("The loss hardly falls, though no layer is narrow"))
    return found


def _wiring(network: Network, failed: bool) -> list[Fault]:
    states = {"get no gradient (a detach()?) or are in no optimizer": network.unmoved}
    if failed:  # otherwise the freezing may well be meant
        states["are frozen"] = network.frozen
    found = []
    for state, counts in states.items():
        count = sum(counts.values())
        if count > STUCK_PARAMETERS * network.parameters:
            text = f"{count:,} of {network.parameters:,} parameters {state}: {listed(counts, 3)}"
            grave = counts is network.unmoved and count > network.parameters / 2
            found.append(Fault(text, wiring=True, grave=grave))
    if network.mixes_rows:
        text = "A row's loss depends on its place in the batch: look for a wrong reshape"
        found.append(Fault(text, wiring=True))
    if network.clones:
        text = f"The units of {network.clones[0]} all start equal: draw them at random"
        found.append(Fault(text, wiring=True))
    return found


def _signals(tiny: TinyBatch) -> list[str]:
    """Dead or saturated units, and gradients that explode or vanish."""
    network, own = tiny.network, tiny.attempts[0]
    norms = {name: norm for name, norm in network.gradients.items() if norm}
    texts = []
    if network.dead >= MOST_UNITS:
        texts.append(f"{network.dead:.0%} of one layer's units are dead from the start")
    elif own.dead >= MOST_UNITS and not own.memorized:
        texts.append(f"{own.dead:.0%} of one layer's units die on the way")
    if network.saturated >= MOST_UNITS:
        texts.append(f"{network.saturated:.0%} of one layer's activations start saturated")
    if not all(map(math.isfinite, norms.values())):
        texts.append("The first gradients are not finite")
    elif network.output_spread > EXPLODING:
        texts.append(
            f"Weights or inputs are too large: the first outputs are {network.output_spread:.2g}, "
            f"and gradients explode to a norm of {max(norms.values(), default=0):.3g}"
        )
    elif norms and not own.memorized:
        small, large = min(norms, key=norms.__getitem__), max(norms, key=norms.__getitem__)
        if norms[small] < VANISHING * norms[large]:
            texts.append(
                f"Gradients vanish: their norm is {norms[small]:.1e} in {small}, and "
                f"{norms[large]:.1e} in {large}"
            )
    return texts
