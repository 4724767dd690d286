"""Checkpoints and summaries of earlier formats, upgraded as they are read."""

from typing import Any


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Change a checkpoint of format 1 or 2, in place, into what is written today."""
    if checkpoint["heldout"].get("format", 1) >= 3:
        return
    _count_muon_steps(checkpoint)


def _count_muon_steps(checkpoint: dict[str, Any]) -> None:
    """Muon's kernels had no `step`, without which torch does not load the optimizer's state."""
    for optimizer in checkpoint.get("optimizer_states", ()):
        for group in optimizer["param_groups"]:
            if not group.get("muon"):
                continue
            for key in group["params"]:
                if key in optimizer["state"]:
                    optimizer["state"][key].setdefault("step", float(checkpoint["global_step"]))
