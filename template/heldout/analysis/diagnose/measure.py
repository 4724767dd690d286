"""Score weights on fixed samples of the training, reserved and validation rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from heldout import stats
from heldout.analysis.diagnose.evidence import SPLITS, Fit, Sample, Scored
from heldout.analysis.study.jobs import Trained, outputs_of
from heldout.callbacks.matched import sample
from heldout.data.datamodule import Data
from heldout.data.prepare import Prepared
from heldout.module import Module
from heldout.runs import parts, randomness
from heldout.runs.quiet import no_chatter
from heldout.task import Task

HELD_OUT_ROWS = 10_000  # of each split: more would narrow no interval that matters
MAX_LEVELS = 30  # in a column that is searched for subgroups without being declared
WORST = 1e6  # the error of a prediction that is not finite


def positions(prepared: Prepared, split: str) -> Tensor:
    rows = len(prepared.index(split))
    if split == "train":
        return sample(rows)
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return order[:HELD_OUT_ROWS].sort().values


def sampled(prepared: Prepared, split: str) -> np.ndarray:
    """The same rows, as an index into the whole table."""
    return prepared.index(split)[positions(prepared, split).numpy()]


def split_kind(prepared: Prepared) -> str:
    settings, given = prepared.settings, prepared.rows.given
    if given is not None and (given[prepared.index("val")] == "val").any():
        return "given"
    return "time" if settings.time else "group" if settings.group else "random"


def truth(task: Task, targets: np.ndarray) -> np.ndarray:
    """What a perfect model would predict, a row for each target."""
    if task.kind == "multiclass":
        return (targets[:, None] == np.arange(task.outputs)).astype(float)
    return targets.reshape(len(targets), -1).astype(float)


def errors(task: Task, prediction: np.ndarray, targets: np.ndarray) -> list[float]:
    squares = (prediction.reshape(-1, task.outputs) - truth(task, targets)) ** 2
    return np.nan_to_num(squares.sum(1) / task.scale**2, nan=WORST).clip(max=WORST).tolist()


def trivial_errors(prepared: Prepared, split: str) -> list[float]:
    task, train = prepared.task, prepared.targets[prepared.index("train")]
    if task.kind == "multiclass":
        usual = np.bincount(train, minlength=task.outputs) / len(train)
    else:
        usual = truth(task, train).mean(0)
    return errors(task, usual, prepared.targets[sampled(prepared, split)])


def fitted(prepared: Prepared, train_errors: list[float]) -> float:
    return 1 - sum(train_errors) / max(sum(trivial_errors(prepared, "train")), 1e-12)


def samples(prepared: Prepared) -> dict[str, Sample]:
    table = prepared.rows.table
    found: dict[str, Sample] = {}
    columns = _subgroup_columns(prepared)
    for split in SPLITS:
        chosen, index = positions(prepared, split).numpy(), sampled(prepared, split)
        found[split] = {
            "blocks": stats.blocks(prepared.units(split)[chosen]).tolist(),
            "targets": prepared.targets[index].tolist(),
            "trivial": trivial_errors(prepared, split),
            "levels": {name: _levels(table[name], index, cuts) for name, cuts in columns.items()},
        }
    return found


def measure(scale: float, trained: Trained) -> Fit:
    """Runs in the worker. `scale` is the baseline's: a run on other rows has fitted its own."""
    data: Any = trained.data
    run, summary = trained.run, trained.run.summary
    module: Any = trained.module
    with no_chatter():
        kept = last = _scored(module.to(trained.device), data, scale)
        if summary["best_step"] != summary["cost"]["steps"]:
            final: Any = parts.load(run.last)
            last = _scored(final.to(trained.device), data, scale)
            # Validation rows of another kind may choose weights that have learnt nothing yet.
            better = sum(last["errors"]["reserved"]) < sum(kept["errors"]["reserved"])
            if better and split_kind(data.prepared) in ("given", "time"):
                module, kept = final, last
        with _dropout_on(module):
            noisy = _outputs(module, data, "train")
    history = [
        {k: v for k, v in row.items() if k.endswith(("step", "loss"))} for row in run.history
    ]
    return {
        "rows": summary["rows"]["train"],
        "kept": kept,
        "last": last,
        "train_mode_loss": float(module.loss(*noisy)),
        "history": history,
        "cost": summary["cost"],
    }


def _scored(module: Module, data: Data, scale: float) -> Scored:
    prepared, found, scores = data.prepared, {}, {}
    for split in SPLITS:
        outputs, target = _outputs(module, data, split)
        targets = prepared.targets[sampled(prepared, split)]
        prediction = module.prediction(outputs.double()).cpu().numpy()
        found[split] = errors(prepared.task, prediction, targets)
        # torchmetrics refuses R² for one row.
        named = module.scores(outputs, target) if len(target) > 1 else {}
        scores[split] = {name: float(value) for name, value in named.items()}
    factor = (prepared.task.scale / scale) ** 2
    common = {split: [error * factor for error in each] for split, each in found.items()}
    return {"errors": common, "scores": scores, "fitted": fitted(prepared, found["train"])}


def _outputs(module: Module, data: Data, split: str) -> tuple[Tensor, Tensor]:
    return outputs_of(module, data.batches(split, positions(data.prepared, split)))


@contextmanager
def _dropout_on(module: nn.Module) -> Iterator[None]:
    for part in module.modules():
        part.training = not isinstance(part, _NormBase)
    with randomness.kept():
        randomness.seed(0)
        yield
    module.eval()


def _subgroup_columns(prepared: Prepared) -> dict[str, np.ndarray | None]:
    """The declared columns, and a table's categories. Many numbers are cut at their quartiles."""
    table, settings, train = prepared.rows.table, prepared.settings, prepared.index("train")
    features = prepared.rows.features if settings.modality == "table" else []
    texts = [name for name in features if pa.types.is_string(table[name].type)]
    columns: dict[str, np.ndarray | None] = {}
    for name in (*settings.subgroups, *texts):
        values = table[name].take(train)
        few = pc.count_distinct(values).as_py() <= MAX_LEVELS
        if not few and pa.types.is_floating(values.type):
            columns[name] = np.unique(np.nanquantile(values.to_numpy(), [0.25, 0.5, 0.75]))
        elif few or name in settings.subgroups:
            columns[name] = None
    return columns


def _levels(column: pa.ChunkedArray, index: np.ndarray, cuts: np.ndarray | None) -> list[str]:
    values = column.take(index)
    if cuts is None:
        return values.cast(pa.string()).fill_null("missing").to_pylist()
    edges = [f"{edge:.4g}" for edge in (-np.inf, *cuts, np.inf)]
    names = np.array([f"{edges[n]} to {edges[n + 1]}" for n in range(len(cuts) + 1)])
    numbers = values.to_numpy()
    return np.where(np.isnan(numbers), "missing", names[np.searchsorted(cuts, numbers)]).tolist()
