"""Checkpoints of earlier formats, upgraded as they are read."""

import warnings
from typing import Any


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Change a checkpoint of format 1 or 2, in place, into what is written today."""
    if checkpoint["heldout"].get("format", 1) >= 3 or "keeper" not in checkpoint:
        return
    _count_muon_steps(checkpoint)
    state = checkpoint["keeper"]
    # Format 1 may hold no scheduler: its rate followed from the step.
    state["lacks_schedules"] = not checkpoint["lr_schedulers"]
    # The random state at the start of the epoch was not kept, so a user's loader is not replayed.
    loaders = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
    state["positions"] = [{"now": random, "loaders": loaders} for random in state.pop("random")]


def catch_up_schedules(trainer: Any) -> None:
    """Bring new schedulers to the step that is being resumed."""
    for config in trainer.lr_scheduler_configs:
        config.scheduler.last_epoch = trainer.global_step - 1
        with warnings.catch_warnings(action="ignore"):
            config.scheduler.step()


def _count_muon_steps(checkpoint: dict[str, Any]) -> None:
    """Add `step` to the state of each Muon parameter, without which torch does not load it."""
    for optimizer in checkpoint["optimizer_states"]:
        for group in optimizer["param_groups"]:
            if not group.get("muon"):
                continue
            for key in group["params"]:
                if key in optimizer["state"]:
                    optimizer["state"][key].setdefault("step", float(checkpoint["global_step"]))
