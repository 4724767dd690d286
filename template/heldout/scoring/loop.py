"""The one evaluation loop: a module's own `validation_step`, on any rows, outside Lightning's."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torchmetrics import Metric

from heldout.data.subsets import Subsets
from heldout.scoring.collected import Collected
from heldout.scoring.results import RowResults, Supervised

BLOCKS, BLOCK_ROWS = 32, 16  # at most and, where there are rows enough, at least


class Gathered:
    """The outputs, targets and weights of one pass, if the module is `Supervised`."""

    def __init__(self, module: Any) -> None:
        self.module = module if isinstance(module, Supervised) else None
        self.columns: dict[str, Collected] = defaultdict(Collected)

    def add(self, returned: Any, batch: Any) -> None:
        if self.module is None:
            return
        is_pair = isinstance(batch, tuple | list) and len(batch) in (2, 3)
        if not (isinstance(returned, Mapping) and {"outputs", "target"} <= returned.keys()):
            if not is_pair:
                return
            returned = {"outputs": self.module.evaluate(batch[0]), "target": batch[1]}
        outputs = returned["outputs"]
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        self.columns["outputs"].add(outputs[:, None] if outputs.ndim == 1 else outputs)
        self.columns["target"].add(returned["target"])
        if is_pair and len(batch) == 3:
            self.columns["weights"].add(batch[2])

    def results(self, loader: Any) -> RowResults | None:
        """Of all processes, with each row once and taken as independent."""
        if not (columns := {name: part.take() for name, part in self.columns.items()}):
            return None
        sampler: Any = getattr(loader, "shard", None) or getattr(loader, "sampler", None)
        if getattr(sampler, "num_replicas", 1) > 1:
            # Row k of rank r is row k * world + r. Those beyond the last only even out the ranks.
            shards, rows = self.module.all_gather(columns), len(sampler.dataset)  # type: ignore[union-attr]
            columns = {name: x.transpose(0, 1).flatten(0, 1)[:rows] for name, x in shards.items()}
        outputs, target = columns["outputs"], columns["target"]
        weights = columns["weights"].cpu().double().numpy() if "weights" in columns else None
        return RowResults(np.arange(len(target)), False, {}, self.module, outputs, target, weights)


@torch.no_grad()
def run_pass(
    module: LightningModule, batches: Iterable[Any], epoch_hooks: bool = True
) -> tuple[RowResults | None, dict[str, float]]:
    """The outputs of a `Supervised` module, and the validation scores that the steps logged.

    The module is in eval mode and has a Trainer. Its state and the random generators stay as
    they were. Without `epoch_hooks`, nothing but `validation_step` is called.
    """
    trainer, gathered, log = module.trainer, Gathered(module), _Log()
    stand_in = _stand_in(module)
    stand_in.log = log.add
    with isolate_rng(include_cuda=module.device.type == "cuda"):
        if epoch_hooks:
            stand_in.on_validation_start()
            stand_in.on_validation_epoch_start()
        for index, batch in enumerate(batches):
            batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            log.batch = batch = trainer.strategy.batch_to_device(batch)
            with trainer.precision_plugin.val_step_context():
                gathered.add(stand_in.validation_step(batch, index), batch)
        if epoch_hooks:
            stand_in.on_validation_epoch_end()
    return gathered.results(batches), log.scores()


def row_results(
    module: LightningModule,
    subsets: Subsets,
    split: str,
    positions: np.ndarray | None = None,
    whole: tuple[RowResults | None, dict[str, float]] | None = None,
) -> RowResults:
    """Of these rows of a split, or all of them. `whole` is their `run_pass`, if already made."""
    positions = np.arange(subsets.size(split)) if positions is None else np.asarray(positions)
    results, logged = whole or run_pass(module, subsets.loader(split, positions))
    if results is None:
        results = RowResults(positions)
    positions = positions[: len(results)]  # trainer.limit_val_batches keeps the first rows
    results.groups, results.in_time = subsets.groups(split)[positions], subsets.in_time(split)
    if not logged:
        return results
    # What is only logged has no value for each row. So blocks of rows are scored one by one.
    distinct, group = np.unique(results.groups, return_inverse=True)
    count = min(len(distinct), BLOCKS, max(len(group) // BLOCK_ROWS, min(len(group) // 2, 8), 1))
    order = np.arange(len(distinct))
    order = order if results.in_time else np.random.default_rng(0).permutation(order)
    results.groups = block = order[group] * count // len(distinct)
    each = [run_pass(module, subsets.loader(split, positions[block == b]))[1] for b in range(count)]
    for name, score in logged.items():
        values = np.array([scores.get(name, np.nan) for scores in each])[block]
        # A score such as AUROC is not the mean of its blocks' scores, but varies as they do.
        results.logged[name] = values - values.mean() + score
    return results


def trivial_results(results: RowResults, subsets: Subsets) -> RowResults | None:
    """The same rows, each given the best answer that ignores its inputs."""
    if results.outputs is None or results.outputs.shape[1:] != (results.module.task.outputs,):
        return None  # a subclass gives the outputs another shape and meaning
    answer = results.module.task.trivial(*subsets.training_targets()).to(results.outputs)
    return replace(results, outputs=answer.expand_as(results.outputs), logged={})


def score_name(key: str, split: str = "val") -> str:
    """`val/loss` or `val_loss` as `loss`."""
    return re.sub(rf"^{split}[/_]", "", key)


class _Log:
    """Takes the place of `self.log`, and reduces over the pass as that would."""

    def __init__(self) -> None:
        self.batch: Any = None
        self.entries: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        self.reductions: dict[str, Any] = {}

    def add(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        size = options.get("batch_size") or isinstance(value, Metric) or self._batch_size()
        self.entries[name].append((value, size))
        self.reductions[name] = options.get("reduce_fx", "mean")

    def _batch_size(self) -> int:
        return 1 if self.batch is None else extract_batch_size(self.batch)

    def scores(self) -> dict[str, float]:
        return {score_name(name): self._reduced(name) for name in self.entries}

    def _reduced(self, name: str) -> float:
        values, sizes = zip(*self.entries[name], strict=True)
        if isinstance(values[-1], Metric):
            return float(values[-1].compute())
        numbers, how = [float(value) for value in values], self.reductions[name]
        reduce = {"sum": sum, "max": max, "min": min}.get(getattr(how, "__name__", how))
        return float(reduce(numbers) if reduce else np.average(numbers, weights=sizes))  # type: ignore[operator]


def _stand_in(module: LightningModule) -> Any:
    """The same networks, with metrics, lists and counters of its own for the steps to fill."""
    clone = copy.copy(module)
    vars(clone).update({name: _own(value) for name, value in vars(clone).items()})
    for holder in (clone._modules, clone._buffers):
        holder.update({name: _own(value) for name, value in holder.items()})
    clone._trainer = module._trainer
    return clone


def _own(value: Any) -> Any:
    if isinstance(value, list | set) or type(value) in (dict, defaultdict):
        return copy.copy(value)
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, nn.Module) and next(value.parameters(), None) is None:
        value = copy.deepcopy(value)
        for metric in (part for part in value.modules() if isinstance(part, Metric)):
            metric.reset()
    return value
