"""Names of columns and labels, which match whatever their case, padding or Unicode form."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from heldout.config.data import DataSettings
from heldout.errors import UserError, unknown

MAX_COLUMNS = 20_000
UNNAMED = "Unnamed: "  # followed by its index, this names a column that has no name, as in pandas
_TRUE, _FALSE = ("true", "yes", "1", "y", "t"), ("false", "no", "0", "n", "f")


def plain(name: str) -> str:
    """The name in lower case, with single spaces and in one Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def spelling(label: str) -> str:
    """A key that is equal for `Self-emp` and `self emp.`, or `1`, `01` and `1.0` (but not `-1`)."""
    label = re.sub(r"^0+(?=\d+$)|(?<=\d)\.0+$", "", plain(label))
    return re.sub(r"^['\"]|[.!'\"]+$|(?<=[^\W\d])[-_ ]+(?=\w)| (?!\d)|(?<!\d) ", "", label) or label


class Spellings:
    """Finds a value among the `known` ones, though it may be written in another way.

    An exact match comes first, then one in another case, then one by `spelling`. Of several, the
    earliest counts. Where one known value means yes and one no, `True` is `yes` and `1`.

    Example:
        >>> Spellings(["no", "yes"]).find("TRUE")
        1
    """

    def __init__(self, known: Sequence[str | None]) -> None:
        places = [(value, place) for place, value in enumerate(known) if value][::-1]
        self._exact = dict(places)
        self._plain = {plain(value): place for value, place in places}
        self._loose = {spelling(value): place for value, place in places}
        yes, no = ({self._loose[w] for w in words if w in self._loose} for words in (_TRUE, _FALSE))
        if len(yes) == len(no) == 1:
            self._loose |= dict.fromkeys(_TRUE, yes.pop()) | dict.fromkeys(_FALSE, no.pop())

    def find(self, value: str) -> int | None:
        """The index of the known value that this one stands for, if any."""
        if value in self._exact:
            return self._exact[value]
        return self._plain.get(plain(value), self._loose.get(spelling(value)))


def natural(label: str) -> tuple[list, str]:
    """A key that sorts class_2 before class_10, and no before Yes."""
    parts = re.split(r"([0-9]+)", label.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], label


def words(name: str) -> list[str]:
    """The words of `customer_id`, `CustomerID` or `Customer Id 2`, in lower case."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def keys(names: Sequence[str]) -> dict[str, str]:
    """Map each name to its `plain` form, or to itself if two share that form, as x and X do."""
    counts = Counter(map(plain, names))
    return {name: plain(name) if counts[plain(name)] == 1 else name for name in names}


def match(wanted: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """For each wanted name that is among the `names`, how it is spelt there."""
    exact = set(names)
    if exact.issuperset(wanted):
        return {name: name for name in wanted}
    loose = {key: name for name, key in keys(names).items()}
    found = {name: name if name in exact else loose.get(key) for name, key in keys(wanted).items()}
    return {name: column for name, column in found.items() if column is not None}


def check_width(columns: int, source: str) -> None:
    """Raise UserError if a source has too many columns."""
    if columns > MAX_COLUMNS:
        raise UserError(
            f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.\n"
            "  If each row is a feature, transpose it; otherwise select columns first."
        )


def target_columns(settings: DataSettings) -> list[str]:
    """`data.target` as a list."""
    return [settings.target] if isinstance(settings.target, str) else list(settings.target or [])


def resolve(settings: DataSettings, names: Sequence[str]) -> DataSettings:
    """The same settings, with each column named as the data spells it."""

    def one(name: str) -> str:
        found = match([str(name)], names)
        if not found:
            raise unknown("column", str(name), names)
        return found[str(name)]

    def several(given: Sequence[str]) -> list[str]:
        listed = [[name] if match([name], names) else name.split(",") for name in given]
        return [one(name) for parts in listed for name in parts]

    def parts_of(name: str) -> list[str]:
        """The columns that a vector or a record was made into."""
        prefixes = (f"{name}[", f"{name}.")
        return [] if match([name], names) else [n for n in names if n.startswith(prefixes)]

    targets = several(target_columns(settings))
    if not targets:
        shown = ", ".join(names if len(names) <= 20 else [*names[:10], "...", *names[-10:]])
        raise UserError(
            f"name the column to predict with --data.target=COLUMN.\n  Columns: {shown}"
        )
    roles: dict = {
        role: one(getattr(settings, role))
        for role in ("id", "group", "time", "split", "weight", "input")
        if getattr(settings, role) is not None
    }
    for role, name in roles.items():
        if name in targets:
            raise UserError(f"{name!r} is both data.target and data.{role}.\n  Change one of them.")
    return replace(
        settings,
        target=targets[0] if len(targets) == 1 else targets,
        drop=[part for name in settings.drop for part in parts_of(name) or several([name])],
        keep=several(settings.keep),
        known=[part for name in settings.known for part in parts_of(name) or several([name])],
        subgroups=several(settings.subgroups),
        columns={
            part: words
            for name, words in settings.columns.items()
            for part in parts_of(name) or [one(name)]
        },
        **roles,
    )
