"""What was seen while a network tried to learn a few rows by heart."""

import math
from dataclasses import dataclass, field

# The usual learning rates. A network with FINE_TUNED parameters is seldom trained from scratch.
ADAM_RATE, SGD_RATE, FINE_TUNING_RATE, FINE_TUNED = 3e-3, 0.03, 1e-4, 10**7
NEAR = 5  # a rate within this factor of the usual one is tried ten times lower and higher


@dataclass
class Attempt:
    """Training on the tiny batch at one learning rate."""

    factor: float  # on the recipe's own rate
    losses: list[float] = field(default_factory=list)  # at each update
    memorized: bool = False
    dead: float = 0.0  # at the end, the largest share of one layer's units that never fire
    on_pair: bool = False  # on two rows only, after the others had failed


@dataclass
class Network:
    """What is seen of the network in its first updates."""

    lr: float = ADAM_RATE
    usual_lr: float = ADAM_RATE  # for its size and its kind of optimizer
    parameters: int = 0
    frozen: dict[str, int] = field(default_factory=dict)  # these two count values, by name
    unmoved: dict[str, int] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=dict)  # the norm of each weight matrix's
    narrowest: int = 0  # the fewest units in a hidden layer, or 0 if there is none
    dead: float = 0.0  # these three are those of `Activations`, before the first update
    saturated: float = 0.0
    output_spread: float = 0.0
    clones: list[str] = field(default_factory=list)  # layers whose units all start equal
    mixes_rows: bool = False  # the loss depends on the order of the rows in a batch

    @property
    def rate_factors(self) -> list[float]:
        """The factors on the rate that are worth trying."""
        to_usual = self.usual_lr / self.lr if self.lr else 1e3
        return [0.1, 10] if 1 / NEAR < to_usual < NEAR else [to_usual]


@dataclass
class TinyBatch:
    """What `memorize` returns. As text, it says what happened in a sentence or two."""

    rows: int
    attempts: list[Attempt]  # the recipe's own learning rate first, and any on a pair last
    network: Network

    @property
    def memorized(self) -> bool:
        """Whether the loss fell to a tenth at the recipe's own learning rate."""
        return self.attempts[0].memorized

    def __str__(self) -> str:
        own, *others = (attempt for attempt in self.attempts if not attempt.on_pair)
        last, lr = self.attempts[-1], self.network.lr
        rows, losses = f"{self.rows} rows", own.losses
        if own.memorized:
            return (
                f"With regularization off, the network memorizes {rows} in {len(losses)} updates."
            )
        if not losses:
            return f"The network cannot memorize {rows}: no update can be made."
        if last.on_pair and last.memorized:
            lowest = min(min(attempt.losses) for attempt in (own, *others))
            return (
                f"With regularization off, the network memorizes 2 rows in {len(last.losses)} "
                f"updates, at a learning rate of {lr * last.factor:.2g}. On {rows}, its loss goes "
                f"from {losses[0]:.3g} to {lowest:.3g} at best."
            )
        change = f"goes from {losses[0]:.3g} to {losses[-1]:.3g}"
        text = (
            f"At a learning rate of {lr:.2g} the network does not memorize {rows} in {len(losses)} "
            f"updates: the loss {change if math.isfinite(losses[-1]) else 'is not finite'}."
        )
        if others and others[-1].memorized:
            return f"{text} At {lr * others[-1].factor:.2g} it does, in {len(others[-1].losses)}."
        tried = " or ".join(f"{lr * attempt.factor:.2g}" for attempt in others)
        text = f"{text} Nor does it at {tried}." if others else text
        return f"{text} It does not memorize 2 rows either." if last.on_pair else text
