"""What a diagnosis measures, as plain values that JSON can hold. Nothing here is a judgement.

Scores are kept as skill: 0 for the trivial model and 1 for a perfect one. Each is a list of
jackknife pseudo-values, one for each block of rows, so that any difference has an interval.
"""

from typing import Any, TypedDict

SPLITS = ("train", "reserved", "val")  # never the test rows
HELD_OUT = ("reserved", "val")
NARROW = 8  # with fewer units than this, a layer may be dead by chance: a lack of capacity

# The arms that are trained.
BASELINE = "baseline"
UPDATES = "more updates"
CAPACITY = "more capacity"
LOOSER = "less regularization"
TOGETHER = "updates, capacity and less regularization"
TIGHTER = "more regularization"
HALF_DATA = "half the rows"
ALL_DATA = "all the rows"
LOWER_RATE = "a lower learning rate"
HIGHER_RATE = "a higher learning rate"
BUILT_IN = "the built-in network and loss"
DROPPED = "the suspect columns dropped"
MOMENTUM = "BatchNorm's usual momentum"
# The baseline's weights, scored in another way.
RECOMPUTED = "BatchNorm's statistics recomputed"
# Models of other kinds.
LINEAR = "a linear model"
TREES = "boosted trees"

BySplit = dict[str, list[float]]


class Fit(TypedDict):
    """One run, or one model of another kind."""

    rows: int  # that it was trained on
    kept: BySplit  # the skill of the checkpoint that the run chose
    last: BySplit
    history: list[dict[str, float]]
    steps: int
    best_step: int
    cpu_seconds: float


class Arm(TypedDict):
    change: dict[str, Any] | None  # None if no network was trained for it
    fits: list[Fit]  # one for each seed that finished
    error: str | None


class Baseline(TypedDict):
    """What is measured on the baseline's first seed alone."""

    metric: str
    trivial: float  # the metric at a skill of 0
    perfect: float  # and at a skill of 1
    loss: BySplit
    shuffled_loss: BySplit  # with each input given another row's target; empty if it has none
    recomputed_loss: BySplit  # with BatchNorm's statistics taken anew; empty if it has none
    train_mode_loss: float | None  # on the training rows, with dropout on
    relabelled: list[float]  # validation accuracy as it is, and with the labels matched up anew


class Subgroup(TypedDict):
    """The held-out rows with one value of a column, or of one class."""

    column: str | None  # None for a class
    level: str
    declared: bool
    rows: int
    train_fraction: float
    val_fraction: float
    even_fraction: float  # if all the column's values were equally common
    skill: float  # in squared error, against the subgroup's own class frequencies or mean
    rest: float  # the same, on the other rows
    rest_drop: float  # what those lose from reserved to validation rows
    excess: tuple[float, float, float]  # an Estimate: its error less theirs, over the trivial one
    ratio: float  # its error over theirs


class Attempt(TypedDict):
    """Memorizing the tiny batch at one learning rate."""

    scale: float  # times the recipe's own rate
    losses: list[float | None]  # at each update; None is not finite
    memorized: bool
    dead: float  # at the end, the largest fraction of one layer's units that never fire


class Anatomy(TypedDict):
    """The network in its first updates."""

    lr: float
    usual_lr: float  # for its kind of optimizer
    parameters: int
    frozen: dict[str, int]  # these two: how many values, by name
    unmoved: dict[str, int]
    gradients: dict[str, float | None]  # the norm for each weight matrix
    narrowest: int  # the fewest units in a hidden layer, or 0 if there is none
    dead: float
    saturated: float
    largest: float  # the standard deviation of the last layer's outputs
    clones: list[str]  # layers whose units all start equal
    mixes_rows: bool  # the loss depends on the order of the rows in a batch


class Memorizing(TypedDict):
    rows: int
    attempts: list[Attempt]  # the recipe's own learning rate first
    anatomy: Anatomy


class Evidence(TypedDict):
    name: str
    split: str  # random, group, time or given
    regularized: bool  # by any setting that is known
    audited: bool  # whether there were raw rows to audit
    rows: dict[str, int]  # that are scored, by split
    findings: list[dict[str, Any]]  # the audit's have a `remedy` and a `size` too
    memorizing: Memorizing | None
    association: float | None  # the p-value of a permutation test of inputs against targets
    baseline: Baseline | None  # None if it never finished
    subgroups: list[Subgroup]
    arms: dict[str, Arm]
    untried: list[str]  # what could not be tried, and what to add so that it can
