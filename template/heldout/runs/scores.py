"""The scores in a summary: picked from what was logged, or of a model that learned nothing."""

import re
from collections.abc import Mapping

from heldout.data.datamodule import Data
from heldout.module import Module


def of_split(logged: Mapping[str, float], split: str) -> dict[str, float]:
    """`val/loss` or `val_loss` as `loss`."""
    matches = ((re.fullmatch(rf"{split}[/_](.+)", key), value) for key, value in logged.items())
    return {match[1]: value for match, value in matches if match}


def trivial(module: Module, data: Data) -> dict[str, float]:
    """The validation scores of always answering with the training rows' class shares or mean."""
    seen, target = (data.batches(split).targets for split in ("train", "val"))
    task = module.task
    if task.kind == "multiclass":
        output = (seen.bincount(minlength=task.outputs).clamp(min=0.5) / len(seen)).log()
    else:
        output = seen.float().reshape(len(seen), -1).mean(0)
        output = output if task.kind == "regression" else output.logit(eps=0.5 / len(seen))
    outputs = output.to(module.device).expand(len(target), -1)
    was_training, module.training = module.training, False  # no label smoothing
    try:
        scores = module.scores(outputs, target.to(module.device))
    except (RuntimeError, IndexError, ValueError):
        return {}  # a subclass gives the outputs another shape and meaning
    finally:
        module.training = was_training
    return {name: float(value) for name, value in scores.items()}
