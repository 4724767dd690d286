"""Everything in a Trainer that acts on a logged key, and what can be wrong with its choice."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.observe.lightning_state import Logged
from heldout_callbacks.selection import metric_names


@dataclass(frozen=True)
class Monitor:
    job: Literal["stop", "keep", "schedule"]
    owner: Any  # the callback or scheduler
    key: str

    @property
    def who(self) -> str:
        return type(self.owner).__name__


def monitors(trainer: Any) -> list[Monitor]:
    """The callbacks and schedulers that act on a logged key, unless it counts steps or epochs."""
    # Recognized by attributes, so that `pytorch_lightning`'s classes and users' own count too.
    found = []
    for callback in trainer.callbacks:
        key, keeps = getattr(callback, "monitor", None), hasattr(callback, "best_model_score")
        acts = (keeps or hasattr(callback, "patience")) and getattr(callback, "save_top_k", 1) != 0
        if isinstance(key, str) and acts and hasattr(callback, "mode"):
            found.append(Monitor("keep" if keeps else "stop", callback, key))
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau) and config.monitor:
            found.append(Monitor("schedule", config.scheduler, config.monitor))
    return [monitor for monitor in found if not metric_names.is_counter(monitor.key)]


def is_selecting(trainer: Any) -> bool:
    """Whether the running evaluation is one that monitors act on."""
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def scores(trainer: Any) -> dict[str, float]:
    values = trainer.callback_metrics.items()
    return {k: float(v) for k, v in values if not isinstance(v, torch.Tensor) or v.numel() == 1}


def on_each_rank(trainer: Any, values: list[float]) -> list[list[float]]:
    """For each value, what every rank holds. All ranks must call this together."""
    if trainer.world_size == 1 or not values:
        return [[value] for value in values]
    device = trainer.strategy.root_device
    gathered = trainer.strategy.all_gather(torch.tensor(values, dtype=torch.float32, device=device))
    return gathered.reshape(-1, len(values)).T.tolist()


def not_from_validation(who: str, key: str, entries: list[Logged], severity: Severity) -> Finding:
    hooks = [e.hook for e in entries if key in e.keys and e.loop == "training"]
    valid = sorted({min(e.keys, key=len) for e in entries if e.loop == "validation"} - {key})
    fix = f"monitor a key that only validation logs ({', '.join(valid[:6]) or 'it logs none'})"
    if not hooks:
        source = "the validation loop did not log with self.log"
    elif any(key in e.keys and e.loop == "validation" for e in entries):
        source, fix = f"{hooks[0]} logs as well as validation", "give each loop its own key"
    else:
        source = f"{hooks[0]} logs: a score on training rows cannot show overfitting"
    message = f"{who} monitors a key that {source}."
    return finding("monitor-not-validation", severity, key, message, fix)


def wrong_direction(who: str, key: str, better: str, evidence: str, severity: Severity) -> Finding:
    seeks, means = ("lowest", "higher") if better == "max" else ("highest", "lower")
    verb = "is" if severity == "error" else "seems"
    message = f"{who} seeks the {seeks} value, but {means} {verb} better: {evidence}."
    return finding("monitor-wrong-direction", severity, key, message, f'set mode="{better}"')


def not_finite(key: str, value: float, epoch: int, severity: Severity = "warning") -> Finding:
    message = f"the monitored value is {value} in epoch {epoch}, and cannot be compared."
    fix = "look for a mean of nothing, a division by zero, or a learning rate that diverges"
    return finding("monitor-not-finite", severity, key, message, fix)


def differs_between_ranks(key: str, values: list[float]) -> Finding | None:
    first = values[0]
    if all(math.isclose(v, first, rel_tol=1e-6) or (v != v and first != first) for v in values):
        return None
    shown = ", ".join(f"{value:.4g}" for value in values[:4])
    message = (
        f"the monitored value differs between ranks ({shown}), as it does when each scores its own "
        "shard or draws its own random numbers."
    )
    fix = "log it with sync_dist=True, or log a torchmetrics object"
    return finding("monitor-differs-between-ranks", "warning", key, message, fix)


def short_patience(trainer: Any, monitor: Monitor) -> Finding | None:
    """Warn if patience can run out within one epoch, in a run that is planned in several epochs."""
    patience, batches = getattr(monitor.owner, "patience", None), trainer.num_training_batches
    in_steps = trainer.check_val_every_n_epoch is None
    in_steps |= trainer.max_steps > 0 and trainer.max_epochs in (None, -1)
    if patience is None or in_steps or trainer.max_epochs == 1 or not math.isfinite(batches):
        return None
    every: float | None
    if monitor.job == "schedule":
        config = next(c for c in trainer.lr_scheduler_configs if c.scheduler is monitor.owner)
        every, unit = (config.frequency if config.interval == "step" else None), "steps"
        patience += 1  # it acts on the first one beyond its patience
    else:
        every, unit = trainer.val_check_batch, "validations"
    per_epoch = int(batches // every) if every else 1
    if max(patience, 1) >= per_epoch:
        return None
    message = (
        f"{monitor.who}'s patience={monitor.owner.patience} counts {unit}, and an epoch has "
        f"{per_epoch}: it can act before one epoch has passed."
    )
    fix = f"multiply a patience that is meant in epochs by {per_epoch}"
    return finding("patience-within-epoch", "warning", monitor.key, message, fix)
