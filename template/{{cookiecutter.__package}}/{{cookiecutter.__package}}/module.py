"""What is learned and how it is judged. heldout's Module does the rest, and gets its fixes."""

from heldout.module import Module
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassRecall


class ProjectModule(Module):
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The mean over rows. Put class weights or another loss here, but no penalty."""
        return super().loss(outputs, target)

    def metrics(self) -> dict[str, Metric]:
        """Each is reported as train/NAME, val/NAME and gap/NAME."""
        metrics = super().metrics()
        if self.task.kind == "multiclass":
            metrics["balanced_accuracy"] = MulticlassRecall(self.task.outputs, average="macro")
        return metrics

    def prediction(self, outputs: Tensor) -> Tensor:
        """Probabilities, or values in the target's units: what the metrics and `predict` see."""
        return super().prediction(outputs)
