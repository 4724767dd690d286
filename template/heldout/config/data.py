"""The `data.*` keys of a recipe. Read before torch is imported, so keep the imports light.

The comment above each key is its entry in docs/reference/keys.md.
"""

from dataclasses import dataclass, field
from typing import Literal

TaskKind = Literal["binary", "multiclass", "multilabel", "regression", "sft"]
Modality = Literal["table", "images", "text", "sft"]


@dataclass
class DataSettings:
    """Where the rows come from, how they are read, and how they are split."""

    # A file, a folder or a Hub id. Several are read as one table, as in `[may.csv, june.csv]`. Or
    # name one for each split, as in `{train: a.csv, test: b.csv}`.
    source: str | list[str] | dict[str, str] | None = None
    # The kind of input. Each task's recipe sets it.
    modality: Modality = "table"
    # The column to predict, or several yes/no columns. For `sft`, the column of responses.
    target: str | list[str] | None = None
    # What is predicted. Unless given, it follows from the target.
    task: TaskKind | None = None
    # The positive one of two classes. Unless given, it is 1, true or yes, or else the rarer.
    positive: str | None = None
    # Whether labels that differ only in case or punctuation are one label.
    merge_labels: bool = False
    # A column of row weights, for the loss and every score.
    weight: str | None = None
    # A column that names each row. It is not a feature, and is copied into the predictions.
    id: str | None = None
    # A column such as the patient, whose rows all stay in one split.
    group: str | None = None
    # What a blank cell in the `data.group` column does. `stop` ends the run, since one group could
    # end up in several splits. With `alone`, each such row is a group of its own.
    blank_groups: Literal["stop", "alone"] = "stop"
    # A column of dates or numbers. The rows are split by it, and the latest are held out.
    time: str | None = None
    # A column that holds train, val or test.
    split: str | None = None
    # Columns to leave out.
    drop: list[str] = field(default_factory=list)
    # Columns to use as features, although they look like row ids.
    keep: list[str] = field(default_factory=list)
    # Columns whose values are known when a prediction is made. A run asks about the few columns
    # that carry most of its score, unless they are listed here.
    known: list[str] = field(default_factory=list)
    # Columns by whose values the validation score is broken down.
    subgroups: list[str] = field(default_factory=list)
    # The share of the rows held out for validation.
    val_share: float = 0.15
    # The share of the rows held out for the test.
    test_share: float = 0.15
    # A name for a new test set, which is drawn without regard to the project's earlier ones. Give
    # one if edited rows cannot be matched, and you accept that earlier test rows may be trained on.
    test_set: str | None = None
    # With `data.time`, the span of time left unused before the validation rows and before the test
    # rows: a number, or a duration such as `7d` for dates.
    gap: float | str = 0.0
    # The share of the training rows that is used. The number of updates stays the same.
    fraction: float = 1.0
    # The number of cross-validation folds that the rows outside the test set are divided into.
    folds: int | None = None
    # Which of those folds is held back, from 0.
    fold: int = 0
    # The share of the training rows held back at random, to tell shift from memorization.
    reserve: float = 0.0
    # What becomes of the validation rows. `heldout refit` sets `train`, to train on them. `heldout
    # tune` sets `unused`, to leave them out and validate on a part of the training rows.
    validation: Literal["held_out", "train", "unused"] = "held_out"
    # Whether training images are augmented.
    augment: bool = True
    # The rows of one step, over all devices together. 0 chooses it from the number of rows.
    batch_size: int = 128
    # Data larger than this many megabytes is read from disk a batch at a time.
    memory_mb: float = 1024

    # The kind, format or role of single columns, as in `--data.columns.zip=category`.
    columns: dict[str, str] = field(default_factory=dict)
    # The character encoding of a text file.
    encoding: str = "utf-8"
    # False if the first row is data. The columns are then named column1, column2 and so on.
    header: bool | None = None
    # How many rows the header has. Unless given, rows of units or sub-headings are recognized.
    header_rows: int | None = None
    # The mark that quotes a cell of a text file. Unless given, it is found from the first lines.
    quote: Literal['"', "'"] | None = None
    # Whether a cell in quotes may span lines. Unless given, it may if they do not look like rows.
    multiline: bool | None = None
    # The sheet of a workbook. Unless given, it is the first that has the target.
    sheet: str | None = None
    # Whether a workbook is read as it is shown: merged cells are filled in, and hidden sheets come
    # last.
    as_shown: bool = True
    # Codes for a missing value, such as -999.
    missing: list[str] = field(default_factory=list)
    # The decimal mark. It is needed only where 1,234 could be read in both ways.
    decimal: Literal["point", "comma"] | None = None
    # Whether the day comes first. It is needed only where 01/02/2024 could be read in both ways.
    dayfirst: bool | None = None

    # The column of images or texts, where there are several. For `sft`, the column of prompts.
    input: str | None = None
    # The longer side that images are resized to, in pixels. With `data.pretrained`, both sides.
    image_size: int | None = None
    # Whether images are also mirrored. That is wrong for text, or where left and right matter.
    flip: bool = False
    # Images are moved at random by up to this share of a side.
    translate: float = 0.04
    # The Hub id or folder of a pretrained text encoder, image backbone or language model.
    pretrained: str | None = None
    # Longer texts are cut to this many tokens. For `sft` it counts prompt and response together.
    max_tokens: int = 128
