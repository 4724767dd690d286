"""Every check that the guards can report. The reference page of checks is generated from this."""

from typing import Literal, NamedTuple

from heldout_callbacks.findings import Finding, Kind, Severity

# What a run must have for a check to be made. "Lightning" also implies a validation loop.
Needs = Literal["training", "evaluation", "Lightning", "test"]


class Entry(NamedTuple):
    """One check. Its findings are warnings unless the summary says otherwise."""

    id: str
    kind: Kind
    needs: Needs
    summary: str


_TABLE: dict[tuple[Kind, Needs], dict[str, str]] = {
    ("modes", "evaluation"): {
        "dropout-in-eval": "Dropout or a hand-written mask runs in evaluation. It is an error if "
        "the operation ignores eval mode.",
        "dropout-sampled-in-eval": "Dropout runs in evaluation for Monte Carlo sampling (a note).",
        "random-in-eval": "The model gives two answers for one input. A sample that torch draws "
        "on purpose, as a VAE's, is a note.",
        "batchnorm-learns-in-eval": "Held-out rows change running statistics or other buffers. "
        "It is an error if BatchNorm keeps what it learned in a validation step.",
        "weights-learn-in-eval": "An evaluation step changes the weights that are being trained.",
        "batch-statistics-in-eval": "BatchNorm normalizes by the batch in evaluation.",
        "rows-interact": "A row's output changes when the other rows of its batch do.",
        "autograd-in-eval": "Evaluation records a graph that nothing differentiates. Outside "
        "Lightning, where that is torch's default, it is a note.",
    },
    ("modes", "training"): {
        "dropout-off-in-training": "Dropout is idle in a part that is being trained.",
        "batchnorm-off-in-training": "A part with BatchNorm is trained wholly in eval mode.",
        "frozen-statistics-move": "A frozen layer's running statistics still move.",
        "mode-changed": "A layer changes mode in mid-run, with nothing frozen or released.",
        "dropout-rate-changed": "A dropout rate changes in mid-run.",
    },
    ("selection", "Lightning"): {
        "monitor-not-validation": "A monitored key is logged by the training loop. It is an error "
        "in `ValidationEarlyStopping`, and a note where it selects nothing.",
        "monitor-missing": "Nothing logs a monitored key.",
        "monitor-wrong-direction": "A monitor's `mode` seeks the worst value. It is an error if "
        "the metric object says so.",
        "monitor-direction-unknown": "`ValidationEarlyStopping` needs a `mode` (an error that "
        "cannot be waived).",
        "monitor-not-finite": "A monitored value is NaN or infinite.",
        "monitor-differs-between-ranks": "The processes monitor different values of a score.",
        "monitor-partial": "A monitored value covers only some of the validation batches.",
        "monitor-stale": "Weights are kept on the score of an earlier step.",
        "patience-within-epoch": "Patience can run out before one epoch has passed.",
        "metric-shared": "One metric object or counter serves two stages or loaders.",
        "metric-not-reset": "A score includes rows of an earlier pass.",
        "batch-mean": "A score changes when the same rows are batched differently, as a mean of "
        "each batch's F1 does. It is a note for a loss, or unless monitored or tested.",
        "best-lost-on-resume": "A resumed `ModelCheckpoint` has forgotten its best score.",
    },
    ("selection", "evaluation"): {
        "last-weights-tested": "The last weights are scored, though earlier ones were chosen.",
    },
    ("decay", "training"): {
        "exempt-decayed": "A bias or gain is decayed. It is a note where all parameters are "
        "decayed alike, unless that shrinks the gains.",
        "exemption-ignored": "A parameter that `no_weight_decay()` or `exempt` names is decayed.",
        "embedding-decayed": "An embedding is decayed (a note).",
        "coupled-decay": "`weight_decay` under Adam is an L2 penalty. A small one is a note.",
        "decay-not-applied": "A weight decay was asked for and reaches no parameter.",
        "ignored-group-key": "A parameter group has a key that its optimizer ignores.",
        "parameter-not-optimized": "A parameter gets gradients, but is in no optimizer.",
        "gradient-unused": "A part in eval mode gets gradients that nothing uses (a note).",
        "parameter-listed-twice": "An optimizer lists a tied weight twice (an error).",
        "parameter-in-two-optimizers": "Two optimizers apply one gradient.",
    },
    ("training", "training"): {
        "loss-broadcasts": "Predictions of shape (N, 1) meet targets of shape (N,).",
        "loss-wrong-input": "A loss gets probabilities for logits, or logits for "
        "log-probabilities.",
        "labels-not-shifted": "A next-token model is scored on copying its input.",
        "gradients-not-cleared": "A step also applies gradients that an earlier step applied.",
        "gradients-discarded": "Gradients are cleared before any step has applied them.",
        "parameter-never-learns": "An optimizer's layer gets no gradient or never moves. It is a "
        "note if the layer is small, or is a library's spare part.",
        "schedule-mismatch": "A learning-rate schedule does not end with the run, is never "
        "stepped, or is restored with an old length.",
        "epochs-repeat": "Every epoch has the same shuffle or the same random augmentation.",
        "one-class-batches": "Each training batch holds mostly one class.",
        "ranks-overlap": "Two processes train on the same rows.",
        "ranks-same-noise": "Every process draws the same random numbers (a note).",
    },
    ("training", "evaluation"): {
        "batchnorm-stale": "Running statistics do not describe the training batches. It is a "
        "note unless the momentum or the loss confirms it.",
    },
    ("data", "evaluation"): {
        "scale-differs": "Held-out inputs or targets are on another scale than training's.",
        "labels-swapped": "Held-out classes look like other training classes.",
        "class-missing": "Held-out rows have a label that no training row has.",
    },
    ("test_set", "test"): {
        "test-locked": "`trainer.test` is called before the test set is unlocked (an error).",
        "test-set-reused": "Other weights are scored on a test set in the ledger (an error).",
        "test-looks": "A test set has had several looks (a note).",
        "test-rows-seen": "Some of the test rows were in another test set that has been scored "
        "(a note).",
        "looks-not-compared": "The ledger has looks whose row hashes are not on this machine (a "
        "note).",
        "ledger-unusable": "The ledger cannot be read or written (an error).",
    },
    ("test_set", "evaluation"): {
        "split-redrawn": "A continued fit validates on rows that it was trained on.",
        "evaluation-inputs-change": "Held-out rows differ when they are read again. Sampled "
        "negatives, masked tokens and several random views are a note.",
        "rows-dropped": "`drop_last` or a limit leaves held-out rows unscored.",
        "rows-counted-twice": "Held-out rows repeat.",
        "padded-evaluation": "A distributed sampler repeats held-out rows, and the module lacks "
        "`drops_padding = True`.",
    },
    ("leakage", "test"): {
        "test-in-training": "Test rows are training rows, beyond chance (an error).",
        "test-in-validation": "Test rows are validation rows. It is an error if validation "
        "selected anything, and otherwise a note.",
    },
    ("leakage", "evaluation"): {
        "validation-in-training": "Validation rows are training rows, beyond chance. It is an "
        "error under Lightning, which says what a loader is for.",
        "groups-across-splits": "An id that fixes the label is in both splits.",
        "windows-overlap": "Held-out windows or forecast targets overlap those of training.",
        "scaler-saw-held-out": "A standard or min-max scaler was fitted before the split.",
    },
    ("leakage", "training"): {
        "ranks-split-differently": "The processes drew different splits (an error).",
        "target-in-inputs": "An input column is exactly the target in another form.",
        "future-tokens-seen": "A next-token model can see the token that it is to predict.",
    },
}

CHECKS = {
    check: Entry(check, kind, needs, summary)
    for (kind, needs), summaries in _TABLE.items()
    for check, summary in summaries.items()
}


def needing(*needs: Needs) -> set[str]:
    """The ids of the checks that need one of these."""
    return {entry.id for entry in CHECKS.values() if entry.needs in needs}


def of_kind(kind: Kind) -> tuple[str, ...]:
    return tuple(entry.id for entry in CHECKS.values() if entry.kind == kind)


def finding(check: str, severity: Severity, where: str, message: str, fix: str = "") -> Finding:
    """Make a finding of a check in the catalogue, which supplies its kind."""
    return Finding(check, CHECKS[check].kind, severity, where, message, fix)
