"""Whether the processes of a job agree on the split, and divide the training rows between them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from heldout_callbacks.arrays import among
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.hashing import mix
from heldout_callbacks.leakage.duplicates import FEWEST_ROWS
from heldout_callbacks.leakage.recorder import Record
from heldout_callbacks.observe import samplers
from heldout_callbacks.observe.loaders import samplers_of

Plan = tuple[tuple[int, ...], int | None]


def plan_of(loader: Any) -> Plan:
    """A checksum of the rows that a distributed loader draws from, and the seed of its shuffle."""
    parts = samplers.selections(loader) if samplers.is_sharded(loader) else []
    seeds = (s.seed for s in samplers_of(loader) if type(s) is DistributedSampler and s.shuffle)
    return tuple(int(mix(part.rows.astype(np.uint64)).sum()) for part in parts), next(seeds, None)


def judge_plans(plans: list[Plan]) -> Iterator[Finding]:
    """Compare each rank's `plan_of`. It uses row indices, which augmentation cannot disguise."""
    selections, seeds = map(set, zip(*plans, strict=True))
    if len(selections) > 1:
        yield different_splits()
    elif len(seeds) > 1:
        yield _overlap(1 - (1 - 1 / len(plans)) ** (len(plans) - 1))


def judge_shards(shards: list[Record]) -> Iterator[Finding]:
    """Compare the first two ranks by content, which needs no sampler."""
    if len(shards) > 1 and len(shards[0]) and shards[0].hashes.keys() == shards[1].hashes.keys():
        ours, theirs = (shard.identity(list(shard.hashes)) for shard in shards[:2])
        # Rows that repeat within a shard are in the other one as well, by no fault.
        fraction, repeats = among(ours, theirs).mean(), 1 - len(np.unique(ours)) / len(ours)
        if fraction > 0.1 + 3 * repeats and fraction * len(ours) >= FEWEST_ROWS:
            yield _overlap(fraction)


def different_splits() -> Finding:
    message = "the processes drew different splits, so each trains on the others' held-out rows."
    fix = "give the split a generator with a fixed seed"
    return finding("ranks-split-differently", "error", "", message, fix)


def _overlap(fraction: float) -> Finding:
    message = (
        f"about {fraction:.0%} of one process's training rows go to another too, so an epoch "
        "repeats rows and may miss others."
    )
    fix = "give every rank a DistributedSampler with the same seed, or its own part of the stream"
    return finding("ranks-overlap", "warning", "train", message, fix)
