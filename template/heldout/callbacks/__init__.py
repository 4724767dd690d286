"""Callbacks that log comparable training and validation scores, and the training objective."""

from heldout.callbacks.evaluation import Evaluation
from heldout.callbacks.objective import Objective

__all__ = ["Evaluation", "Objective"]
