"""One stretch of training in a run folder. One process and many run this same code."""

import atexit
import dataclasses
import os
import re
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule

from heldout import recipe as recipes
from heldout.callbacks.objective import Objective
from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.errors import UserError
from heldout.module import Module
from heldout.reports import terminal
from heldout.runs import checkpoints, hardware, parts, randomness, summaries, tracking
from heldout.runs.folder import Run, require_empty, write_text, writing
from heldout.runs.keeper import Keeper, resume_point
from heldout.runs.signals import Interrupted
from heldout.runs.strategies import FSDP
from heldout.runs.trainers import RunLogger, new_trainer
from heldout_callbacks import Finding, Guards, ValidationEarlyStopping

GRACE_SECONDS = 3
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


class Training:
    def __init__(
        self,
        recipe: Recipe,
        root: Path,
        data: LightningDataModule,
        findings: list[Finding],
        callbacks: Sequence[Callback],
        quiet: bool,
    ) -> None:
        self.recipe, self.root, self.data, self.quiet = recipe, root, data, quiet
        self.findings = findings
        shape = parts.shape_of(recipe, data)
        self.module = module = parts.new_module(recipe, shape)
        if fitted_arguments := getattr(getattr(module, "net", None), "fitted_arguments", None):
            shape["arguments"] |= fitted_arguments()
        if isinstance(data, Data):
            data.shard_scoring = isinstance(module, Module)
        self.summary = summaries.opening(recipe, root, data, module)
        about: dict[str, Any] = {
            "recipe": recipes.to_tree(recipe),
            "root": str(root),
            "shape": shape,
            "fitted": data.prepared.fitted if isinstance(data, Data) else None,
        }
        self.guards = Guards(allow=recipe.allow)
        stopping = vars(recipe.stopping)
        stopper = ValidationEarlyStopping(**stopping, restore_best=False, allow=recipe.allow)
        self.keeper = Keeper(stopper, recipe.seed, about, self._open, self._record)
        # The keeper comes last, so that it saves the others' latest state.
        ours = [Objective(), self.guards, stopper, *callbacks, self.keeper]
        self.trainer = new_trainer(
            recipe, module, ours, checkpoints.CheckpointIO(self.keeper.entry)
        )
        self._sharded = about["sharded"] = isinstance(self.trainer.strategy, FSDP)
        self._held = ExitStack()  # rank 0's lock, W&B run and progress bar
        self._out: Path | None = None
        self._resuming = self._opened = False

    def start(self, out: Path | None) -> Run:
        self._out = out
        return self._fit(None)

    def resume(self, run: Run) -> Run:
        with self._held:
            if self.trainer.is_global_zero:
                self._held.enter_context(run.locked())
            return self._fit(self._recall(run))

    def _recall(self, run: Run) -> Path | None:
        keeper, point = self.keeper, resume_point(run)
        keeper.run, self._resuming = run, True
        self.summary |= {key: run.summary[key] for key in ("wandb", "decay_groups")}
        if run.best.exists():
            keeper.best = checkpoints.read(run.best)["heldout"]["scores"]
        if point:
            saved = checkpoints.read(point)
            keeper.recall(saved)
            if self._sharded and not saved["heldout"]["sharded"]:
                # Lightning would hand each parameter another's optimizer state.
                raise UserError(
                    f"{point} was not saved under fsdp, so fsdp cannot continue it.\n"
                    "  Add --trainer.strategy=ddp or --trainer.devices=1."
                )
        if run.last.exists() and point != run.last and self._speaks:
            terminal.say("The training loader is not stateful, so this epoch starts again.")
        return point

    @property
    def _speaks(self) -> bool:
        return self.trainer.is_global_zero and not self.quiet

    def _fit(self, checkpoint: Path | None) -> Run:
        hardware.keep_freed_memory()
        randomness.seed(self.recipe.seed)  # a data module may draw its split in setup()
        try:
            with self.keeper.signals, self._held:
                try:
                    self.trainer.fit(self.module, datamodule=self.data, ckpt_path=checkpoint)
                    self._conclude()
                except BaseException as error:
                    self._close(error)
                    raise
                self._close(None)
        except Interrupted:
            self._wait_for_all()
            raise
        except BaseException as error:
            self._stop_the_others()
            if self.trainer.world_size > 1 and LOST_PEER.search(str(error)):
                raise UserError(
                    "another process of this job has stopped; see its message."
                ) from error
            raise
        self._wait_for_all()
        if self._speaks:
            terminal.show_run(self.keeper.run.summary, self.keeper.run.path)
        return self.keeper.run

    def _open(self) -> None:
        """Once the processes have met: rank 0 makes the folder, and tells the others where."""
        trainer, path = self.trainer, None
        if trainer.is_global_zero:
            tracking.mode()  # a mistake in it should leave no folder behind
            run = self.keeper.run if self._resuming else self._create()
            self._track(run)
            self._opened = True
            self._record()
            if self._speaks:
                terminal.show_start(self.summary, hardware.describe(trainer))
                self._held.enter_context(terminal.progress(trainer, self.keeper.stopper))
            path = run.path
        self.keeper.run = Run(trainer.strategy.broadcast(path))  # type: ignore[arg-type]

    def _create(self) -> Run:
        parent = Path(os.path.relpath(self.root / "runs"))
        self.keeper.run = run = Run.create(self._out, parent, self.recipe.name)
        self._held.enter_context(run.locked())
        require_empty(run.path)
        write_text(run.path / "recipe.yaml", recipes.to_yaml(self.recipe))
        if isinstance(self.data, Data):
            import pyarrow.parquet as pq

            with writing(run.path / "splits.parquet") as file:
                pq.write_table(self.data.prepared.splits, file)
        self._record()  # from here on it can be resumed
        return run

    def _track(self, run: Run) -> None:
        settings, config = tracking.named(self.recipe, run.path), tracking.config_of(self.recipe)
        tracked = tracking.tracked(settings, self.root, config, self.summary["wandb"].get("id"))
        self._tracker = tracker = self._held.enter_context(tracked)
        self.summary["wandb"] = tracking.reference(tracker)
        self.trainer.loggers[-1] = RunLogger(experiment=tracker)

    def _record(self) -> None:
        keeper, guards = self.keeper, self.guards
        findings = {finding.waiver: finding for finding in (*self.findings, *guards.findings)}
        self.summary |= summaries.of_best(keeper.best, keeper.stopper.monitor)
        self.summary |= {
            "epochs": keeper.epochs,
            "findings": [dataclasses.asdict(finding) for finding in findings.values()],
            "not_checked": guards.not_checked,
            "decay_groups": guards.decay_groups or self.summary["decay_groups"],
        }
        self.summary["cost"] |= keeper.cost()
        keeper.run.write_history(keeper.history)
        keeper.run.write_summary(self.summary)

    def _conclude(self) -> None:
        """On every rank, as a user's metrics may wait for the others."""
        keeper = self.keeper
        if not keeper.best:
            raise UserError(
                "the run ended without a validation, so there is no score and no best.ckpt.\n"
                "  It needs a validation_step, validation rows, and enough steps to reach them."
            )
        self.summary |= summaries.of_best(keeper.best, keeper.stopper.monitor)
        self.summary |= summaries.closing(
            self.recipe, keeper.run, self.data, self.module, self.summary
        )
        self.summary["status"] = "finished"

    def _close(self, error: BaseException | None) -> None:
        if not self._opened:
            return
        if isinstance(error, Exception):
            self.summary |= {"status": "failed", "error": str(error)}
        # On a full disk, the first error is the one to show.
        with suppress(*([UserError] if error else [])):
            self._record()
            summaries.write_report(self.keeper.run)
        tracking.summarize(self._tracker, self.summary)

    def _wait_for_all(self) -> None:
        # A launcher kills every process as soon as one exits, and rank 0 may still be writing.
        self.trainer.strategy.barrier()

    def _stop_the_others(self) -> None:
        if self.trainer.world_size > 1 and self.trainer.strategy.root_device.type == "cuda":
            atexit.register(os._exit, 1)  # NCCL's own shutdown would wait for the others
        if not self.trainer.is_global_zero:
            # If rank 0 has the same error, it gets time to record it and to be the one who speaks.
            time.sleep(GRACE_SECONDS)
        elif launcher := self.trainer.strategy.launcher:
            launcher.kill(signal.SIGKILL)
