"""What is being predicted."""

from dataclasses import dataclass

from heldout.config.data import TaskKind


@dataclass(frozen=True)
class Task:
    """Targets are class indices, rows of 0 and 1 (multilabel), or `(value - mean) / scale`."""

    kind: TaskKind
    labels: tuple[str, ...] = ()  # by class index; a binary task's positive label is the second
    mean: float = 0.0
    scale: float = 1.0

    @property
    def outputs(self) -> int:
        return len(self.labels) if self.kind in ("multiclass", "multilabel") else 1

    @property
    def metric(self) -> str:
        """The score that headlines a run."""
        headline = {"binary": "auroc", "multilabel": "f1", "regression": "r2"}
        return headline.get(self.kind, "accuracy")

    def __str__(self) -> str:
        if self.kind == "binary":
            return f"binary ({self.labels[1]!r} against {self.labels[0]!r})"
        if self.kind == "regression":
            return self.kind
        return f"{self.kind} ({len(self.labels)} labels)"
