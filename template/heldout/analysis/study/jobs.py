"""One run of a study, and what is measured on it afterwards."""

import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import Tensor

from heldout.config.schema import Recipe
from heldout.data.batches import Batch
from heldout.errors import UserError
from heldout.runs import checkpoints, hardware, parts
from heldout.runs.folder import Run
from heldout.runs.train import resume, train
from heldout_callbacks import GuardError


@dataclass
class Trained:
    """A finished run. Its parts are loaded when first asked for."""

    run: Run
    recipe: Recipe

    @cached_property
    def module(self) -> LightningModule:
        return parts.load(self.run)

    @cached_property
    def data(self) -> LightningDataModule:
        inherited = self.recipe.init_from and checkpoints.read(self.run.best)["heldout"]["fitted"]
        return parts.new_data(self.recipe, self.run.root, inherited or None)

    @property
    def device(self) -> str:
        return "cuda" if hardware.gpus_for(self.recipe) else "cpu"


@torch.no_grad()
def outputs_of(module: Any, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
    """A `Module`'s outputs and the targets, row for row and on its device."""
    outputs, targets, dtype = [], [], next(module.parameters()).dtype
    for inputs, target in batches:
        inputs = inputs.to(module.device, dtype if inputs.is_floating_point() else None)
        outputs.append(module.evaluate(inputs).reshape(len(target), -1))
        targets.append(target.to(module.device))
    return torch.cat(outputs), torch.cat(targets)


@dataclass
class Job:
    recipe: Recipe
    folder: Path
    label: str = ""
    measure: Callable[[Trained], Any] | None = None
    callbacks: Sequence[Callback] = ()

    @property
    def run(self) -> Run | None:
        return Run(self.folder) if (self.folder / "summary.json").exists() else None


@dataclass
class Outcome:
    run: Run | None
    measured: Any = None
    error: str | None = None


def perform(job: Job, measuring: bool = True) -> Outcome:
    """Train, or continue, or find the run finished. A failure is returned, not raised."""
    try:
        if job.run:
            run = resume(job.folder, callbacks=job.callbacks, quiet=True)
        else:
            for name in ("recipe.yaml", "splits.parquet", "metrics.csv"):
                (job.folder / name).unlink(missing_ok=True)  # of a run killed as it began
            run = train(job.recipe, job.folder, callbacks=job.callbacks, quiet=True)
        measured = job.measure(Trained(run, job.recipe)) if job.measure and measuring else None
    except (UserError, GuardError) as error:
        return Outcome(job.run, error=str(error))
    except Exception as error:
        log = job.folder.with_name(f"{job.folder.name}.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(traceback.format_exc(), "utf-8")
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return Outcome(job.run, error=f"{reason}\n  The traceback is in {log}")
    return Outcome(run, measured)
