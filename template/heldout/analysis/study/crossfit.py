"""Score a run on rows that did not choose its epoch, and say how much that depends on the rows.

The best of many noisy epochs looks better than it is on the rows that chose it. So each half of
validation chooses an epoch, and is scored at the other half's.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from heldout import stats
from heldout.analysis.study.jobs import Trained, outputs_of
from heldout.data.datamodule import Data
from heldout.module import Module
from heldout.runs import checkpoints, hardware, scores
from heldout_callbacks import ValidationEarlyStopping


@dataclass
class Scored:
    """One run's score. Without pseudo-values, the rows behind it are unknown."""

    metric: str
    score: float
    pseudo_values: np.ndarray | None = None
    rows: str | None = None  # equal for runs that were scored on the same rows


class Halves(Callback):
    """Keeps each validation row's output at the epoch that the other half of the rows prefers."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking or not isinstance(module, Module) or "val" not in module.scored:
            return
        outputs, target = module.scored["val"]
        state = self.state = self.state or self._opening(trainer, outputs, target)
        if not torch.equal(state["target"], target.cpu()):
            return  # the loader shuffles. The count of validations then falls short.
        state["validations"] += 1
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        stopper = [each for each in callbacks if isinstance(each, ValidationEarlyStopping)][-1]
        name = str(stopper.monitor).removeprefix("val/")
        sign = -1 if stopper.mode == "max" else 1
        if name != "loss" and name not in module.metrics():
            name, sign = "loss", 1
        score = scorer(module, name)
        second = torch.from_numpy(stats.second_half(state["blocks"].numpy()))
        for half, choosing in enumerate((~second, second)):
            badness = sign * score(outputs[choosing], target[choosing]) if second.any() else np.nan
            # A half that cannot be scored, having one class or no rows, follows the whole.
            if badness < state["best"][half] or (np.isnan(badness) and stopper.improved):
                state["best"][half] = float(np.fmin(badness, state["best"][half]))
                state["outputs"][~choosing] = outputs[~choosing].cpu()

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict

    def _opening(self, trainer: Trainer, outputs: Tensor, target: Tensor) -> dict[str, Any]:
        data = getattr(trainer, "datamodule", None)
        units = data.prepared.units("val") if isinstance(data, Data) else np.arange(len(target))
        return {
            "outputs": outputs.to("cpu", copy=True),
            "target": target.cpu(),
            # trainer.limit_val_batches keeps the first rows.
            "blocks": torch.from_numpy(stats.blocks(units[: len(target)]).astype(np.int16)),
            "best": [float("inf")] * 2,
            "validations": 0,
        }


def scorer(module: Module, name: str) -> Callable[[Tensor, Tensor], float]:
    """One of the module's scores, without paying for the others."""
    return lambda outputs, target: float(module.scores(outputs, target, only=name)[name])


@torch.no_grad()
def score_run(trained: Trained, metric: str) -> Scored:
    """On the fold if the run has one, else on its validation rows."""
    module, run = trained.module, trained.run
    by_row = isinstance(module, Module) and metric in ("loss", *module.metrics())
    if trained.recipe.data.folds:
        data: Any = trained.data
        if not by_row:
            trainer = Trainer(**hardware.one_device(trained.recipe))
            logged = trainer.validate(module, data.batches("reserved"), verbose=False)[0]
            return Scored(metric, (scores.of_split(logged, "val") or logged)[metric])
        blocks = stats.blocks(data.prepared.units("reserved"))
        outputs, target = outputs_of(module.to(trained.device), data.batches("reserved"))
        scored = _by_block(module.cpu(), metric, outputs.cpu(), target.cpu(), blocks)
        return Scored(metric, *scored, "fold")
    kept = checkpoints.read(run.last)["callbacks"].get(Halves().state_key)
    if not (by_row and kept and kept["validations"] == len(run.history)):
        score = run.summary["val"][metric]
        return Scored(metric, np.nan if score is None else score)
    outputs, target, blocks = kept["outputs"], kept["target"], kept["blocks"].numpy()
    # The built-in rows were checked beforehand. A user's data module may draw them from the seed.
    rows = hashlib.sha256(target.double().numpy().tobytes()).hexdigest()
    scored = _by_block(module, metric, outputs, target, blocks, halved=True)
    return Scored(metric, *scored, rows if trained.recipe.datamodule else str(len(target)))


def _by_block(
    module: Any,
    metric: str,
    outputs: Tensor,
    target: Tensor,
    blocks: np.ndarray,
    halved: bool = False,
) -> tuple[float, np.ndarray]:
    score = scorer(module, metric)

    def jackknife(part: np.ndarray) -> np.ndarray:
        some, truth, own = outputs[part], target[part], blocks[part]
        return stats.pseudo_values(lambda kept: score(some[kept], truth[kept]), own - own.min())

    second = stats.second_half(blocks)
    if halved and metric == "auroc" and second.any():
        # Ranking one epoch's outputs against another's would count their shift as error.
        values = stats.joined([jackknife(~second), jackknife(second)])
        if np.isfinite(values).all():
            return float(values.mean()), values
    return score(outputs, target), jackknife(np.ones(len(blocks), bool))
