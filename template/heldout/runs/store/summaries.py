"""The parts of summary.json, and the page that is made from it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule
from torch.nn.parameter import is_lazy

from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.data.subsets import Subsets
from heldout.errors import UserError
from heldout.files import write_text
from heldout.module import Module
from heldout.runs import mistakes
from heldout.runs.store.folder import Run
from heldout.scoring import threshold
from heldout.scoring.intervals import ROUNDING, class_counts, intervals
from heldout.scoring.loop import centred, row_results, score_name
from heldout.scoring.results import RowResults

SCHEMA = "schema.json"
REASON_LENGTH = 300
COUNTED = ("train", "val", "test", "reserved", "unused")


def opening(
    recipe: Recipe, root: Path, data: LightningDataModule, module: LightningModule
) -> dict[str, Any]:
    """The summary of a run that is about to begin."""
    threshold.check(recipe.threshold, getattr(module, "task", None))
    summary: dict[str, Any] = {
        "status": "interrupted",  # which stays true if the process is killed
        "name": recipe.name,
        "task": str(module.task) if isinstance(module, Module) else type(module).__name__,
        "metric": module.task.metric if isinstance(module, Module) else None,
        "epochs": 0,
        "by_steps": is_by_steps(recipe),
        "best_epoch": None,
        "monitor_mode": None,
        "rows": {},
        **{split: {} for split in ("train", "val", "gap", "trivial")},
        "findings": [],
        "decay_groups": [],
        "cost": parameter_counts(module),
        "val_fingerprint": None,
        "root": str(root),
        "wandb": {},
    }
    if isinstance(module, Module):
        scaled = "the preprocessed inputs and targets" if isinstance(data, Data) else "the batches"
        summary["penalty"] = (
            f"Decoupled decay {recipe.optimizer.weight_decay:g}, L2 {recipe.optimizer.l2:g} and "
            f"L1 {recipe.optimizer.l1:g} act on the mean loss, in the units of {scaled}. Biases "
            "(the intercept too), gains and embeddings are exempt from all three."
        )
    if isinstance(data, Data):
        prepared = data.prepared
        counts = {split: len(prepared.index(split)) for split in COUNTED}
        summary["rows"] = {s: n for s, n in counts.items() if n or s in ("train", "val", "test")}
        ids = np.sort(prepared.row_ids("val")).tobytes() + str(prepared.settings.target).encode()
        summary["val_fingerprint"] = hashlib.sha256(ids).hexdigest()[:16]
    return summary


def parameter_counts(module: LightningModule) -> dict[str, int]:
    parameters = [parameter for parameter in module.parameters() if not is_lazy(parameter)]
    return {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "trainable_parameters": sum(each.numel() for each in parameters if each.requires_grad),
    }


def is_by_steps(recipe: Recipe) -> bool:
    """Whether the run ends, or validates, at a number of steps and not of epochs."""
    trainer = recipe.trainer
    interval = trainer.get("val_check_interval")
    is_each_epoch = interval is None or (isinstance(interval, float) and interval == 1)
    return trainer.get("max_steps", -1) != -1 or not is_each_epoch


def reason_for(error: Exception) -> str:
    """Return the error as one line, for the summary's `not_checked` entry of a skipped check."""
    reason = " ".join(str(error).split())[:REASON_LENGTH]
    return reason if isinstance(error, UserError) else f"{type(error).__name__}: {reason}"


def of_split(logged: Mapping[str, float], split: str) -> dict[str, float]:
    """The scores logged as `val/loss` or `val_loss`, by their names."""
    # Lightning repeats a key that is logged both by step and by epoch, with the suffix `_epoch`.
    repeated = {f"{key}_epoch" for key in logged}
    names = {key: score_name(key, split) for key in logged if key not in repeated}
    return {name: logged[key] for key, name in names.items() if name != key}


def of_best(row: dict[str, float], monitor: str | None) -> dict[str, Any]:
    """The summary's scores, from the `row` of the history that best.ckpt holds."""
    if not row:
        return {}
    monitor = monitor or ("val_loss" if "val_loss" in row else "val/loss")
    val = of_split(row, "val") or {key: row[key] for key in [monitor] if key in row}
    best = {"monitor": monitor, "best_epoch": int(row["epoch"]), "best_step": int(row["step"])}
    # A `train_loss` that comes without a gap was logged in train mode, and does not compare.
    gap = {name: row[f"gap/{name}"] for name in val if f"gap/{name}" in row}
    return best | {"val": val, "train": {name: row[f"train/{name}"] for name in gap}, "gap": gap}


def add_intervals(summary: dict[str, Any], split: str, results: RowResults) -> None:
    """Add the intervals of a split's scores, and its rows by class."""
    scores, bounds = summary[split], {}
    for name, (low, high) in intervals(results).items():
        # A module may log a score of its own under one of our names.
        if name in scores and low - ROUNDING <= scores[name] <= high + ROUNDING:
            bounds[name] = [low, high]
    summary.setdefault("intervals", {})[split] = bounds
    summary.setdefault("classes", {})[split] = class_counts(results)


def add_further_intervals(
    summary: dict[str, Any], split: str, module: LightningModule, subsets: Subsets
) -> None:
    """Add the intervals of the scores on each loader of a split after its first."""
    scores = summary[split]
    for index in range(1, subsets.loader_count(split)):
        try:
            results = row_results(module, subsets, f"{split}:{index}")
        except Exception as error:  # a user's hooks may need the first loader's results too
            reason = f"the module cannot score this loader by itself: {reason_for(error)}"
            summary["not_checked"][f"intervals:{split}.{index}"] = reason
            continue
        suffix = f"/dataloader_idx_{index}"
        # The scores that heldout computes are named as the first loader's until they are logged.
        names = {name: name + suffix if name + suffix in scores else name for name in results.names}
        centred(results, {name: scores[full] for name, full in names.items() if full in scores})
        for name, bounds in intervals(results).items():
            if names[name] in scores:
                summary["intervals"][split].setdefault(names[name], bounds)


def write_report(run: Run) -> None:
    """Write report.html from what the folder holds."""
    from heldout.reports import run as run_report  # it loads matplotlib

    def stored(name: str) -> Any:
        file = run.path / name
        return json.loads(file.read_bytes()) if file.exists() else None

    recipe = (run.path / "recipe.yaml").read_text("utf-8")
    page = run_report.render(
        run.summary, run.history, recipe, stored(mistakes.FILE), stored(SCHEMA)
    )
    write_text(run.path / "report.html", page)
