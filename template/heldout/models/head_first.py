"""Fitting a new head on a frozen backbone's features, before the backbone is fine-tuned.

A random head sends large, meaningless gradients into pretrained weights (Kumar et al. 2022).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from heldout._lightning import validate_now
from heldout.data.subsets import subsets_in
from heldout.steps import row_losses

MOST_ROWS = 20_000  # the most rows to fit the head on; more would hardly change a linear fit
FOLDS = 5  # the rows of one fold choose the penalty
PENALTIES = [64 / 4**power for power in range(11)]  # L2 strengths, on standardized features
# Steps of L-BFGS. A trial needs few, because it starts from the fit of the penalty before it.
TRIAL_STEPS, FINAL_STEPS = 10, 40
CLEARLY_WORSE = 1.02  # a loss this many times the best ends the search at once


class HeadFirst(Callback):
    """Fits `module.net.head` before the first step, and validates that model like any other.

    So the fine-tuned weights become the run's best only if they beat it on validation.
    A network with a pretrained backbone brings this callback itself.
    """

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if not module.net.head_is_new:
            return
        subsets = subsets_in(trainer)
        rows = np.sort(np.random.default_rng(0).permutation(subsets.size("train"))[:MOST_ROWS])
        columns = _features(trainer, module, subsets.loader("train", rows))
        if len(columns[0]) < len(rows):  # process r has rows r, r + world, ..., and some padding
            columns = [x.transpose(0, 1).flatten(0, 1) for x in module.all_gather(columns)]
        features, target, *weights = (column[: len(rows)] for column in columns)

        def loss(outputs: Tensor, part: Tensor) -> Tensor:
            if weights:
                return (weights[0][part] * row_losses(module.loss, outputs, target[part])).mean()
            return module.loss(outputs, target[part])

        groups = np.unique(subsets.groups("train")[rows], return_inverse=True)[1]
        folds = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLDS
        held = folds == FOLDS - 1
        fitted = fit_linear(features, module.net.head.out_features, loss, torch.from_numpy(held))
        module.net.set_head(*trainer.strategy.broadcast([part.cpu() for part in fitted]))
        if trainer.enable_validation:
            validate_now(trainer)


def fit_linear(
    features: Tensor, outputs: int, loss: Callable[[Tensor, Tensor], Tensor], held: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a linear model, by L-BFGS.

    Args:
        features: One row for each training row.
        outputs: The number of logits.
        loss: From some rows' outputs and their positions, to their mean loss.
        held: Marks the rows that choose the L2 penalty. The last fit uses them too.
    """
    mean, std = features.mean(0), features.std(0, correction=0)
    scale = (std + std.mean()).clamp(min=1e-6) / 2  # a feature that seldom fires stays small
    x = (features - mean) / scale
    weight, bias = x.new_zeros(outputs, x.shape[1]), x.new_zeros(outputs)
    parameters = [weight.requires_grad_(), bias.requires_grad_()]

    def fit(rows: Tensor, penalty: float, iterations: int) -> None:
        optimizer = torch.optim.LBFGS(
            parameters, max_iter=iterations, line_search_fn="strong_wolfe"
        )
        inputs = x[rows]

        def objective() -> Tensor:
            optimizer.zero_grad()
            value = loss(inputs @ weight.T + bias, rows) + penalty / 2 * weight.square().sum()
            value.backward()
            return value.detach()

        optimizer.step(objective)

    rest, scored = (mask.nonzero().flatten().to(x.device) for mask in (~held, held))
    chosen, least = 1.0, np.inf
    for penalty in PENALTIES:
        if not len(scored):  # too few rows to choose by
            break
        fit(rest, penalty, TRIAL_STEPS)
        value = loss(x[scored] @ weight.detach().T + bias.detach(), scored).item()
        if value < least:
            chosen, least = penalty, value
        elif penalty < chosen / 4 or value > CLEARLY_WORSE * least:  # or worse twice running
            break
    fit(torch.cat([rest, scored]), chosen, FINAL_STEPS)
    unscaled = weight.detach() / scale
    return unscaled, bias.detach() - unscaled @ mean


@torch.no_grad()
def _features(trainer: Trainer, module: Any, loader: Any) -> list[Tensor]:
    """Each row's features in eval mode, without augmentation; then its target and any weight."""
    parts = []
    module.net.eval()
    for batch in loader:
        batch = trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(batch))
        with trainer.precision_plugin.forward_context():
            features = module.net(batch[0], features=True)
        # Copied, since CUDA graphs write the next batch's outputs over these.
        parts.append([features.to(torch.float32, copy=True), *batch[1:]])
    module.net.train()
    return [torch.cat(column) for column in zip(*parts, strict=True)]
