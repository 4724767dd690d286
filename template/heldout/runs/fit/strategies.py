"""DDP and FSDP2, adjusted so that many processes give the answer of one."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn

from heldout.data.batches import TrainingBatches
from heldout.errors import UserError

BLOCK_PARAMETERS = 1_000_000  # a smaller layer is not worth a gather of its own


class _ExactScoring:
    lightning_module: Any
    model: Any
    seed = 0

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Padding changes a score, so each rank scores all rows unless the module drops it."""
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
        if isinstance(loader := trainer.train_dataloader, TrainingBatches):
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

    def _shard(self) -> None:
        module = self.lightning_module
        if loose := [name for name, _ in module.named_parameters(recurse=False)]:
            raise UserError(
                f"fsdp cannot shard {loose[0]}.\n  Move it into a submodule, or use ddp."
            )
        if self._layer_sync:  # Lightning applies `sync_batchnorm` under DDP only
            self._layer_sync.apply(module)
        for child in module.children():
            self._shard_part(child, whole=True)

    def _shard_part(self, part: nn.Module, whole: bool) -> None:
        """Shard the large layers of each ModuleList alone, then what is left of a `whole` part."""
        from torch.distributed.fsdp import fully_shard

        holder = isinstance(part, nn.ModuleList | nn.ModuleDict)  # has no forward to hook
        for child in part.children():
            large = holder and sum(p.numel() for p in child.parameters()) >= BLOCK_PARAMETERS
            self._shard_part(child, whole=large or (holder and whole))
        if whole and not holder and any(True for _ in part.parameters()):
            fully_shard(part, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)
