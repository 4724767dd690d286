"""What a diagnosis measures, as plain values that JSON can hold. Nothing here is a judgement.

A row's `error` is the squared distance from its prediction to its truth: the Brier score for
classes. Unlike the loss it is bounded, and unlike accuracy or AUROC it averages over rows.
"""

from typing import Any, TypedDict

SPLITS = ("train", "reserved", "val")  # never the test rows
NARROW = 8  # with fewer units than this, a layer may be dead by chance: a lack of capacity

# The arms of the study.
BASELINE = "baseline"
UPDATES = "more updates"
CAPACITY = "more capacity"
LOOSER = "less regularization"
TOGETHER = "updates, capacity and less regularization"
TIGHTER = "more regularization"
HALF_DATA = "half the rows"
ALL_DATA = "all the rows"
LOWER_RATE = "lower learning rate"
HIGHER_RATE = "higher learning rate"
BUILT_IN = "the built-in network"


class Sample(TypedDict):
    """The scored rows of one split."""

    blocks: list[int]  # rows in one block are not independent
    targets: list[Any]
    trivial: list[float]  # the errors of the training rows' class shares, or their mean
    levels: dict[str, list[str]]  # each row's value in each column that may hold subgroups


class Scored(TypedDict):
    """One set of weights on the samples, by split."""

    errors: dict[str, list[float]]
    scores: dict[str, dict[str, float]]
    fitted: float  # the skill on its own training rows, which are other rows if it has fewer


class Fit(TypedDict):
    """One run, or one model of another kind."""

    rows: int  # that it was trained on
    kept: Scored  # the checkpoint that the run chose
    last: Scored
    train_mode_loss: float | None  # on the training sample, with dropout on
    history: list[dict[str, float]]
    cost: dict[str, float]


class Arm(TypedDict):
    change: dict[str, Any] | None  # None for a model of another kind
    fits: list[Fit]  # one for each seed that finished
    error: str | None


class Attempt(TypedDict):
    """Memorizing the tiny batch at one learning rate."""

    lr: float
    losses: list[float | None]  # at each update; None is not finite
    memorized: bool
    dead: float  # at the end, the largest share of one layer's units that never fire


class Anatomy(TypedDict):
    """One forward and backward pass of the untrained network."""

    parameters: int
    frozen: dict[str, int]  # these three: how many values, by name
    no_gradient: dict[str, int]
    no_optimizer: dict[str, int]
    gradients: dict[str, float | None]  # the norm for each weight matrix
    narrowest: int  # the fewest units in a hidden layer, or 0 if there is none
    dead: float
    saturated: float
    clones: list[str]  # layers whose units all start equal
    squashed: str | None  # a bounded function that the outputs come straight out of
    mixes_rows: bool  # a row's output depends on its place in the batch


class Memorizing(TypedDict):
    rows: int
    contradictory: int  # rows passed over, because the same inputs have another label
    trivial: float  # the loss of the best constant answer
    attempts: list[Attempt]  # the recipe's own learning rate first
    anatomy: Anatomy


class Evidence(TypedDict):
    name: str
    task: str  # a TaskKind
    labels: list[str]
    scale: float  # errors are of targets divided by this
    metric: str
    split: str  # random, group, time or given
    regularized: bool  # by any key of the recipe
    subgroups: list[str]  # those of the `levels` that the recipe declares
    samples: dict[str, Sample]
    findings: list[dict[str, str]]
    memorizing: Memorizing
    association: float  # the p-value of a permutation test of inputs against targets
    arms: dict[str, Arm]
