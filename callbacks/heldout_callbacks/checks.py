"""The checks that work in any training loop, with or without Lightning."""

from heldout_callbacks.decay.check import Decay
from heldout_callbacks.findings import Reporter
from heldout_callbacks.leakage.check import Leakage
from heldout_callbacks.leakage.epochs import Epochs
from heldout_callbacks.modes.check import Modes
from heldout_callbacks.observe.run import Check
from heldout_callbacks.selection.kept_weights import KeptWeights
from heldout_callbacks.training.check import Training
from heldout_callbacks.training.gradients import Gradients
from heldout_callbacks.training.next_token import NextToken


def checks_of_any_loop(reporter: Reporter) -> list[Check]:
    kinds = Modes, Decay, Training, Gradients, NextToken, KeptWeights, Leakage, Epochs
    return [kind(reporter) for kind in kinds]
