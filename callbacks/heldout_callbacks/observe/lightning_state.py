"""The only file that reads Lightning's private state. One test pins each name used here."""

from dataclasses import dataclass
from typing import Any

_ONCE = ("on_train_start", "on_validation_start", "on_test_start")


@dataclass(frozen=True)
class Logged:
    """Where and how one `self.log` key was logged."""

    keys: frozenset[str]  # its names in `trainer.callback_metrics`
    name: str  # as it was given to `self.log`
    hook: str
    loop: str  # "training", "validation" or "test"
    per_batch: bool
    metric: Any  # the torchmetrics object, if one was logged
    times: int  # how often it was logged in this pass


def logged(trainer: Any) -> list[Logged]:
    """Everything that the running call to `fit`, `validate` or `test` has logged so far."""
    epoch = trainer.fit_loop.epoch_loop
    loops: dict[str, dict[str, Any]] = {
        "fit": {"training": epoch, "validation": epoch.val_loop},
        "validate": {"validation": trainer.validate_loop},
        "test": {"test": trainer.test_loop},
    }
    found = []
    for name, loop in loops.get(getattr(trainer.state.fn, "value", ""), {}).items():
        for entry in loop._results.values():
            meta, hook = entry.meta, entry.meta.fx.partition(".")[0]
            keys = [loop._results._forked_name(entry, on_step) for on_step in (False, True)]
            per_batch = "epoch" not in hook and hook not in _ONCE
            found.append(
                Logged(
                    keys=frozenset(key for pair in keys for key in pair),
                    name=meta.name,
                    hook=hook,
                    loop=name,
                    per_batch=per_batch,
                    metric=entry.value if meta.on_epoch and not entry.is_tensor else None,
                    times=entry._update_count,
                )
            )
    return found


def running_hook(module: Any) -> str | None:
    """The name of the hook that Lightning is in, such as "validation_step"."""
    return module._current_fx_name


def passed_test_loaders(trainer: Any) -> Any:
    """The loaders that were passed to `trainer.test`, or None if a hook is to make them."""
    source = trainer.test_loop._data_source
    return None if source.is_module() else source.instance


def is_finetuning(trainer: Any) -> bool:
    """Whether Lightning's `BaseFinetuning`, under either package name, freezes the model."""
    return any(hasattr(c, "finetune_function") for c in getattr(trainer, "callbacks", ()))


def debug_option(trainer: Any) -> str | None:
    """The option, if one is on, that makes a run a smoke test whose scores mean nothing."""
    return next((k for k in ("fast_dev_run", "overfit_batches") if getattr(trainer, k, 0)), None)
