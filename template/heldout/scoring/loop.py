"""Score any rows of a split with a module's own `validation_step` or `test_step`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng

from heldout.data.subsets import Subsets, subsets_in
from heldout.errors import UserError
from heldout.scoring.metrics import Score, default_metrics
from heldout.scoring.results import RowResults
from heldout.scoring.stand_in import StandIn, score_name

__all__ = ["row_results", "run_pass", "score_name", "trivial_results"]

# A logged score is measured on blocks of rows. With fewer than 8 its variance is hardly known,
# more than 32 narrow the interval no further, and 16 rows usually hold two classes.
FEWEST_BLOCKS, MOST_BLOCKS, BLOCK_ROWS = 8, 32, 16

Pass = tuple[RowResults | None, dict[str, float]]  # per-row results, and the logged scores by name


@torch.no_grad()
def run_pass(module: LightningModule, batches: Iterable[Any], epoch_hooks: bool = True) -> Pass:
    """What `validation_step` returns for the rows of these batches, and the scores that it logs.

    The module is in eval mode and has a Trainer. Its state and the random generators stay as
    they were. Without `epoch_hooks`, nothing but the step is called.
    """
    loader = 0 if subsets_in(module.trainer).loader_count("val") > 1 else None
    with isolate_rng(include_cuda=module.device.type == "cuda"):
        stand_in = StandIn(module, "validation", epoch_hooks, loader)
        stand_in.run(batches)
        return stand_in.gathered.results(batches), stand_in.scores()


@torch.no_grad()
def row_results(
    module: LightningModule,
    subsets: Subsets,
    split: str,
    positions: np.ndarray | None = None,
    whole: Pass | None = None,
    rough: bool = False,
) -> RowResults:
    """The results of these rows of a split, or of all its rows. It takes one pass over them.

    `whole` is what `run_pass` gave for them, if known. It saves the pass unless scores were logged.
    Logged scores that are no plain means take half a pass more, unless `rough` values will do.
    """
    positions = np.arange(subsets.size(split)) if positions is None else np.asarray(positions)
    if (
        whole is None
        and split in ("train", "val", "reserved")
        and getattr(module, "drops_padding", False)
    ):
        whole = run_pass(module, subsets.loader(split, positions))
    results, logged = whole or (None, {})
    if results is not None:
        positions = positions[: len(results)]  # trainer.limit_val_batches keeps the first rows
    if results is None or logged:
        results = _by_blocks(module, subsets, split, positions, rough)
        return centred(results, logged)
    results.groups, results.in_time = subsets.groups(split)[positions], subsets.in_time(split)
    return results


def centred(results: RowResults, scores: dict[str, float]) -> RowResults:
    """Shift the rows' values in place, so that their means equal these scores of a whole pass."""
    for name in scores.keys() & results.row_scores.keys():
        results.row_scores[name] = results.row_scores[name] - results.value(name) + scores[name]
    vars(results).pop("scores", None)
    return results


def trivial_results(results: RowResults, subsets: Subsets) -> RowResults | None:
    """The same rows, each given the best answer that ignores its inputs, if there is one."""
    if results.outputs is None or results.outputs.shape[1:] != (results.module.task.outputs,):
        return None  # a subclass gives the outputs another shape and meaning
    if results.module.task.generative:
        return None
    answer = results.module.task.trivial(*subsets.training_targets()).to(results.outputs)
    trivial = replace(results, outputs=answer.expand_as(results.outputs), row_scores={})
    # It answers with the commoner class, whatever threshold was chosen for the model.
    for name, metric in default_metrics(replace(results.module.task, threshold=0.5)).items():
        if isinstance(trivial.metrics.get(name), Score):
            trivial.metrics[name] = metric
    return trivial


def _by_blocks(
    module: LightningModule, subsets: Subsets, split: str, positions: np.ndarray, rough: bool
) -> RowResults:
    """Score the rows a block at a time, for a module whose logged scores have no per-row values."""
    groups, in_time = subsets.groups(split)[positions], subsets.in_time(split)
    block = _blocks(groups, in_time)
    count = block.max() + 1
    part, _, index = split.partition(":")
    stage, source = ("test", "test") if part == "test" else ("validation", "val")
    loader = int(index or 0) if subsets.loader_count(source) > 1 else None

    def scores_after(number: int) -> dict[str, float]:
        stand_in.run(subsets.loader(split, positions[block == number]))
        try:
            return stand_in.scores()
        except (ValueError, ZeroDivisionError):  # as scikit-learn's AUROC is on one class
            if number == count - 1:
                raise
            return {}

    with isolate_rng(include_cuda=module.device.type == "cuda"):
        stand_in = StandIn(module, stage, True, loader)
        running = [scores_after(number) for number in range(count)]
        scores, results = running[-1], stand_in.gathered.results() or RowResults(groups)
        # A few rows may lack a class, which gives a score such as F1 a false start. So the earlier
        # blocks are added once more, and measured by what they do to the score of all the rows.
        again = 0 if rough or not scores or stand_in.logs_only_means() else count // 2
        running += [scores_after(number) for number in range(again)]
    if len(results) != len(positions):
        raise UserError(
            f"{stage}_step returned results for {len(results):,} rows of {len(positions):,}.\n"
            "  Return one value for each row, and give tokens or pixels as its `weights`."
        )
    if results.module is not None:
        results = results.take(np.argsort(np.argsort(block, kind="stable")))
    results.groups, results.in_time = block if scores else groups, in_time
    sizes = np.bincount(block, results.weights)
    for name, score in scores.items():
        values = np.full(count, score)
        if name not in stand_in.totals():
            so_far = np.array([each.get(name, np.nan) for each in running])
            added = _block_values(so_far, np.concatenate([sizes, sizes[:again]]))
            values = np.concatenate([added[count:], added[again:count]])
            values += score - np.average(values, weights=sizes)
        results.row_scores[name] = values[block]
    return results


def _blocks(groups: np.ndarray, in_time: bool) -> np.ndarray:
    """The block of each row. Groups stay whole, and `in_time` they keep their order."""
    distinct, group = np.unique(groups, return_inverse=True)
    count = int(np.clip(len(group) // BLOCK_ROWS, FEWEST_BLOCKS, MOST_BLOCKS))
    count = max(min(count, len(distinct), len(group) // 2), 1)  # a step may need two rows
    order = np.arange(len(distinct))
    if not in_time:
        order = np.random.default_rng(0).permutation(order)
    return order[group] * count // len(distinct)


def _block_values(so_far: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """What each block added to a score, from the score of the first block, the first two, ...

    For a mean these are the blocks' own means. A score such as AUROC is no mean, but it varies as
    the mean of these values does. Either way their mean, weighted by `sizes`, is the last score.
    """
    values = np.full(len(sizes), so_far[-1])
    reached, total, first = np.cumsum(sizes), 0.0, 0
    for last, score in enumerate(so_far):
        size = sizes[first : last + 1].sum()
        if np.isfinite(score) and size:  # else this block is taken together with the next
            values[first : last + 1] = (reached[last] * score - total) / size
            total, first = reached[last] * score, last + 1
    return values
