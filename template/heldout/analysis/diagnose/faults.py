"""Look inside a network as it starts to train, for faults that keep it from learning."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from heldout.analysis.diagnose.samples import rolled
from heldout.runs.fit import randomness
from heldout.scoring.loop import run_pass
from heldout_callbacks.findings import listed

NARROW = 8  # with fewer units than this, a layer may be dead by chance: a lack of capacity
MOST_UNITS = 0.9  # this share of a layer, dead or saturated, is a fault. Half dead is normal
VANISHING = 1e-4  # the smallest gradient norm, over the largest
EXPLODING = 100  # the spread of the first outputs. A sound network's is about 1
STUCK_PARAMETERS = 0.1  # a smaller share may be an unused head

_RECTIFIERS = ("relu", "relu6", "gelu", "silu", "mish", "hardswish")
_BOUNDED = {"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d")


@dataclass(frozen=True)
class Fault:
    text: str
    wiring: bool = False  # no setting can mend it, even if a wider network hides it
    grave: bool = False  # counts even if the score is good: a wrong loss, or little can learn


class Activations(TorchFunctionMode):
    """The activations of a module's validation step on one batch, in modules or bare functions.

    Attributes:
        dead: The largest share of one layer's rectified units that never fire.
        saturated: The largest share of one layer's sigmoid or tanh values that are at their limits.
        output_spread: The standard deviation of the last layer's outputs.
        widths: The number of units in each linear or convolutional layer.
    """

    def __init__(self, module: LightningModule, batch: Any) -> None:
        super().__init__()
        self.dead = self.saturated = self.output_spread = 0.0
        self.widths: list[int] = []
        with self:
            run_pass(module, [batch], epoch_hooks=False)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").rstrip("_")
        if not (isinstance(result, Tensor) and result.ndim > 1 and result.numel() > 1):
            return result
        # Channels come second in an image, and features last in a table or a sequence.
        values = result.detach().movedim(1 if result.ndim > 3 or name == "conv1d" else -1, 0)
        if name in _LAYERS:
            self.widths.append(len(values))
            self.output_spread = float(values.float().std())
        if len(values) >= NARROW and name in _RECTIFIERS:
            silent = values.flatten(1).abs().amax(1) < 1e-6
            self.dead = max(self.dead, float(silent.float().mean()))
        if len(values) >= NARROW and name in _BOUNDED:
            low, high = _BOUNDED[name]
            flat = torch.minimum(values - low, high - values) < (high - low) / 100
            self.saturated = max(self.saturated, float(flat.float().mean()))
        return result


class Inspector(Callback):
    """Watches a new module train on one batch. Call `finish` within that fit, then `faults`."""

    def __init__(self, module: LightningModule) -> None:
        self.named = dict(module.named_parameters())
        self.reached: set[Tensor] = set()  # the parameters that the loss depends on
        self.gradients: dict[str, float] = {}  # each weight matrix's first gradient norm
        self.dead_at_end, self.mixes_rows = 0.0, False
        hidden = [n for n, p in self.named.items() if p.ndim > 1 and p.requires_grad][:-1]
        equal = [name for name in hidden if _has_equal_units(self.named[name])]
        # A few layers of zeros are deliberate, as in LoRA or a residual branch.
        self.equal_layers = equal if len(equal) > len(hidden) / 2 else []

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        self.index = index
        if index == 0:
            self.first = Activations(module, batch)
            groups = (group for each in trainer.optimizers for group in each.param_groups)
            self.optimized = {parameter for group in groups for parameter in group["params"]}

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if self.index < 2:  # two optimizers may take turns
            self.reached.update(_leaves(loss))

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        for name, p in self.named.items():
            if self.index == 0 and p.grad is not None and p.ndim > 1 and not p.grad.is_sparse:
                self.gradients[name] = float(p.grad.norm())

    def finish(self, module: LightningModule, batch: Any) -> None:
        self.dead_at_end = Activations(module, batch).dead
        self.mixes_rows = _mixes_rows(module, batch)

    def faults(self, learnt: bool, learnt_at_any_rate: bool) -> list[Fault]:
        """What was seen to be wrong. Some signs count only if the batch was not learnt."""
        found = list(self._stuck_parameters(count_frozen=not learnt_at_any_rate))
        if self.mixes_rows:
            text = "A row's loss depends on its place in the batch: look for a wrong reshape"
            found.append(Fault(text, wiring=True))
        if self.equal_layers:
            text = f"The units of {self.equal_layers[0]} all start equal: draw them at random"
            found.append(Fault(text, wiring=True))
        return found + [Fault(text) for text in self._weak_signals(learnt)]

    def _stuck_parameters(self, count_frozen: bool) -> Iterator[Fault]:
        moving = self.reached & self.optimized
        frozen = {n: p.numel() for n, p in self.named.items() if not p.requires_grad}
        unmoved = {
            n: p.numel() for n, p in self.named.items() if n not in frozen and p not in moving
        }
        strays = self.reached - set(self.named.values())
        if strays:
            count = sum(parameter.numel() for parameter in strays)
            unmoved["layers that are no submodule (kept in a plain list?)"] = count
        total = sum(parameter.numel() for parameter in (*self.named.values(), *strays))
        states = {"get no gradient (a detach()?) or are in no optimizer": unmoved}
        if count_frozen:  # otherwise the freezing may well be meant
            states["are frozen"] = frozen
        for state, counts in states.items():
            count = sum(counts.values())
            if count > STUCK_PARAMETERS * total:
                text = f"{count:,} of {total:,} parameters {state}: {listed(counts, 3)}"
                yield Fault(text, wiring=True, grave=counts is unmoved and count > total / 2)

    def _weak_signals(self, learnt: bool) -> Iterator[str]:
        """Dead or saturated units, and gradients that explode or vanish."""
        first, norms = self.first, {name: norm for name, norm in self.gradients.items() if norm}
        if first.dead >= MOST_UNITS:
            yield f"{first.dead:.0%} of one layer's units are dead from the start"
        elif self.dead_at_end >= MOST_UNITS and not learnt:
            yield f"{self.dead_at_end:.0%} of one layer's units die on the way"
        if first.saturated >= MOST_UNITS:
            yield f"{first.saturated:.0%} of one layer's activations start saturated"
        if not all(map(math.isfinite, norms.values())):
            yield "The first gradients are not finite"
        elif first.output_spread > EXPLODING:
            yield (
                f"Weights or inputs are too large: the first outputs are {first.output_spread:.2g},"
                f" and gradients explode to a norm of {max(norms.values(), default=0):.3g}"
            )
        elif norms and not learnt:
            small, large = min(norms, key=norms.__getitem__), max(norms, key=norms.__getitem__)
            if norms[small] < VANISHING * norms[large]:
                yield (
                    f"Gradients vanish: their norm is {norms[small]:.1e} in {small}, and "
                    f"{norms[large]:.1e} in {large}"
                )


def _has_equal_units(weight: Tensor) -> bool:
    return len(weight) >= NARROW and bool((weight == weight[:1]).all())


def _mixes_rows(module: LightningModule, batch: Any) -> bool:
    """Whether the loss depends on the order of the rows, and on no random numbers."""
    losses = []
    for seed, each in enumerate((batch, batch, rolled(batch))):
        with randomness.kept():
            torch.manual_seed(seed)
            results, logged = run_pass(module, [each], epoch_hooks=False)
        losses.append(results.value("loss") if results else logged.get("loss", 0.0))
    return losses[0] == losses[1] and not math.isclose(*losses[1:], rel_tol=0.02, abs_tol=1e-4)


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """The parameters that the loss depends on, registered or not."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter):
            yield leaf
        waiting += [following for following, _ in node.next_functions]
