"""A column's kind, format and role, and the schema that holds them for a whole source."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from heldout.data.read.dates import Order
from heldout.migrations.schemas import upgraded

VERSION = 3

# Cells of the first three become float64, dates become timestamps, and the next three become
# trimmed strings. `text` is sentences or tags, and `labels` is a target with several to a cell.
# A `verbatim` column (images, passages, lists) is left as it was saved.
Kind = Literal["number", "duration", "boolean", "date", "category", "text", "labels", "verbatim"]
# A `row id` looks like one, and is left out. `unused` is a spare column of image or text data.
Role = Literal[
    "feature", "target", "id", "group", "time", "split", "weight", "dropped", "row id", "unused"
]

# A format is a few of these words, with at most one from each line. Users type the same words.
DECIMALS = ("decimal-point", "decimal-comma")
ORDERS = ("day-first", "month-first")
YEARS_FROM = "years-from-"  # as in years-from-1930, where two digits stand for 1930 to 2029
EPOCH = "epoch-ms"  # dates as milliseconds since 1970
CLOCKS = ("hours-minutes", "minutes-seconds")
NA_WORDS = ("na-missing", "na-label")
SPACED = "space-separated"  # several labels in a cell, with spaces between them
ZERO_ONE = "zero-one"  # so that `True` and `yes` can stand for 1


@dataclass(frozen=True)
class Column:
    """How one column is read.

    Args:
        kind: What its cells hold.
        role: What it is used for.
        format: How its cells are written, in the words above.
        span: For a feature or target, the least and greatest absolute value other than 0, or the
            first and last date in microseconds. It settles what a new cell such as `7.500` means.
    """

    kind: Kind
    role: Role
    format: tuple[str, ...] = ()
    span: tuple[float, float] | None = None

    @property
    def decimal(self) -> str:
        return "comma" if "decimal-comma" in self.format else "point"

    @property
    def order(self) -> Order | None:
        word: Any = self.word(ORDERS)
        return word and word.removesuffix("-first")

    @property
    def first_year(self) -> int | None:
        word = self.word(YEARS_FROM)
        return int(word.removeprefix(YEARS_FROM)) if word else None

    def word(self, choices: str | tuple[str, ...]) -> str | None:
        """The first word of the format that starts with one of `choices`, if any."""
        return next((word for word in self.format if word.startswith(choices)), None)

    def with_format(self, *words: str | None) -> Self:
        """The same column, with these words added to its format."""
        return replace(self, format=tuple(dict.fromkeys([*self.format, *filter(None, words)])))


Columns = dict[str, Column]


@dataclass(frozen=True)
class Schema:
    """How a source was read, by which more rows are read in the same way.

    Args:
        columns: Each column, by its name.
        features: Those that the network sees. `data.time` is among them.
        options: The `data.*` keys that say how a file is opened.
        fixes_formats: Whether new rows are read in these formats, whatever their own cells show.
        keeps_all_rows: Whether rows such as a repeated header were taken as data.
    """

    columns: Columns
    features: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    fixes_formats: bool = True
    keeps_all_rows: bool = False

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def having(self, *roles: Role) -> list[str]:
        """The names of the columns that have one of these roles."""
        return [name for name, column in self.columns.items() if column.role in roles]

    def fixed_features(self) -> set[str]:
        """The features whose format training has settled, so that no new row depends on another."""
        dates = {name for name in self.features if self[name].kind == "date" and self[name].order}
        numbers = {name for name in self.features if self[name].kind != "date" and self[name].span}
        return dates | numbers if self.fixes_formats else set()

    def state(self) -> dict[str, Any]:
        """Plain containers only, so that it loads with `weights_only=True`."""
        columns = {name: dict(vars(column)) for name, column in self.columns.items()}
        return {**vars(self), "version": VERSION, "columns": columns}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The schema that this or an earlier release stored."""
        fields = {key: value for key, value in upgraded(state).items() if key != "version"}
        fields["columns"] = {name: Column(**column) for name, column in fields["columns"].items()}
        return cls(**fields)
