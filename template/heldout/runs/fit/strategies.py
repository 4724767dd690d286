"""DDP and FSDP2, adjusted so that several processes give the gradients and scores of one."""

import ctypes
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.optim import Optimizer

from heldout import _lightning
from heldout.data.batches import TrainingBatches
from heldout.data.transfer import sharded_like
from heldout.errors import UserError
from heldout.runs.store.shards import gathered_on_disk
from heldout.startup import M_MMAP_THRESHOLD

BLOCK_PARAMETERS = 1_000_000  # a smaller layer is not worth a gather of its own
LARGEST_ON_HEAP = 2**20  # bytes; a larger buffer goes back to the system when it is freed


class _ExactScoring:
    """A mixin for strategies that keeps scores and gradients independent of the number of ranks."""

    lightning_module: Any
    model: Any
    seed = 0  # for the sampler's shuffling; `hardware.py` sets it to the recipe's seed

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """The arguments of the `DistributedSampler` that Lightning adds to a loader.

        That sampler pads the ranks to equal length by repeating rows, which would change a score.
        So outside training each rank gets all the rows, unless the module sets `drops_padding` to
        say that it leaves the repeated rows out of its scores.
        """
        trainer = self.lightning_module.trainer
        if trainer.training or getattr(self.lightning_module, "drops_padding", False):
            return {
                "num_replicas": trainer.world_size,
                "rank": trainer.global_rank,
                "seed": self.seed,
            }
        return {"num_replicas": 1, "rank": 0}

    def pre_backward(self, loss: torch.Tensor) -> None:
        # DDP averages the ranks' mean gradients. That is the batch's mean only if the ranks have
        # equal shares of the batch, so each rank's gradient is weighted by its share.
        trainer = self.lightning_module.trainer
        loader = trainer.train_dataloader
        if isinstance(loader, TrainingBatches):
            weight = loader.weight(trainer.fit_loop.epoch_loop.batch_idx)
            loss.register_hook(lambda gradient: gradient * weight)
        super().pre_backward(loss)  # type: ignore[misc]

    def on_validation_start(self) -> None:
        # BatchNorm statistics differ between ranks, and it is rank 0's that are saved.
        for buffer in self.lightning_module.buffers():
            torch.distributed.broadcast(buffer, 0)


class DDP(_ExactScoring, DDPStrategy):
    """Lightning's DDP, with the corrections of `_ExactScoring`."""


class FSDP(_ExactScoring, ModelParallelStrategy):
    """FSDP2 over `processes` ranks, with the corrections of `_ExactScoring`.

    It shards the module's children, unless the module has a `configure_model` of its own.
    """

    def __init__(self, processes: int) -> None:
        # One file, not a folder of shards, so that one process can load it.
        super().__init__(processes, tensor_parallel_size=1, save_distributed_checkpoint=False)

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        if type(model).configure_model is LightningModule.configure_model:
            model.configure_model = self._shard  # type: ignore[method-assign]

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.root_device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            # On the heap, each gathered block would leave a hole that the next cannot use, and
            # the holes add up to more than the whole model.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGEST_ON_HEAP)

    def _shard(self) -> None:
        module = self.lightning_module
        loose = [name for name, _ in module.named_parameters(recurse=False)]
        if loose:
            raise UserError(
                f"fsdp cannot shard {loose[0]}.\n  Move it into a submodule, or use ddp."
            )
        _lightning.sync_batchnorm(self, module)
        for child in module.children():
            if hasattr(child, "sharding_units"):
                self._shard_language_model(child)
            else:
                self._shard_part(child, whole=True)

    def _shard_language_model(self, net: Any) -> None:
        """Shard it, and only then widen it to float32, so that no process holds all its weights."""
        for unit in (*net.sharding_units(), net):
            self._fully_shard(unit)
        if any(weight.element_size() < 4 for weight in net.parameters()):
            net.float()

    def _shard_part(self, part: nn.Module, whole: bool) -> None:
        """Make an FSDP unit of each large layer in any ModuleList or ModuleDict within `part`.

        With `whole`, the remaining parameters of `part` are sharded too. Without it, they are left
        to the unit that encloses `part`.
        """
        # A container has no `forward` for FSDP to hook, so its children are sharded in its place.
        is_container = isinstance(part, nn.ModuleList | nn.ModuleDict)
        for child in part.children():
            is_large = sum(p.numel() for p in child.parameters()) >= BLOCK_PARAMETERS
            self._shard_part(child, whole=is_container and (is_large or whole))
        if whole and not is_container and any(True for _ in part.parameters()):
            self._fully_shard(part)

    def _fully_shard(self, part: nn.Module) -> None:
        from torch.distributed.fsdp import fully_shard

        fully_shard(part, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    # Lightning would gather the whole model and its optimizer on rank 0 to save or load them. Here
    # the states stay sharded until they are written, and each process reads its own part back.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.lightning_module.state_dict(keep_vars=True)  # tied weights stay one object

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        folder = Path(filepath).parent if self.is_global_zero else None
        with gathered_on_disk(checkpoint, folder) as (whole, release):
            if self.is_global_zero:
                # `whole` is memory-mapped. After each write, `release` frees the pages read so far.
                self.checkpoint_io.save_checkpoint(whole, filepath, {"after_write": release})

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        own = dict(self.lightning_module.named_parameters(remove_duplicate=False))
        weights = {
            name: sharded_like(own[name], whole) if name in own else whole
            for name, whole in checkpoint["state_dict"].items()
        }
        self.lightning_module.load_state_dict(weights, strict=strict)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True  # so that Lightning calls `load_optimizer_state_dict`

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            numbers = [number for group in saved["param_groups"] for number in group["params"]]
            for number, weight in zip(numbers, weights, strict=True):
                state = saved["state"].get(number, {})
                for name, value in state.items():
                    if torch.is_tensor(value) and value.shape == weight.shape:
                        state[name] = sharded_like(weight, value)
            optimizer.load_state_dict(saved)
