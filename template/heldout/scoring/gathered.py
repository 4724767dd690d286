"""What the steps of one pass return for each row, gathered over batches and processes."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heldout.errors import UserError
from heldout.scoring.collected import Collected
from heldout.scoring.results import RowResults, Supervised

SCORE = "score:"  # begins the name of a column that holds one score of each row


class Gathered:
    """Takes each batch and what the scoring step returned for it.

    Any module's step may return `losses`, one for each row, with their `weights` and with more
    such values in `scores`. A `Supervised` module's step may return `outputs` and `target` instead.
    If it returns none of these, the module's network is run on the batch.
    """

    def __init__(self, module: Any) -> None:
        self.module, self.is_supervised = module, isinstance(module, Supervised)
        self.columns: dict[str, Collected] = defaultdict(Collected)

    def add(self, returned: Any, batch: Any) -> None:
        returned = returned if isinstance(returned, Mapping) else {}
        is_pair = self.is_supervised and isinstance(batch, tuple | list) and len(batch) in (2, 3)
        columns = self._columns(returned)
        if is_pair and not columns:
            outputs = self.module.evaluate(batch[0])
            columns = self._columns(self.module.task.row_results(outputs, batch[1]))
        if is_pair and len(batch) == 3:  # data.weight
            columns["weights"] = columns.get("weights", 1) * batch[2]
        for name, column in columns.items():
            self.columns[name].add(column)

    def results(self, loader: Any = None) -> RowResults | None:
        """The results of all processes, with each row once and as its own group. None if empty."""
        columns = {name: part.take() for name, part in self.columns.items()}
        if not columns:
            return None
        sampler: Any = getattr(loader, "shard", None) or getattr(loader, "sampler", None)
        if getattr(sampler, "num_replicas", 1) > 1:
            # Row k of rank r is row k * world + r. Those beyond the last only even out the ranks.
            shards, rows = self.module.all_gather(columns), len(sampler.dataset)
            columns = {name: x.transpose(0, 1).flatten(0, 1)[:rows] for name, x in shards.items()}
        results = RowResults(np.arange(len(next(iter(columns.values())))), module=self.module)
        results.outputs, results.target = columns.pop("outputs", None), columns.pop("target", None)
        values = {name: column.cpu().double().numpy() for name, column in columns.items()}
        results.weights = values.pop("weights", None)
        if results.weights is not None:
            for column in values.values():
                column[results.weights == 0] = 0  # the mean over no tokens is often NaN
        results.row_scores = {name.removeprefix(SCORE): column for name, column in values.items()}
        return results

    def _columns(self, returned: Mapping[str, Any]) -> dict[str, Tensor]:
        columns = {}
        if self.is_supervised and {"outputs", "target"} <= returned.keys():
            outputs = returned["outputs"]
            outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
            columns["outputs"] = outputs[:, None] if outputs.ndim == 1 else outputs
            columns["target"] = returned["target"]
        losses = returned.get("losses")
        if isinstance(losses, Tensor) and losses.ndim > 1:
            # No error, since a module that logs its own scores may mean something else by the name.
            warnings.warn(
                f"the step's `losses` have shape {tuple(losses.shape)}, and are not scored. "
                "Return one value for each row.",
                stacklevel=1,
            )
        elif isinstance(losses, Tensor) and losses.ndim == 1:
            columns[f"{SCORE}loss"] = losses
            for name, values in returned.get("scores", {}).items():
                columns[f"{SCORE}{name}"] = _for_each_row(name, values, losses)
            if "weights" in returned:
                columns["weights"] = _for_each_row("weights", returned["weights"], losses)
        return columns


def _for_each_row(name: str, values: Tensor, losses: Tensor) -> Tensor:
    if values.numel() != len(losses):
        raise UserError(
            f"the step's {name!r} has shape {tuple(values.shape)}, beside {len(losses)} losses.\n"
            "  Return one value for each row. Log a score of the whole batch with self.log."
        )
    return values.reshape(losses.shape)
