"""What heldout adds to a fit, in a run or in your own Trainer: matched scores and the objective."""

from heldout.callbacks.evaluation import Evaluation
from heldout.callbacks.objective import Objective

__all__ = ["Evaluation", "Objective"]
