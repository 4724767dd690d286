"""What one step hands to its loss, and the mistakes that show in that."""

from itertools import zip_longest

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.weak import WeakIdKeyDictionary

from heldout_callbacks.arrays import independent_fraction
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage.labels import find_swapped_labels
from heldout_callbacks.observe.batches import as_array
from heldout_callbacks.observe.lightning_state import running_hook
from heldout_callbacks.observe.sources import location
from heldout_callbacks.observe.tracing import COPIES, Call, Listener
from heldout_callbacks.training.batchnorm import Statistics

_ELEMENTWISE = {"sub", "rsub", "mul", "eq", "ne"}
# For each loss: the operations whose output it must not be given, and what it takes.
_WRONG_INPUTS = {
    "cross_entropy": ({"softmax", "sigmoid"}, "logits"),
    "binary_cross_entropy_with_logits": ({"softmax", "sigmoid"}, "logits"),
    "log_softmax": ({"softmax"}, "logits"),
    "nll_loss": ({"softmax", "sigmoid", "linear"}, "log-probabilities"),
    "kl_div": ({"softmax", "linear"}, "log-probabilities"),
}


class StepReport(Listener):
    """The losses, predictions and BatchNorm statistics of a few steps of one phase."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__(module)
        self.findings: list[Finding] = []
        self.losses: dict[str, list[float]] = {}  # by the name of the function
        self.scores: list[np.ndarray] = []  # a classifier's outputs, and the labels that they met
        self.labels: list[np.ndarray] = []
        self.statistics: dict[nn.Module, Statistics] = {}
        self.normalizing: set[nn.Module] = set()  # the layers that used their running statistics
        self.parameters: set[Tensor] = set()  # whose values went into an operation
        self._makers = WeakIdKeyDictionary()  # -> the last operation that changed the values
        self._widened = WeakIdKeyDictionary()  # was given an axis on purpose

    def hear(self, call: Call) -> None:
        if not call.tensors:
            return
        maker = self._makers.get(call.tensors[0])
        if call.outputs or call.name in ("item", "float"):
            self.parameters.update(t for t in call.tensors if isinstance(t, nn.Parameter))
        if call.is_loss or call.name in _ELEMENTWISE:
            self._judge_shapes(call)
        if call.name in _WRONG_INPUTS and call.flows[0].predicted:
            self._judge_input(call, maker)
        if call.is_loss and len(call.flows) > 1 and call.flows[0].predicted:
            self._record(call)
        elif call.name == "mean" and maker in ("pow", "square", "abs") and call.result.ndim == 0:
            if call.flows[0].predicted:  # a loss written by hand
                self.losses.setdefault(maker, []).append(float(call.result.detach()))
        elif call.name == "batch_norm" and call.modules and "training" in call.kwargs:
            layer = call.modules[-1]
            if not call.kwargs["training"]:
                self.normalizing.add(layer)
            elif isinstance(layer, _BatchNorm) and call.argument(1) is not None:
                self.statistics.setdefault(layer, Statistics(layer)).add(call.tensors[0])
        keeps = call.name in COPIES or call.name in ("getitem", "dropout", "clamp")
        for output in call.outputs:
            self._makers[output] = maker if keeps else call.name
            if call.name in ("unsqueeze", "getitem") and output.ndim > call.tensors[0].ndim:
                self._widened[output] = True

    def _judge_shapes(self, call: Call) -> None:
        pairs = list(zip(call.tensors[:2], call.flows, strict=False))
        predicted = [tensor for tensor, flow in pairs if flow.predicted]
        given = [tensor for tensor, flow in pairs if flow.given]
        if not predicted or not given or predicted[0] in self._widened:
            return
        a, b = predicted[0], given[0]
        if a.ndim == b.ndim or a.squeeze().shape != b.squeeze().shape or a.numel() < 2:
            return
        shape = tuple(map(max, zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1)))[::-1]
        if np.prod(shape) > a.numel() and call.name not in ("cross_entropy", "nll_loss"):
            message = (
                f"predictions of shape {tuple(a.shape)} meet values of shape {tuple(b.shape)} in "
                f"{call.name}, which broadcasts to {shape}: each row is compared with every other."
            )
            self._add("loss-broadcasts", message, "give both one shape, as with squeeze(-1)")

    def _judge_input(self, call: Call, maker: str | None) -> None:
        wrong, wanted = _WRONG_INPUTS[call.name]
        # Without a reduction, nll_loss is a way to pick each row's own value.
        picks = call.name == "nll_loss" and call.kwargs.get("reduction") == "none"
        if maker in wrong and not picks:
            got = "logits" if maker == "linear" else f"the output of {maker}"
            message = f"{call.name} takes {wanted}, but is given {got}, so the loss is distorted."
            fix = f"remove the {maker} before it" if wanted == "logits" else "apply log_softmax"
            self._add("loss-wrong-input", message, fix)

    def _add(self, check: str, message: str, fix: str) -> None:
        step = getattr(self.module, running_hook(self.module) or "forward")
        fix += f" ({location(step)})"
        self.findings.append(Finding(check, "training", "warning", "", message, fix))

    def _record(self, call: Call) -> None:
        scores, target = call.tensors[:2]
        if isinstance(call.result, Tensor) and call.kwargs.get("reduction") != "sum":
            self.losses.setdefault(call.name, []).append(float(call.result.detach().float().mean()))
        if not call.flows[1].given:
            return
        if call.name in ("cross_entropy", "nll_loss") and (scores.ndim, target.ndim) == (2, 1):
            width = scores.shape[1]
        elif call.name.startswith("binary_cross_entropy") and scores.shape[1:] in ((), (1,)):
            width = 1
        else:
            return
        values = as_array(scores.reshape(-1, width)[:512]) if width <= 1000 else None
        if values is not None and (not self.scores or self.scores[0].shape[1] == max(width, 2)):
            middle = 0.5 if call.name == "binary_cross_entropy" else 0.0
            self.scores.append(values if width > 1 else np.c_[middle - values, values - middle])
            self.labels.append(as_array(target.reshape(-1)[:512]))

    def is_far_worse_than(self, training: "StepReport") -> bool:
        """By any loss that both phases compute. A cross-entropy near 0 doubles by chance."""
        return any(
            np.mean(self.losses[name]) > 1.5 * np.mean(losses) + 0.1 * bool(training.scores)
            for name, losses in training.losses.items()
            if name in self.losses
        )

    def swapped_labels(self, training: "StepReport") -> Finding | None:
        if not self.scores or not training.scores:
            return None
        (scores, given), (fitted, taught) = self._classified(), training._classified()
        pairs = (scores.argmax(1), given), (fitted.argmax(1), taught)
        return find_swapped_labels(*pairs, "val", independent_fraction(scores, given))

    def _classified(self) -> tuple[np.ndarray, np.ndarray]:
        scores, labels = np.concatenate(self.scores), np.concatenate(self.labels)
        real = (labels >= 0) & (labels == labels.round())
        return scores[real], labels[real].astype(int)
