"""The test-set and leakage guards in a job of two processes."""

import json
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

from heldout_callbacks import GuardError, LeakageCheck, TestLockout, ledger
from heldout_callbacks.lockout import weights_fingerprint
from tests.guards.feeds import Idle, cut, feed, trainer
from tests.guards.programs import SIZES, in_two_processes, table
from tests.guards.test_test_set import Stream

TWO = {"devices": 2, "strategy": "ddp", "max_epochs": 1}


def healthy(guards, rank):
    feed(guards, *cut(*table()), **TWO)


def padded(guards, rank):
    feed(guards, *cut(*table(260))[:2], **TWO)


def padding_dropped(guards, rank):
    model = Idle()
    model.drops_padding = True
    trainer(guards, **TWO).fit(model, *(DataLoader(rows, 32) for rows in cut(*table(260))[:2]))


def own_subsets(guards, rank):
    rows = TensorDataset(*table())
    feed(guards, *random_split(rows, SIZES, torch.Generator().manual_seed(rank))[:2], **TWO)


def own_tensors(guards, rank):
    columns = table()
    torch.manual_seed(rank)
    feed(guards, *cut(*columns)[:2], **TWO)


def own_shards(guards, rank):
    torch.manual_seed(rank)
    parts = random_split(TensorDataset(*table()), SIZES)[:2]
    feed(guards, *parts, use_distributed_sampler=False, **TWO)


def own_shuffles(guards, rank):
    train, val, _ = cut(*table())
    feed(
        guards,
        DataLoader(train, 32, sampler=DistributedSampler(train, 2, rank, seed=rank)),
        val,
        **TWO,
    )


def one_stream_for_all(guards, rank):
    train, val, _ = cut(*table())
    feed(guards, train, DataLoader(Stream(val), 32), **TWO)


def second_look(guards, rank):
    parts = cut(*table())
    torch.manual_seed(1)
    feed(guards, *parts, **TWO)


EXPECTED = {
    healthy: [],
    padded: ["padded-evaluation"],
    padding_dropped: [],
    own_subsets: ["ranks-split-differently"],
    own_tensors: ["ranks-split-differently"],
    own_shards: [],
    own_shuffles: ["ranks-overlap"],
    one_stream_for_all: ["rows-counted-twice"],
    second_look: ["test-set-reused"],
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))


def run_rank(rank):
    from torch.distributed.fsdp import fully_shard

    warnings.simplefilter("ignore")
    found = {}
    for program in EXPECTED:
        guards = [LeakageCheck(), TestLockout(unlock=True)]
        pl.seed_everything(0)
        try:
            program(guards, rank)
        except GuardError as error:
            assert error.finding.severity == "error"
        found[program.__name__] = [finding.check for g in guards for finding in g.findings]
    found["weights"] = weights_fingerprint(fully_shard(network()))
    Path(f"rank{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_both_ranks_reach_the_same_verdicts_and_enter_one_look():
    in_two_processes(run_rank)
    expected = {program.__name__: checks for program, checks in EXPECTED.items()}
    expected["weights"] = weights_fingerprint(network())
    for rank in (0, 1):
        assert json.loads(Path(f"rank{rank}.json").read_text()) == expected
    look, scores = ledger.read(ledger.ledger_path())
    assert (look["test_set"]["rows"], scores["event"]) == (64, "scores")
