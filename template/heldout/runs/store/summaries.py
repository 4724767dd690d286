"""What goes into summary.json: at the start, at each save, and at the end."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule

from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.data.subsets import NoSubsets
from heldout.files import write_text
from heldout.module import Module
from heldout.reports import run as run_report
from heldout.runs import decision, mistakes
from heldout.runs.store import reference
from heldout.runs.store.folder import Run
from heldout.runs.trained import Trained
from heldout.scoring import threshold
from heldout.scoring.intervals import class_counts, intervals
from heldout.scoring.loop import run_pass, score_name
from heldout.scoring.results import RowResults, Supervised

SPLITS = ("train", "val", "test", "reserved", "unused")


def opening(
    recipe: Recipe, root: Path, data: LightningDataModule, module: LightningModule
) -> dict[str, Any]:
    threshold.check(recipe.threshold, getattr(module, "task", None))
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


def of_split(logged: Mapping[str, float], split: str) -> dict[str, float]:
    """The scores logged as `val/loss` or `val_loss`, by their names."""
    return {score_name(k, split): v for k, v in logged.items() if score_name(k, split) != k}


def of_best(row: dict[str, float], monitor: str | None) -> dict[str, Any]:
    """From the validation that best.ckpt holds."""
    if not row:
        return {}
    monitor = monitor or ("val_loss" if "val_loss" in row else "val/loss")
    val = of_split(row, "val") or {key: row[key] for key in [monitor] if key in row}
    best = {"monitor": monitor, "best_epoch": int(row["epoch"]), "best_step": int(row["step"])}
    # A `train_loss` that comes without a gap was logged in train mode, and does not compare.
    gap = {name: row[f"gap/{name}"] for name in val if f"gap/{name}" in row}
    return best | {"val": val, "train": {name: row[f"train/{name}"] for name in gap}, "gap": gap}


def conclude(summary: dict[str, Any], trained: Trained, quiet: bool) -> None:
    """What is known only once the best weights are. A `quiet` run is one of a study's many."""
    if not (val := summary["val"]):
        if not isinstance(trained.recipe.threshold, str):  # as a refit inherits
            decision.store_threshold(summary, trained, trained.recipe.threshold)
        return
    if summary["metric"] not in val:
        summary["metric"] = "loss" if "loss" in val else next(iter(val))
    subsets = trained.subsets
    with suppress(NoSubsets):
        summary["rows"] = summary["rows"] or {s: subsets.size(s) for s in ("train", "val")}
        if val.keys() - summary["train"].keys():  # logged by an epoch hook
            logged = run_pass(trained.module, subsets.matched())[1]
            summary["train"] = {k: logged[k] for k in val if k in logged} | summary["train"]
            summary["gap"] = {name: val[name] - score for name, score in summary["train"].items()}
        supervised = isinstance(trained.module, Supervised)
        if quiet and not supervised:
            return
        results = scored = trained.results("val")
        trivial = trained.trivial(results)
        summary["trivial"] = trivial.scores if trivial else {}
        if supervised and results.module.task.kind == "binary":
            scored = decision.set_threshold(summary, trained, results)
        if not quiet:
            add_intervals(summary, "val", scored)
            _keep_rows(trained, results)
        elif trained.recipe.data.validation != "unused":  # as it is in a search's trials
            headline = {summary["metric"]: scored.estimate(summary["metric"])}
            summary["intervals"] = {"val": intervals(scored, headline)}


def add_intervals(summary: dict[str, Any], split: str, results: RowResults) -> None:
    # A module may log a score of its own under one of our names.
    scores, found = summary[split], intervals(results).items()
    bounds = {k: [a, b] for k, (a, b) in found if k in scores and a - 1e-6 <= scores[k] <= b + 1e-6}
    summary.setdefault("intervals", {})[split] = bounds
    summary.setdefault("classes", {})[split] = class_counts(results)


def _keep_rows(trained: Trained, val: RowResults) -> None:
    """What the page and `evaluate` need of the validation rows."""
    task: Any = getattr(val.module, "task", None)
    if (
        val.outputs is None
        or val.predictions.size != len(val) * task.outputs
        or len(val.targets.shape) > 2
    ):
        return  # an own module gives its outputs another meaning
    prepared = trained.data.prepared if isinstance(trained.data, Data) else None
    if prepared:
        reference.save(trained.run, prepared, val)
    write_text(trained.run.path / mistakes.FILE, json.dumps(mistakes.mistakes(val, prepared)))


def write_report(run: Run) -> None:
    file, recipe = run.path / mistakes.FILE, (run.path / "recipe.yaml").read_text("utf-8")
    errs = json.loads(file.read_bytes()) if file.exists() else None
    write_text(run.path / "report.html", run_report.render(run.summary, run.history, recipe, errs))
