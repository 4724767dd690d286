"""What goes into summary.json: at the start, at each save, and at the end."""

import hashlib
from collections.abc import Sized
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from heldout.callbacks.matched import matched_batches
from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.module import Module
from heldout.reports import run as run_report
from heldout.runs import hardware, parts, scores
from heldout.runs.folder import Run, write_text

SPLITS = ("train", "val", "test", "reserved", "unused")


def opening(
    recipe: Recipe, root: Path, data: LightningDataModule, module: LightningModule
) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "status": "interrupted",  # which stays true if the process is killed
        "name": recipe.name,
        "task": str(module.task) if isinstance(module, Module) else type(module).__name__,
        "metric": module.task.metric if isinstance(module, Module) else None,
        "epochs": 0,
        "best_epoch": None,
        "rows": {},
        **{split: {} for split in ("train", "val", "gap", "trivial")},
        "findings": [],
        "decay_groups": [],
        "cost": {"parameters": sum(parameter.numel() for parameter in module.parameters())},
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
        counts = {split: len(prepared.index(split)) for split in SPLITS}
        summary["rows"] = {s: n for s, n in counts.items() if n or s in ("train", "val", "test")}
        ids = np.sort(prepared.row_ids("val")).tobytes() + str(prepared.settings.target).encode()
        summary["val_fingerprint"] = hashlib.sha256(ids).hexdigest()[:16]
    return summary


def of_best(row: dict[str, float], monitor: str | None) -> dict[str, Any]:
    """From the validation that best.ckpt holds."""
    if not row:
        return {}
    monitor = monitor or ("val_loss" if "val_loss" in row else "val/loss")
    val = scores.of_split(row, "val") or {monitor: row[monitor]}
    best = {"monitor": monitor, "best_epoch": int(row["epoch"]), "best_step": int(row["step"])}
    best |= {"val": val}
    # A `train_loss` that comes without a gap was logged in train mode, and does not compare.
    if gap := scores.of_split(row, "gap"):
        best |= {"train": scores.of_split(row, "train"), "gap": gap}
    return best


def closing(
    recipe: Recipe,
    run: Run,
    data: LightningDataModule,
    module: LightningModule,
    summary: dict[str, Any],
) -> dict[str, Any]:
    ending: dict[str, Any] = {}
    if summary["metric"] not in summary["val"]:
        ending["metric"] = "loss" if "loss" in summary["val"] else next(iter(summary["val"]))
    if not isinstance(data, Data):
        loaders = {"train": module.trainer.train_dataloader, "val": module.trainer.val_dataloaders}
        sets = {split: getattr(loader, "dataset", None) for split, loader in loaders.items()}
        ending["rows"] = {s: len(rows) for s, rows in sets.items() if isinstance(rows, Sized)}
    if not isinstance(module, Module):
        ending |= _matched(recipe, run, data, module, summary)
    elif isinstance(data, Data):
        ending["trivial"] = scores.trivial(module, data)
    return ending


def write_report(run: Run) -> None:
    page = run_report.render(
        run.summary, run.history, (run.path / "recipe.yaml").read_text("utf-8")
    )
    write_text(run.path / "report.html", page)


def _matched(
    recipe: Recipe,
    run: Run,
    data: LightningDataModule,
    module: LightningModule,
    summary: dict[str, Any],
) -> dict[str, Any]:
    """A user's own module: its validation_step on training rows, at the best weights."""
    batches = matched_batches(data, module.trainer.train_dataloader)
    if not batches:
        return {}
    trainer = Trainer(**hardware.one_device(recipe, module.trainer.strategy.root_device))
    logged = trainer.validate(parts.load(run), batches, verbose=False)[0]
    train = scores.of_split(logged, "val") or dict(logged)
    val = summary["val"]
    return {"train": train, "gap": {k: val[k] - train[k] for k in val if k in train}}
