"""The `data.*` keys of a recipe. Read before torch is imported, so keep the imports light."""

from dataclasses import dataclass, field
from typing import Literal

TaskKind = Literal["binary", "multiclass", "multilabel", "regression"]
Modality = Literal["table", "images", "text"]


@dataclass
class DataSettings:
    source: str | dict[str, str] | None = None  # a file, folder or Hub id, or one for each split
    modality: Modality = "table"
    target: str | list[str] | None = None
    task: TaskKind | None = None  # inferred from the target unless given
    positive: str | None = None  # of two classes; unless given, 1, true or yes, else the rarer
    merge_labels: bool = False  # whether labels that differ in case or punctuation are one
    weight: str | None = None  # a column of row weights, for the loss and every score
    id: str | None = None
    group: str | None = None
    time: str | None = None
    split: str | None = None  # a column holding train, val or test
    drop: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)  # features, though they look like row ids
    subgroups: list[str] = field(default_factory=list)
    val_share: float = 0.15
    test_share: float = 0.15
    gap: float | str = 0.0  # time left unused before each cut: a number, or as in "7d" for dates
    fraction: float = 1.0
    folds: int | None = None  # with `fold`: reserve that fold of the non-test rows
    fold: int = 0
    reserve: float = 0.0  # the share of training rows held back, to tell shift from memorization
    # What becomes of the validation rows: `refit` trains on them, and `tune` leaves them unused.
    validation: Literal["held_out", "train", "unused"] = "held_out"
    augment: bool = True
    batch_size: int = 128  # over all devices together; 0 chooses it from the number of rows
    memory_mb: float = 1024  # data larger than this is read from disk a batch at a time

    encoding: str = "utf-8"  # of a CSV file
    header: bool | None = None  # false if the first row is data; the names are then column1, ...
    multiline: bool | None = None  # whether a cell in quotes may span lines that look like rows
    sheet: str | None = None  # of a spreadsheet; unless given, the first that has the target
    missing: list[str] = field(default_factory=list)  # codes for a missing value, such as -999
    decimal: Literal["point", "comma"] | None = None  # needed only if 1,234 could be either
    dayfirst: bool | None = None  # needed only if 01/02/2024 could be either

    input: str | None = None  # the image or text column, where there are several
    image_size: int | None = None
    flip: bool = False  # augment images by mirroring; wrong for digits, letters, left and right
    translate: float = 0.04  # augment images by moving them, by up to this share of a side
    pretrained: str | None = None  # a text encoder's Hub id or folder, with its tokenizer
    max_tokens: int = 128
