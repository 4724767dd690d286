"""The changes that a recipe allows. Each moves one factor, far enough to show if it matters.

A factor is found by its name among the constructor arguments of the network and the module.
"""

import math
import re
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from heldout import recipe as recipes
from heldout.analysis.diagnose.evidence import Fit
from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.runs import parts

Change = dict[str, Any]
LEAST_UPDATES = 600

_SIZES = "width|hidden|latent|bottleneck|channels|filters|units|embed|d_model"
_WIDTH = rf"(?!(n_?|num_)?(in|out|im|vocab|embeddings)).*({_SIZES}).*|dim|base"  # not the data's
_DEPTH = r"depth|(n_?|num_)?(hidden_)?(layers|blocks)"
_DROPOUT = r".*drop(out)?(_?(p|prob|rate|path))?|p"
_DECAY = r"(weight_)?decay|wd"
_PENALTY = r"l[12](_.*)?|(label_)?smoothing"


class Changes:
    """Each method returns the keys to change, or none if the recipe has no such setting."""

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

    def named(self, pattern: str) -> dict[str, tuple[float, float]]:
        return {
            key: values
            for key, values in self._settings.items()
            if type(values[0]) in (int, float) and re.fullmatch(pattern, key.partition(".")[2])
        }

    def rate(self, scale: float) -> Change:
        """Through the module's own argument if it has one, else from outside."""
        own = {key: lr for key, (lr, _) in self.named("lr|learning_rate").items()}
        rates = own or {"optimizer.lr_scale": self.recipe.optimizer.lr_scale}
        return {key: float(f"{lr * scale or 1e-3:.2g}") for key, lr in rates.items()}

    def updates(self, baseline: Fit, epochs: int) -> Change:
        """Twice as many, or enough to learn anything. `epochs` is how many the baseline ran."""
        factor = min(max(2, math.ceil(LEAST_UPDATES / max(baseline["steps"], 1))), 20)
        limits = {key: self.recipe.trainer.get(key) or -1 for key in ("max_steps", "max_epochs")}
        limits = {key: n for key, n in limits.items() if n > 0} or {"max_epochs": epochs}
        return {f"trainer.{key}": factor * limit for key, limit in limits.items()}

    def capacity(self) -> Change:
        """Back to the defaults where the recipe is below them, and wider."""
        if self.recipe.init_from:
            return {}  # the weights would not fit
        depths = self.named(_DEPTH)
        change = {key: usual for key, (now, usual) in depths.items() if now < usual}
        for key, (now, usual) in self.named(_WIDTH).items():
            if key not in depths and isinstance(now, int) and (now < usual or not change):
                change[key] = max(2 * now, usual, 8)
        return change or {key: now + 1 for key, (now, _) in depths.items()}

    def looser(self) -> Change:
        found = self.named(f"{_DROPOUT}|{_DECAY}|{_PENALTY}")
        return {key: 0.0 for key, (now, _) in found.items() if now}

    def tighter(self) -> Change:
        change = {key: max(1.0, 3 * now) for key, (now, _) in self.named(_DECAY).items()}
        change = {key: value for key, value in change.items() if key.startswith("optimizer")} or {
            # Outside, it may be an L2 penalty, for which 1 is far too much.
            key: max(0.01, 10 * now)
            for key, (now, _) in self.named(_DECAY).items()
        }
        change |= {
            key: min(now + 0.3, 0.5) for key, (now, _) in self.named(_DROPOUT).items() if now < 0.5
        }
        return change | ({} if self.recipe.data.augment else {"data.augment": True})

    def momentum(self) -> Change:
        found = self.named("(bn_|norm_)?momentum")
        return {key: 0.1 for key in found if not key.startswith("optimizer")}

    def built_in(self) -> Change:
        """heldout's own module and network in place of the user's, where the data is heldout's."""
        recipe = self.recipe
        if recipe.datamodule or recipe.init_from or recipe.data.pretrained:
            return {}
        ours = (recipes.load([recipe.data.modality]).model or {})["class_path"]
        if recipe.module:
            return {"module": None} | ({} if recipe.model else {"model": ours})
        return {} if ours == (recipe.model or {}).get("class_path") else {"model": ours}
