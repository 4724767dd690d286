"""The `data.*` keys of a recipe. Read before torch is imported, so keep the imports light."""

from dataclasses import dataclass, field
from typing import Literal

from heldout.task import TaskKind

Modality = Literal["table", "images", "text"]


@dataclass
class DataSettings:
    source: str | dict[str, str] | None = None  # a file, folder or Hub id, or one for each split
    modality: Modality = "table"
    target: str | list[str] | None = None
    task: TaskKind | None = None  # inferred from the target unless given
    id: str | None = None
    group: str | None = None
    time: str | None = None
    split: str | None = None  # a column holding train, val or test
    drop: list[str] = field(default_factory=list)
    subgroups: list[str] = field(default_factory=list)
    fraction: float = 1.0
    folds: int | None = None  # with `fold`: reserve that fold of the non-test rows
    fold: int = 0
    reserve: float = 0.0  # the share of training rows held back, to tell shift from memorization
    augment: bool = True
    batch_size: int = 128  # over all devices together

    input: str | None = None  # the image or text column, where there are several
    image_size: int | None = None
    tokenizer: str | None = None
    max_tokens: int = 128
