"""The mode, selection and decay guards in a job of two processes."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch import strategies
from torch.optim import AdamW

from heldout_callbacks import Guards, ValidationEarlyStopping, decay_groups
from tests.guards.programs import (
    DECAY,
    LR,
    Classifier,
    Layer,
    Worsening,
    alarms,
    fit,
    in_two_processes,
    keep_best,
    mlp,
)

DDP = {"devices": 2, "strategy": "ddp"}


class Synced(Worsening):
    def record(self, name, value, y):
        self.log(name, value, on_step=False, on_epoch=True, batch_size=len(y), sync_dist=True)


class Sharded(Synced):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def grouped(module):
    return AdamW(decay_groups(module, DECAY), lr=LR)


def checks(program, *callbacks):
    return [finding.check for finding in alarms(program, *callbacks)]


def guards_change_nothing():
    models = []

    def program(guards):
        models.append(Synced(optimizer=grouped))
        fit(guards, models[-1], **DDP)

    guards = Guards()
    assert checks(program, guards) == [] and "ranks-same-noise" in str(guards.findings)
    torch.manual_seed(torch.initial_seed())
    program([])
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    return guards.decay_groups


def unsynced_monitors_are_reported_and_all_ranks_stop_together():
    assert checks(lambda guards: fit(guards, **DDP)) == ["monitor-differs-between-ranks"]
    stopper = ValidationEarlyStopping(patience=1)
    checks(lambda guards: fit(guards, Worsening(), max_epochs=5, **DDP), stopper)
    verdicts = [None, None]
    dist.all_gather_object(verdicts, (stopper.best_score, stopper.best_epoch, stopper.wait_count))
    assert verdicts[0] == verdicts[1] and stopper.wait_count == 1


def sharding_keeps_the_groups_and_the_best_weights(groups):
    model, guards, stopper = Sharded(optimizer=grouped), Guards(), ValidationEarlyStopping()
    best = keep_best(folder="sharded")

    def program(callbacks):
        strategy = strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        fit(callbacks, model, callbacks=[best], devices=2, strategy=strategy)

    assert checks(program, guards, stopper) == []
    assert guards.decay_groups == groups and stopper.best_epoch == 0
    kept = torch.load(best.best_model_path, weights_only=True)["state_dict"]
    for name, parameter in model.named_parameters():
        assert parameter.full_tensor().equal(kept[name])


def a_finding_on_one_rank_ends_both(rank):
    faulty = Layer(lambda layer, x: F.dropout(x, 0.3, training=layer.training or rank == 1))
    try:
        fit([Guards()], Classifier(mlp(faulty)), **DDP)
    except Exception as error:
        Path(f"ended{rank}").write_text(type(error).__name__)
        sys.exit(0)


def run_rank(rank):
    groups = guards_change_nothing()
    unsynced_monitors_are_reported_and_all_ranks_stop_together()
    if hasattr(strategies, "ModelParallelStrategy"):  # from Lightning 2.3
        sharding_keeps_the_groups_and_the_best_weights(groups)
    a_finding_on_one_rank_ends_both(rank)


def test_under_ddp_and_fsdp():
    in_two_processes(run_rank)
    # No launcher steps in: the first rank's next collective fails once the second has gone.
    assert Path("ended1").read_text() == "GuardError" and Path("ended0").exists()
