"""What heldout adds to a fit, in a run or in your own Trainer: matched scores and the objective."""

from typing import Any

from lightning.pytorch import Callback

from heldout.callbacks.evaluation import Evaluation
from heldout.callbacks.objective import Objective

__all__ = ["Evaluation", "Objective", "missing_from"]


def missing_from(trainer: Any) -> list[Callback]:
    """New instances of those that the Trainer lacks. One that it has must stay, with its state."""
    kinds = (Objective, Evaluation)
    return [kind() for kind in kinds if not any(isinstance(c, kind) for c in trainer.callbacks)]
