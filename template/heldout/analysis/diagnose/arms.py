"""A diagnosis's arms: runs that each move one factor, far enough to show whether it matters.

A factor is found by its name among the constructor arguments of the network and the module.
"""

import math
import re
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from heldout import recipe as recipes
from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.reports.labels import as_typed
from heldout.runs import parts

Change = dict[str, Any]

# The arms that are trained.
BASELINE = "baseline"
LOWER_RATE = "a lower learning rate"
HIGHER_RATE = "a higher learning rate"
UPDATES = "more updates"
CAPACITY = "more capacity"
LOOSER = "less regularization"
BUILT_IN = "the built-in network and loss"
TIGHTER = "more regularization"
ALL_ROWS = "all the rows"
HALF_ROWS = "half the rows"
DROPPED = "the suspect columns dropped"
# The baseline's weights, scored in another way.
RECOMPUTED = "BatchNorm's statistics recomputed"
# The reference model, without its trees and with them.
LINEAR = "a linear model"
TREES = "boosted trees"

RATES = (LOWER_RATE, HIGHER_RATE)
REFERENCES = (LINEAR, TREES)
# What a recipe needs so that an arm can be tried.
NEEDS = {
    UPDATES: "trainer.max_epochs or trainer.max_steps",
    CAPACITY: "a constructor argument named like width, hidden, channels, latent, depth or lora",
    LOOSER: "some dropout, weight decay or penalty to turn off",
    TIGHTER: "a constructor argument named like dropout or weight_decay",
    BUILT_IN: "a network or module of your own, trained from scratch on a data.source",
    DROPPED: "a column of which the audit warned",
}

# A very short run is lengthened to about LEAST_UPDATES, which a small network needs to converge.
LEAST_UPDATES, MOST_LONGER = 600, 20
USUAL_RATE = 1e-3  # PyTorch's default for Adam, tried where the recipe's rate is 0
MORE_DROPOUT, MOST_DROPOUT = 0.3, 0.5

_SIZES = "width|hidden|latent|bottleneck|channels|filters|units|embed|d_model"
# Sizes that the data fixes, such as in_channels, do not match.
_WIDTH = rf"(?!(n_?|num_)?(in|out|im|vocab|embeddings)).*({_SIZES}).*|dim|base|lora"
_DEPTH = r"depth|(n_?|num_)?(hidden_)?(layers|blocks)"
_DROPOUT = r".*drop(out)?(_?(p|prob|rate|path))?|p"
_DECAY = r"(weight_)?decay|wd"
_PENALTY = r"l[12](_.*)?|(label_)?smoothing"


def settings(change: Change | None) -> list[str]:
    """A change as `key=value` pairs."""
    return [f"{key}={as_typed(value)}" for key, value in (change or {}).items()]


class Changes:
    """Builds each arm's change to a recipe. A change is empty if the recipe has no such setting."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._settings: dict[str, tuple[float, float]] = {}  # the value, and the default
        module = parts.module_class(recipe)
        owners: dict[str, type[nn.Module | LightningModule]] = {"module": module}
        if recipe.model and "net" in classes.parameters(module):
            owners["model"] = classes.resolve("model", recipe.model, nn.Module)
        for key, cls in owners.items():
            given = (getattr(recipe, key) or {}).get("init_args") or {}
            for name, parameter in classes.parameters(cls).items():
                default = parameter.default if type(parameter.default) in (int, float) else 0
                self._settings[f"{key}.{name}"] = given.get(name, parameter.default), default
        if self._settings.pop("module.optimizer", None):
            self._settings |= {f"optimizer.{k}": (v, v) for k, v in vars(recipe.optimizer).items()}

    def arms(self, rate_factors: list[float], epoch_updates: int) -> dict[str, Change]:
        """Every arm but the baseline, the slowest first. One that cannot be tried is empty.

        Args:
            rate_factors: What to multiply the learning rate by.
            epoch_updates: About how many updates an epoch has.
        """
        found = {UPDATES: self.updates(epoch_updates), CAPACITY: self.capacity()}
        for factor in rate_factors:
            found[HIGHER_RATE if factor > 1 else LOWER_RATE] = self.rate(factor)
        found |= {LOOSER: self.looser(), TIGHTER: self.tighter(), BUILT_IN: self.built_in()}
        fraction = self.recipe.data.fraction
        if fraction < 1:
            return found | {ALL_ROWS: {"data.fraction": 1.0}}
        return found | {HALF_ROWS: {"data.fraction": 0.5}}

    def named(self, pattern: str) -> dict[str, tuple[float, float]]:
        """The value and the default of each numeric setting whose name matches."""
        return {
            key: values
            for key, values in self._settings.items()
            if type(values[0]) in (int, float) and re.fullmatch(pattern, key.partition(".")[2])
        }

    def rate(self, factor: float) -> Change:
        """Scale the learning rate: the module's own argument, or else `optimizer.lr_scale`."""
        own = {key: lr for key, (lr, _) in self.named("lr|learning_rate").items()}
        rates = own or {"optimizer.lr_scale": self.recipe.optimizer.lr_scale}
        return {key: float(f"{lr * factor or USUAL_RATE:.2g}") for key, lr in rates.items()}

    def updates(self, epoch_updates: int) -> Change:
        """Train twice as long, or longer if that is needed to come near LEAST_UPDATES."""
        sizes = {"max_steps": 1, "max_epochs": epoch_updates}
        limits = {key: self.recipe.trainer.get(key) or -1 for key in sizes}
        limits = {key: limit for key, limit in limits.items() if limit > 0}
        updates = min((limit * sizes[key] for key, limit in limits.items()), default=1)
        factor = min(max(2, math.ceil(LEAST_UPDATES / updates)), MOST_LONGER)
        if self.recipe.data.pretrained:
            factor = 2  # fine-tuning needs few updates, and each is slow
        return {f"trainer.{key}": factor * limit for key, limit in limits.items()}

    def capacity(self) -> Change:
        """Enlarge the network: restore any size that is below its default, or else widen it."""
        if self.recipe.init_from:
            return {}  # the weights would not fit
        depths = self.named(_DEPTH)
        change = {key: usual for key, (now, usual) in depths.items() if now < usual}
        for key, (now, usual) in self.named(_WIDTH).items():
            # A LoRA rank of 0 already trains every weight.
            if key not in depths and isinstance(now, int) and now and (now < usual or not change):
                change[key] = max(2 * now, usual, 8)
        return change or {key: now + 1 for key, (now, _) in depths.items()}

    def looser(self) -> Change:
        """No dropout, decay, penalty or label smoothing."""
        found = self.named(f"{_DROPOUT}|{_DECAY}|{_PENALTY}")
        # A whole number above 1 is a size, as in Net(l1=120, l2=84).
        sizes = {key for key, (now, _) in found.items() if isinstance(now, int) and now > 1}
        return {key: 0.0 for key, (now, _) in found.items() if now and key not in sizes}

    def tighter(self) -> Change:
        """More decay and dropout, and augmentation if it is off."""
        decays = {key: now for key, (now, _) in self.named(_DECAY).items()}
        change: Change = {}
        if "optimizer.weight_decay" in decays:
            change["optimizer.weight_decay"] = max(1.0, 3 * decays["optimizer.weight_decay"])
        else:  # a module's own decay may be an L2 penalty, for which 1 is far too much
            change |= {key: max(0.01, 10 * now) for key, now in decays.items()}
        for key, (now, _) in self.named(_DROPOUT).items():
            if now < MOST_DROPOUT:
                change[key] = round(min(now + MORE_DROPOUT, MOST_DROPOUT), 6)
        if not self.recipe.data.augment:
            change["data.augment"] = True
        return change

    def built_in(self) -> Change:
        """heldout's own module and network in place of the user's, where the data is heldout's."""
        recipe = self.recipe
        if recipe.datamodule or recipe.init_from or recipe.data.pretrained:
            return {}
        ours = (recipes.load([recipe.data.modality]).model or {})["class_path"]
        if recipe.module:
            return {"module": None} | ({} if recipe.model else {"model": ours})
        return {} if ours == (recipe.model or {}).get("class_path") else {"model": ours}
