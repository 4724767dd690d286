"""Train in a run folder, from the start or from last.ckpt. Under DDP, every process runs this."""

import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from heldout import _lightning
from heldout import recipe as recipes
from heldout.callbacks import Evaluation, Objective
from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.data.schema import describe
from heldout.errors import UserError
from heldout.files import write_parquet, write_text
from heldout.models.building import Shape
from heldout.reports import terminal
from heldout.runs import parts, tracking
from heldout.runs.fit import hardware, keys, processes, randomness
from heldout.runs.fit.conclusion import Conclusion
from heldout.runs.fit.saving import RunCheckpointer
from heldout.runs.fit.trainer import arrange_callbacks, new_trainer, without_own_guards
from heldout.runs.reloaded import ReloadedRun
from heldout.runs.store import ancestry, summaries
from heldout.runs.store.checkpoint_io import CheckpointIO
from heldout.runs.store.folder import Run, require_empty
from heldout.runs.wandb.logger import RunLogger
from heldout_callbacks import Finding, Guards, ValidationEarlyStopping

QUIET_SAVE_SECONDS = 10  # the least time between saves of last.ckpt in a study's short runs
OTHER_BATCHES = "the training loader did not repeat its batches, so the run went on with new ones."


@dataclasses.dataclass
class FitOptions:
    """What a caller may ask of a fit, beyond its recipe."""

    callbacks: Sequence[Callback] = ()
    quiet: bool = False  # for one of a study's many runs: it prints nothing and writes no report
    guards: bool = True  # whether to run the `Guards` checks; a study skips them on repeats
    on_created: Callable[[Run], None] | None = None  # called with the new, still empty folder


class Fit(Callback):
    """Builds the module and the Trainer, and fits. As a callback, it keeps the summary current.

    Args:
        recipe: What to train.
        root: The project's folder.
        data: The recipe's data module.
        findings: The warnings and notes that the checks of the data have already given.
        options: See `FitOptions`.
        shape: The task and network arguments stored in the checkpoint that is being resumed.
            With them, a pretrained network is not fetched again.
    """

    def __init__(
        self,
        recipe: Recipe,
        root: Path,
        data: LightningDataModule,
        findings: list[Finding],
        options: FitOptions,
        shape: Shape | None = None,
    ) -> None:
        self.root, self.data, self.findings, self.options = root, data, findings, options
        shape = shape or parts.shape_of(recipe, data)
        self.module = _new_module(recipe, shape)
        without_own_guards(self.module)
        self._random_once_built = randomness.state(torch.device("cpu"))
        self.recipe = recipe = keys.with_defaults(recipe, shape)
        if isinstance(data, Data):
            data.shard_scoring = getattr(self.module, "drops_padding", False)
        self.summary = summaries.opening(recipe, root, data, self.module)
        self.guards = Guards(allow=recipe.allow)
        self.evaluation = Evaluation(recipe.matched_rows)
        self.stopper = _new_stopper(recipe, self.summary["metric"])
        stopper = None if recipe.data.validation == "train" else self.stopper
        about = {
            "recipe": recipes.to_tree(recipe),
            "root": str(root),
            "shape": shape,
            "fitted": data.prepared.fitted if isinstance(data, Data) else None,
        }
        seconds = QUIET_SAVE_SECONDS if options.quiet else 0
        self.checkpointer = RunCheckpointer(stopper, about, self._record, seconds)
        first = [Objective(), self.evaluation, self.guards if options.guards else None, stopper]
        self._ours = [callback for callback in first if callback is not None]
        # The checkpointer follows the others, so that it sees what they have done.
        last, io = [self.checkpointer, self], CheckpointIO(self.checkpointer.entry)
        self.trainer = new_trainer(recipe, self.module, self._ours, options.callbacks, last, io)
        self.reports = self.trainer.is_global_zero and not options.quiet
        self._held = ExitStack()  # rank 0's lock, W&B run and progress bar
        self._out: Path | None = None
        self._run: Run | None = None
        self._tracker: Any = None
        self._has_stepped = False

    def start(self, out: Path | None) -> Run:
        """Train into the folder `out`, or into a new one."""
        self._out = out
        return self._fit(None)

    def resume(self, run: Run) -> Run:
        """Go on from last.ckpt, or from the start if the run stopped before it had one."""
        with self._held:
            if self.trainer.is_global_zero:
                self._held.enter_context(run.locked())
            self._run = run
            self.checkpointer.restore(run)
            if isinstance(self.data, Data):
                self.data.resume_at = (self.checkpointer.epochs, self.checkpointer.batches)
            if run.has_begun:
                kept = ("wandb", "decay_groups", "monitor_mode")
                self.summary |= {key: value for key, value in run.summary.items() if key in kept}
            return self._fit(run.last if run.last.exists() else None)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Open the run's folder on rank 0, and tell the other processes where it is."""
        if trainer.is_global_zero and self._tracker is None:
            tracking.mode()  # raises on a bad WANDB_MODE before any folder is created
            self.checkpointer.run = self._run = self._run or self._create()
            if not self._run.has_begun:
                self._describe(self._run)
            self._track(self._run)
            self._record()
            if self.reports:
                data = self.data
                columns = describe.summary(data.prepared.loaded) if isinstance(data, Data) else []
                terminal.show_start(self.summary, hardware.describe(trainer), columns)
                self._held.enter_context(terminal.progress(trainer, self.stopper))
        run: Any = trainer.strategy.broadcast(self._run)
        self.checkpointer.run = run
        arrange_callbacks(trainer, self.recipe, self._ours, run.path)
        if self.recipe.datamodule and trainer.is_global_zero:
            # As in a script that seeds, builds its module and fits.
            randomness.restore(self._random_once_built, torch.device("cpu"))
        else:
            randomness.seed(self.recipe.seed, trainer.global_rank)  # each draws its own dropout

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not any(hasattr(optimizer, "penalty") for optimizer in trainer.optimizers):
            self.summary.pop("penalty", None)
        if trainer.is_global_zero:
            schedules = trainer.lr_scheduler_configs
            tracking.describe_optimizers(self._tracker, trainer.optimizers, schedules)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        is_start = not (trainer.global_step or self.checkpointer.history)
        if is_start and parts.validates_start(module) and trainer.enable_validation:
            _lightning.validate_now(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._has_stepped:
            return
        self._has_stepped = True
        if not self.checkpointer.position.is_replayed:
            where = f"step {trainer.global_step}"
            fix = "give the loader state_dict and load_state_dict, as StatefulDataLoader has"
            self.findings.append(
                Finding("resumed-on-other-batches", "training", "note", where, OTHER_BATCHES, fix)
            )
            if self.reports:
                terminal.say(f"At {where}, {OTHER_BATCHES}")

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

    def _create(self) -> Run:
        run = Run.create(self._out, Path(os.path.relpath(self.root / "runs")), self.recipe.name)
        self._held.enter_context(run.locked())
        require_empty(run.path)
        if self.options.on_created:
            self.options.on_created(run)
        return run

    def _describe(self, run: Run) -> None:
        write_text(run.path / "recipe.yaml", keys.as_yaml(self.recipe))  # enough to resume
        prepared = self.data.prepared if isinstance(self.data, Data) else None
        ancestry.store(run.path, self.recipe, prepared)
        if prepared:
            write_parquet(run.path / "splits.parquet", prepared.splits)
            columns = describe.table(prepared.loaded, prepared.index("train"))
            write_text(run.path / summaries.SCHEMA, json.dumps(columns, ensure_ascii=False))

    def _track(self, run: Run) -> None:
        settings = tracking.named(self.recipe, run.path)
        # A custom `configure_optimizers` has not run yet, so its keys count as unread for now.
        unread = keys.unread(self.module, [])
        config = keys.acting_only(tracking.config_of(self.recipe), self.recipe, unread)
        tracked = tracking.tracked(settings, self.root, config, self.summary["wandb"])
        self._tracker = self._held.enter_context(tracked)
        self.summary["wandb"] = tracking.reference(self._tracker)
        self.trainer.loggers[-1] = RunLogger(experiment=self._tracker)

    def _record(self) -> None:
        """Bring metrics.csv and summary.json up to date."""
        if not self.trainer.is_global_zero:
            return
        saved, guards = self.checkpointer, self.guards
        findings = {finding.waiver: finding for finding in (*self.findings, *guards.findings)}
        not_checked = dict(guards.not_checked)
        if not self.options.guards:
            not_checked["guards"] = "they were left out of this one of a study's runs"
        if self.evaluation.unmatched:
            not_checked["train-scores"] = self.evaluation.unmatched
        self.summary |= summaries.of_best(saved.best, self.stopper.monitor)
        self.summary |= {
            "monitor_mode": self.stopper.mode or self.summary["monitor_mode"],
            "epochs": saved.epochs,
            "findings": [dataclasses.asdict(finding) for finding in findings.values()],
            "not_checked": not_checked,
            "decay_groups": guards.decay_groups or self.summary["decay_groups"],
        }
        self.summary["cost"] |= saved.cost() | summaries.parameter_counts(self.module)
        saved.run.write_history(saved.history)
        saved.run.write_summary(self.summary)

    def _conclude(self) -> None:
        saved = self.checkpointer
        if not saved.best:
            raise UserError(
                "the run ended without a validation, so there is no score and no best.ckpt.\n"
                "  It needs a validation_step, validation rows, and enough steps to reach them."
            )
        if not self.trainer.is_global_zero:
            return
        unread = keys.unread(self.module, self.trainer.optimizers)
        if unread and self._has_stepped:
            self.findings += keys.unread_findings(self.recipe, unread)
            write_text(saved.run.path / "recipe.yaml", keys.as_yaml(self.recipe, unread))
            config = keys.acting_only(tracking.config_of(self.recipe), self.recipe, unread)
            with tracking.harmless():
                self._tracker.config.update(config, allow_val_change=True)
        self._record()
        # The conclusion loads the weights again, and a large model needs this room for them.
        self.module.zero_grad()
        for optimizer in self.trainer.optimizers:
            optimizer.state.clear()
        with processes.alone():
            trained = ReloadedRun(saved.run, self.recipe, self.data)
            Conclusion(self.summary, trained, self.trainer, self.options.quiet).draw()
        self.summary["status"] = "finished"
        saved.run.write_summary(self.summary)

    def _close(self) -> None:
        if self._tracker is None:
            return
        if self.summary["status"] != "finished":
            self._record()
        if not self.options.quiet:
            summaries.write_report(self.checkpointer.run)
        tracking.conclude(self._tracker, self.summary, self.checkpointer.run, self.recipe)


def _new_module(recipe: Recipe, shape: Shape) -> LightningModule:
    """Build the recipe's module, and add its network's `fitted_arguments` to `shape` in place."""
    # A network that takes `sharded` leaves its weights on disk until FSDP has divided them.
    sharded = recipe.trainer.get("strategy") == "fsdp" and hardware.processes(recipe) > 1
    module = parts.new_module(
        recipe, shape | {"arguments": shape["arguments"] | {"sharded": sharded}}
    )
    net: Any = getattr(module, "net", None)
    if hasattr(net, "fitted_arguments"):
        fitted = net.fitted_arguments()
        shape["fitted"] = list(fitted)
        shape["arguments"] |= fitted
    return module


def _new_stopper(recipe: Recipe, metric: str | None) -> ValidationEarlyStopping:
    stopping = dict(vars(recipe.stopping))
    if stopping["monitor"] == "metric":
        stopping["monitor"] = f"val/{metric}" if metric else None
    return ValidationEarlyStopping(**stopping, restore_best=False, allow=recipe.allow)
