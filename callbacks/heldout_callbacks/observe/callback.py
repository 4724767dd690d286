"""Turns the hooks of Lightning's Trainer into the events that the checks are told of."""

import contextlib
import importlib
import inspect
import os
import sys
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from heldout_callbacks import journal
from heldout_callbacks.findings import Finding, Reporter
from heldout_callbacks.observe import lightning_state
from heldout_callbacks.observe.loaders import each_loader
from heldout_callbacks.observe.run import Check, Pass, Phase, RunView, Step, under_lightning
from heldout_callbacks.observe.samplers import Selection, batch_size_of, same_rows, selections
from heldout_callbacks.observe.watcher import Watcher


def _installed_packages() -> list[Any]:
    """Import Lightning under both names, since a Trainer accepts only its own `Callback` class."""
    # Each import redirects the messages of both packages to its own logger. That is undone below.
    messages = sys.modules.get("lightning_utilities.core.rank_zero")
    logger = getattr(messages, "log", None)
    found: list[Any] = []
    for name in ("pytorch_lightning", "lightning.pytorch"):
        with contextlib.suppress(ImportError):
            found.insert(0, importlib.import_module(name))
    if logger is not None:
        vars(messages)["log"] = logger
    if not found:
        raise ImportError("The callbacks need Lightning: pip install lightning")
    return found


_PACKAGES = _installed_packages()
rank_zero_info = _PACKAGES[0].utilities.rank_zero_info
if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})


class ReportingCallback(Callback):
    """A callback with findings. Its public attributes are its settings and results."""

    def __init__(self, allow: Iterable[str] = ()) -> None:
        self.reporter = Reporter(allow)

    def __getstate__(self) -> dict[str, Any]:
        """Keep only plain values, as libraries may load saved callbacks with `weights_only`."""
        state = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in vars(self).items()
            if not name.startswith("_") and name not in ("log", "log_dict")
        }
        return state | {"reporter": self.reporter.state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, reporter=Reporter.from_state(state["reporter"]))

    @property
    def findings(self) -> list[Finding]:
        """Every finding so far that was not waived, those of this object's copies included."""
        return self.reporter.findings

    @property
    def not_checked(self) -> dict[str, str]:
        """The checks that could not run, each with the reason."""
        return self.reporter.not_checked


class Observer(ReportingCallback):
    """A callback made of checks. If a Trainer has several, one leads: it runs the checks of all."""

    bundles = False  # whether it is a bundle (`Guards`), which also reports for other callbacks
    # Lightning skips a hook that is None, but spends 3 µs on each that does nothing.
    on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]

    def __init__(self, allow: Iterable[str] = ()) -> None:
        super().__init__(allow)
        self._start_afresh()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_afresh()

    def make_checks(self) -> list[Check]:
        raise NotImplementedError

    def _start_afresh(self) -> None:
        self._own_checks = self._checks = self.make_checks()
        self._watcher: Watcher | None = None  # while it leads a run
        self._led = False  # whether it led the latest run
        self._training: Pass | None = None
        self._evaluating: list[Pass] = []
        self._epochs = self._evaluations = 0
        # The last fit's loaders, each with its phase and its rows.
        self._fitted: list[tuple[str, weakref.ref, list[Selection]]] = []

    def check_of(self, kind: type[Check]) -> Any:
        """The check of that class that acts for this callback."""
        return next(check for check in self._checks if isinstance(check, kind))

    @property
    def is_running(self) -> bool:
        return self._watcher is not None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Lightning adds an entry point's callbacks to the user's own list, which may be reused.
        after = trainer.callbacks.index(self) + 1
        trainer.callbacks[after:] = [c for c in trainer.callbacks[after:] if c is not self]
        self._close()
        # Only one check of each class acts: a single guard's if there is one, or else the first
        # bundle's. The last bundle leads, or without any, the last callback.
        observers = [callback for callback in trainer.callbacks if isinstance(callback, Observer)]
        observers.sort(key=lambda observer: observer.bundles)
        acting: dict[type, Check] = {}
        for observer in observers:
            for check in observer._own_checks:
                acting.setdefault(type(check), check)
        self._checks = list(acting.values())
        self._led = self is observers[-1]
        if not self._led:
            return
        chain = [c for c in trainer.callbacks if isinstance(c, ReportingCallback)]
        bundles = [observer.reporter for observer in observers if observer.bundles]
        for callback in chain:
            callback.reporter.bundle = bundles[0] if bundles else None
        for reporter, following in zip(bundles, [*bundles[1:], None], strict=False):
            reporter.bundle = following
        self.reporter.begin_fit()
        self._begin(trainer, pl_module, getattr(stage, "value", stage))

    def _begin(self, trainer: Any, module: Any, stage: str) -> None:
        run = RunView(
            module, trainer, stage, world_size=trainer.world_size, rank=trainer.global_rank
        )
        run.smoke_test = lightning_state.debug_option(trainer)
        run.audited = bool(getattr(trainer.datamodule, "audited", False))
        if stage == "fit":
            self._fitted = []
        elif stage == "test" and self._were_fitted(lightning_state.passed_test_loaders(trainer)):
            run.stage = "rescore"  # it scores training or validation rows, so it is no test
        # The lock comes last, so that a test which another check refuses stays out of the ledger.
        checks = sorted(self._checks, key=lambda check: check.name == "TestLockout")
        self._watcher = Watcher(run, checks, self.reporter)
        self._epochs = self._evaluations = 0
        under_lightning.add(self)
        journal.write(began=stage)
        self._tell("begin")

    def _were_fitted(self, loaders: Any) -> bool:
        each = each_loader(loaders)
        return bool(each) and all(map(self._was_fitted, each))

    def _was_fitted(self, loader: Any) -> bool:
        """Whether the last fit trained or validated on this loader's rows, and none is a test row.

        A loader that served as every split of the fit, such as a graph with masks, has test rows.
        """
        rows = selections(loader)
        is_same = [known() is loader or same_rows(rows, its) for _, known, its in self._fitted]
        phases = {phase for phase, _, _ in self._fitted}
        return any(is_same) and not (all(is_same) and len(phases) > 1)

    def _tell(self, event: str, *args: Any) -> None:
        if self._watcher:
            self._watcher.tell(event, *args)

    def _close(self) -> None:
        watcher, self._watcher = self._watcher, None
        self._training, self._evaluating = None, []
        under_lightning.discard(self)
        if watcher:
            watcher.close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._watcher and journal.is_open():
            reason = f"a run ended early with {type(exception).__name__}, before its last checks"
            self.reporter.skip("unfinished", reason)
        self._close()

    # Not `state_dict`: Lightning would refuse a second bundle, and miss this one on a resume.
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._watcher is None and self._led:  # a checkpoint may be saved after the fit
            Watcher(RunView(pl_module, trainer), self._checks, self.reporter).tell(
                "save", checkpoint
            )
        self._tell("save", checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._tell("load", checkpoint)

    # ------------------------------------------------------------------------ training

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._watcher:
            self._read_trainer(self._watcher.run)
            self._tell("prepare")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._watcher:
            self._read_trainer(self._watcher.run)
            self._tell("begin_training")

    def _read_trainer(self, run: RunView) -> None:
        trainer = run.trainer
        run.optimizers, run.epoch = trainer.optimizers, trainer.current_epoch
        run.schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        run.accumulation = trainer.accumulate_grad_batches
        run.steps = run.batches // run.accumulation

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        watcher = self._watcher
        if watcher is None:
            return
        run = watcher.run
        if watcher.step:  # the module skipped the last batch
            watcher.drop_step()
        if self._training is None:  # not at the epoch's start, which a resume may leave out
            loader = max(each_loader(trainer.train_dataloader), key=batch_size_of, default=None)
            self._training = Pass("train", "train", loader, self._epochs)
            self._training.length, run.training_pass = trainer.num_training_batches, self._training
            self._read_trainer(run)
            self._begin_pass(self._training)
        source = self._training
        run.batches = run.batch_id = run.batches + 1
        run.steps = run.batches // run.accumulation
        source.add(batch)
        # At an epoch's second batch too, as the module's own hook for the first runs after this.
        watcher.tell_progress(run.batches, opens_pass=source.batches <= 2)
        if watcher.training.picks(source.batches == 1, run.batches):
            _begin_step(watcher, source, "training_step", batch, index, 0)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._watcher and self._watcher.step:
            self._tell("end_step", self._watcher.drop_step())

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        source, self._training = self._training, None
        if self._watcher and source:
            self._watcher.drop_step()
            self._epochs += 1
            source.complete = trainer.is_last_batch and _is_whole(trainer.limit_train_batches)
            self._tell("end_pass", source)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._watcher:
            self._watcher.drop_step()
            self._watcher.run.stopped_early = trainer.should_stop
            self._tell("end_training")

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell("end_fit")

    def _begin_pass(self, source: Pass) -> None:
        if source.number == 0 and self._watcher and self._watcher.run.stage == "fit":
            with contextlib.suppress(Exception):  # an iterable of the user's own may be anything
                loader = source.loader
                self._fitted.append((source.phase, weakref.ref(loader), selections(loader)))
        self._tell("begin_pass", source)

    # ---------------------------------------------------------------------- evaluation

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        sanity = trainer.sanity_checking
        lengths = trainer.num_sanity_val_batches if sanity else trainer.num_val_batches
        self._begin_evaluation("val", trainer.val_dataloaders, lengths, trainer.limit_val_batches)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        phase: Phase = "eval" if self._watcher and self._watcher.run.stage == "rescore" else "test"
        loaders, lengths = trainer.test_dataloaders, trainer.num_test_batches
        self._begin_evaluation(phase, loaders, lengths, trainer.limit_test_batches)

    def _begin_evaluation(self, phase: Phase, loaders: Any, lengths: Any, limit: float) -> None:
        if self._watcher is None:
            return
        self._watcher.drop_step()
        sanity, loaders = self._watcher.run.trainer.sanity_checking, each_loader(loaders)
        self._evaluating = []
        for position, (loader, length) in enumerate(zip(loaders, lengths, strict=False)):
            name = f"{phase}.{position}" if len(loaders) > 1 else phase
            source = Pass(phase, name, loader, self._evaluations, length, sanity)
            source.complete = _is_whole(limit) and not sanity
            self._evaluating.append(source)
            self._begin_pass(source)
        self._evaluations += not sanity
        self._tell("begin_evaluation", self._evaluating)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        watcher = self._watcher
        if watcher is None or dataloader_idx >= len(self._evaluating):
            return
        source = self._evaluating[dataloader_idx]
        source.add(batch)
        first = source.batches == 1
        if watcher.evaluation.picks(first, watcher.run.batches) or (first and source.number < 2):
            hook = "test_step" if trainer.testing else "validation_step"
            _begin_step(watcher, source, hook, batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        for source in self._evaluating:
            self._tell("end_pass", source)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell("end_evaluation", self._evaluating)

    on_test_batch_start = on_validation_batch_start
    on_validation_batch_end = on_test_batch_end = on_train_batch_end
    on_test_epoch_end, on_test_end = on_validation_epoch_end, on_validation_end


def _begin_step(
    watcher: Watcher, source: Pass, hook: str, batch: Any, index: int, loader: int
) -> None:
    run = watcher.run
    step = Step(source.phase, source, batch, optimizers=run.optimizers)
    step.rerun = lambda: call_hook(run, hook, batch, index, loader)
    # The sanity check drops its results, and its second batch compiles as the first would.
    disposable = source.sanity and index == 0 and source.length > 1
    watcher.begin_step(
        step, [batch], lambda: lightning_state.running_hook(run.model) == hook, disposable
    )


def call_hook(run: RunView, hook: str, *args: Any) -> Any:
    """Call a hook of the LightningModule, with as many of the arguments as it takes."""
    method = getattr(run.model, hook)
    kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        args = args[:-1]  # Lightning passes the loader's number only if there are several
    else:
        args = args[: kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    if not hook.endswith("_step"):
        return method(*args)
    with run.trainer.precision_plugin.forward_context():
        return method(*args)


def _is_whole(limit: float) -> bool:
    """Whether a `limit_*_batches` means all batches. The integer 1 means one batch."""
    return isinstance(limit, float) and limit == 1
