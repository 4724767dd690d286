"""One run that an executor trains, and what comes back from it."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
from lightning.pytorch import Callback

from heldout.config.schema import Recipe
from heldout.data.prepare import DataCache
from heldout.errors import UserError
from heldout.runs.store.folder import Run
from heldout.runs.train import resume, train
from heldout_callbacks import GuardError


@dataclass
class Job:
    """Train `recipe` into `folder` with these `callbacks`, then call `measure` on the run.

    It is pickled on its way to a worker, and so is what `measure` returns on its way back.
    """

    recipe: Recipe
    folder: Path
    label: str = ""
    measure: Callable[[Run, DataCache], Any] | None = None
    callbacks: Sequence[Callback] = ()
    guards: bool = True

    @property
    def run(self) -> Run | None:
        run = Run(self.folder)
        return run if run.has_begun else None

    @property
    def status(self) -> str | None:
        """Its run's status, which is "interrupted" while it trains. None before it has begun."""
        run = self.run
        return run.summary["status"] if run else None

    def __str__(self) -> str:
        run = self.run
        return f"{self.label or self.folder.name}: {run.summary['epochs'] if run else 0} epochs"


@dataclass
class Outcome:
    """A job's run, or None if it never began, and either its measurement or its error."""

    run: Run | None
    measured: Any = None
    error: str | None = None


def pickled(job: Job) -> bytes:
    try:
        return cloudpickle.dumps(job)
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise UserError(
            f"a callback cannot be pickled for the workers: {error}.\n"
            "  Name its class in trainer.callbacks instead."
        ) from None


def perform(job: Job, cache: DataCache, measuring: bool = True) -> Outcome:
    """Train, or continue, or find the run finished. A failure is returned, not raised."""
    options: dict[str, Any] = {"callbacks": job.callbacks, "guards": job.guards, "quiet": True}
    try:
        if (job.folder / "recipe.yaml").exists():
            run = resume(job.folder, **options)
        else:
            run = train(job.recipe, job.folder, cache=cache, **options)
        measured = job.measure(run, cache) if job.measure and measuring else None
    except (UserError, GuardError) as error:
        return Outcome(job.run, error=str(error))
    except (Exception, SystemExit) as error:
        log = job.folder.with_name(f"{job.folder.name}.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(traceback.format_exc(), "utf-8")
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return Outcome(job.run, error=f"{reason}\n  The traceback is in {log}")
    return Outcome(run, measured)
