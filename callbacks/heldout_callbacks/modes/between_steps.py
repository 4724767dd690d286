"""Catches a hook or callback that runs validation rows through BatchNorm in train mode."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_pre_hook

from heldout_callbacks.observe.batches import tensors_of
from heldout_callbacks.observe.lightning_state import running_hook
from heldout_callbacks.observe.tensors import sample_of

STEPS = ("training_step", "validation_step", "test_step")


class BetweenSteps:
    """Lists in `learners` the BatchNorm layers that train on `batch` outside a step, until `close`.

    It recognizes the batch's first row, so recomputing statistics on training data is not flagged.
    """

    def __init__(self, module: nn.Module, batch: Any) -> None:
        self.learners: list[nn.Module] = []
        self._module = module
        tensors = (t for t in tensors_of(batch) if t.ndim > 1 and len(t))
        self._first_rows = {t.shape[1:]: sample_of(t[0]) for t in tensors}
        self._own = set(map(id, module.modules()))
        self._on_validation_rows = False
        self.close = register_module_forward_pre_hook(self._see).remove

    def _see(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if id(layer) not in self._own or running_hook(self._module) in STEPS:
            return
        given = args[0] if args else None
        if type(given) is Tensor and given.ndim > 1 and not given.is_nested and len(given):
            known = self._first_rows.get(given.shape[1:])
            if known is not None:
                self._on_validation_rows = sample_of(given[0]).equal(known)
        learns = isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
        if learns and self._on_validation_rows and layer not in self.learners:
            self.learners.append(layer)
