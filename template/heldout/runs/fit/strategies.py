"""DDP and FSDP2, adjusted so that many processes give the answer of one."""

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
    lightning_module: Any
    model: Any
    seed = 0

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """How Lightning shards a loader. Padding changes a score, so scoring is seldom sharded.

        Each rank scores all the rows, unless the module drops the padding.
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
        # DDP averages the ranks' means, which is the batch's mean only for equal shares.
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
    pass


class FSDP(_ExactScoring, ModelParallelStrategy):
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
        """Shard the large layers of each ModuleList alone, then what is left of a `whole` part."""
        holder = isinstance(part, nn.ModuleList | nn.ModuleDict)  # has no forward to hook
        for child in part.children():
            large = holder and sum(p.numel() for p in child.parameters()) >= BLOCK_PARAMETERS
            self._shard_part(child, whole=large or (holder and whole))
        if whole and not holder and any(True for _ in part.parameters()):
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
        return True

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
