"""One stretch of training in a run folder. One process and many run this same code."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from heldout import _lightning
from heldout import recipe as recipes
from heldout.callbacks import Evaluation, Objective
from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.errors import UserError
from heldout.files import write_parquet, write_text
from heldout.models.building import Shape
from heldout.reports import terminal
from heldout.runs import parts, tracking
from heldout.runs.fit import hardware, keys, outcome, processes, randomness
from heldout.runs.fit.checkpointer import RunCheckpointer
from heldout.runs.fit.strategies import FSDP
from heldout.runs.fit.trainer import RunLogger, new_trainer
from heldout.runs.store import ancestry, checkpoints, summaries
from heldout.runs.store.checkpoint_io import CheckpointIO
from heldout.runs.store.folder import Run, require_empty
from heldout.runs.trained import Trained
from heldout_callbacks import Finding, Guards, ValidationEarlyStopping


class Training(Callback):
    """Builds the Trainer and fits. As its last callback, it keeps the summary and W&B current."""

    def __init__(
        self,
        recipe: Recipe,
        root: Path,
        data: LightningDataModule,
        findings: list[Finding],
        callbacks: Sequence[Callback],
        quiet: bool,
        shape: Shape | None = None,
    ) -> None:
        """With the `shape` of a checkpoint, a pretrained network need not be fetched again."""
        self.recipe, self.root, self.data, self.findings = recipe, root, data, findings
        shape = shape or parts.shape_of(recipe, data)
        # A network that takes `sharded` leaves its weights on disk until FSDP has divided them.
        sharded = recipe.trainer.get("strategy") == "fsdp" and hardware.processes(recipe) > 1
        offered = shape | {"arguments": shape["arguments"] | {"sharded": sharded}}
        self.module = module = parts.new_module(recipe, offered)
        if fitted_arguments := getattr(getattr(module, "net", None), "fitted_arguments", None):
            shape["fitted"] = list(fitted := fitted_arguments())
            shape["arguments"] |= fitted
        if isinstance(data, Data):
            data.shard_scoring = getattr(module, "drops_padding", False)
        self.summary = summaries.opening(recipe, root, data, module)
        about: dict[str, Any] = {
            "recipe": recipes.to_tree(recipe),
            "root": str(root),
            "shape": shape,
            "fitted": data.prepared.fitted if isinstance(data, Data) else None,
        }
        self.guards = Guards(allow=recipe.allow)
        stopping = dict(vars(recipe.stopping))
        if stopping["monitor"] == "metric":
            stopping["monitor"] = self.summary["metric"] and f"val/{self.summary['metric']}"
        self.stopper = ValidationEarlyStopping(**stopping, restore_best=False, allow=recipe.allow)
        stoppers = [self.stopper] * (recipe.data.validation != "train")
        self.checkpointer = RunCheckpointer(next(iter(stoppers), None), recipe.seed, about)
        # The checkpointer follows the others, so that it saves their latest state.
        first = [Objective(), Evaluation(recipe.matched_rows), self.guards, *stoppers]
        io = CheckpointIO(self.checkpointer.entry)
        self.trainer = new_trainer(recipe, module, first, callbacks, [self.checkpointer, self], io)
        about["sharded"] = isinstance(self.trainer.strategy, FSDP)
        self.reports = self.trainer.is_global_zero and not quiet
        self.quiet = quiet
        self._held = ExitStack()  # rank 0's lock, W&B run and progress bar
        self._out: Path | None = None
        self._run: Run | None = None
        self._tracker: Any = None

    def start(self, out: Path | None) -> Run:
        self._out = out
        return self._fit(None)

    def resume(self, run: Run) -> Run:
        with self._held:
            if self.trainer.is_global_zero:
                self._held.enter_context(run.locked())
            self._run, point = run, self.checkpointer.restore(run)
            if run.has_begun:
                self.summary |= {key: run.summary[key] for key in ("wandb", "decay_groups")}
            sharded = self.checkpointer.about["sharded"]
            if point and sharded and not checkpoints.read(point)["heldout"]["sharded"]:
                # Lightning would hand each parameter another's optimizer state.
                raise UserError(
                    f"{point} was not saved under fsdp, so fsdp cannot continue it.\n"
                    "  Add --trainer.strategy=ddp or --trainer.devices=1."
                )
            if run.last.exists() and point != run.last and self.reports:
                terminal.say("The training loader is not stateful, so this epoch starts again.")
            return self._fit(point)

    def _fit(self, checkpoint: Path | None) -> Run:
        randomness.seed(self.recipe.seed)  # a data module may draw its split in setup()
        with processes.together(self.trainer), self.checkpointer.signals, self._held:
            try:
                self.trainer.fit(self.module, datamodule=self.data, ckpt_path=checkpoint)
                self._conclude()
            except BaseException as error:
                if isinstance(error, Exception):
                    self.summary |= {"status": "failed", "error": str(error)}
                with suppress(UserError):  # on a full disk, the first error is the one to show
                    self._close()
                raise
            self._close()
        run = self.checkpointer.run
        if self.reports:
            terminal.show_run(run.summary, run.path)
        return run

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Once the processes have met: rank 0 opens the folder, and tells the others where."""
        if trainer.is_global_zero and self._tracker is None:
            tracking.mode()  # a mistake in it should leave no folder behind
            self.checkpointer.run = self._run = self._run or self._create()
            if not self._run.has_begun:
                self._describe(self._run)
            self._track(self._run)
            self._record()
            if self.reports:
                terminal.show_start(self.summary, hardware.describe(trainer))
                self._held.enter_context(terminal.progress(trainer, self.stopper))
        self.checkpointer.run = trainer.strategy.broadcast(self._run)  # type: ignore[assignment]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        _lightning.skip_sigterm_broadcast(trainer)  # `SignalPoll` does that job
        self._add(keys.unread(self.recipe, trainer.optimizers))
        if not any(hasattr(optimizer, "penalty") for optimizer in trainer.optimizers):
            self.summary.pop("penalty", None)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        asks = any(getattr(part, "validate_start", False) for part in (module, *module.children()))
        if asks and not self.checkpointer.history and trainer.enable_validation:
            _lightning.validate_now(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._record()

    def _create(self) -> Run:
        run = Run.create(self._out, Path(os.path.relpath(self.root / "runs")), self.recipe.name)
        self._held.enter_context(run.locked())
        require_empty(run.path)
        return run

    def _describe(self, run: Run) -> None:
        write_text(run.path / "recipe.yaml", recipes.to_yaml(self.recipe))  # enough to resume
        prepared = self.data.prepared if isinstance(self.data, Data) else None
        ancestry.store(run.path, self.recipe, prepared)
        if prepared:
            write_parquet(run.path / "splits.parquet", prepared.splits)

    def _track(self, run: Run) -> None:
        settings, config = tracking.named(self.recipe, run.path), tracking.config_of(self.recipe)
        tracked = tracking.tracked(settings, self.root, config, self.summary["wandb"])
        self._tracker = self._held.enter_context(tracked)
        self.summary["wandb"] = tracking.reference(self._tracker)
        self.trainer.loggers[-1] = RunLogger(experiment=self._tracker)

    def _record(self) -> None:
        saved, guards = self.checkpointer, self.guards
        findings = {finding.waiver: finding for finding in (*self.findings, *guards.findings)}
        self.summary |= summaries.of_best(saved.best, self.stopper.monitor)
        self.summary |= {
            "epochs": saved.epochs,
            "findings": [dataclasses.asdict(finding) for finding in findings.values()],
            "not_checked": guards.not_checked,
            "decay_groups": guards.decay_groups or self.summary["decay_groups"],
        }
        self.summary["cost"] |= saved.cost()
        saved.run.write_history(saved.history)
        saved.run.write_summary(self.summary)

    def _conclude(self) -> None:
        saved = self.checkpointer
        if not saved.best:
            raise UserError(
                "the run ended without a validation, so there is no score and no best.ckpt.\n"
                "  It needs a validation_step, validation rows, and enough steps to reach them."
            )
        if self.trainer.is_global_zero:
            self._record()
            trained = Trained(saved.run, self.recipe, self.data, saved.best_results)
            with processes.alone():
                with self._attempt("intervals"):
                    summaries.conclude(self.summary, trained, self.quiet)
                with self._attempt(outcome.CHECK):
                    self._check_outcome(trained)
            self.summary["status"] = "finished"
            saved.run.write_summary(self.summary)

    @contextmanager
    def _attempt(self, check: str) -> Iterator[None]:
        """A user's classes may not run on other rows, or without a logger. The run still stands."""
        try:
            yield
        except Exception as error:
            if not (self.recipe.module or self.recipe.datamodule):
                raise
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            self.summary["not_checked"] = {**self.summary["not_checked"], check: reason}

    def _check_outcome(self, trained: Trained) -> None:
        if not self.summary["val"]:
            return
        self._add(outcome.still_improving(self.summary, trained))
        found = outcome.findings(self.summary, trained, self.stopper.mode == "max")
        if self.recipe.trainer.keys() & {"limit_train_batches", "fast_dev_run"}:  # a smoke test
            found = (dataclasses.replace(finding, severity="note") for finding in found)
        self._add(found)
        if outcome.is_unsettled(self.summary):
            self.summary["next"] = outcome.next_step(trained)

    def _add(self, findings: Iterable[Finding]) -> list[Finding]:
        kept = [finding for finding in findings if not finding.waived_by(self.recipe.allow)]
        self.findings += kept
        self.summary["findings"] += map(dataclasses.asdict, kept)
        return kept

    def _close(self) -> None:
        if self._tracker is None:
            return
        if self.summary["status"] != "finished":
            self._record()
        if not (self.quiet and self.recipe.data.validation == "unused"):  # a search's trial
            summaries.write_report(self.checkpointer.run)
        tracking.summarize(self._tracker, self.summary)
