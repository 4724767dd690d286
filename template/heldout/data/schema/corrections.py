"""What `data.columns.NAME` says of a column: a kind, words of a format or a role, with commas."""

import re
from dataclasses import dataclass, replace
from shlex import quote
from typing import Any

from heldout.config.data import DataSettings
from heldout.data.read.names import target_columns
from heldout.data.schema import columns
from heldout.data.schema.columns import Kind
from heldout.errors import UserError

KINDS = ("number", "duration", "boolean", "date", "category", "text", "labels")
ROLES = ("feature", "id", "drop")
# The words of each choice of format, and the kind that they are for.
FORMATS: dict[tuple[str, ...], Kind | None] = {
    columns.DECIMALS: "number",
    (columns.ZERO_ONE,): "number",
    columns.CLOCKS: "duration",
    columns.ORDERS: "date",
    (columns.YEARS_FROM,): "date",
    (columns.EPOCH,): "date",
    (columns.SPACED,): "labels",
    columns.NA_WORDS: None,
}
_SYNONYMS = {
    **dict.fromkeys(["numeric", "float", "int", "integer"], "number"),
    **dict.fromkeys(["categorical", "string", "str"], "category"),
    "bool": "boolean",
    "datetime": "date",
    "dropped": "drop",
}


@dataclass(frozen=True)
class Correction:
    kind: Kind | None = None
    format: tuple[str, ...] = ()
    role: str | None = None


def corrections(settings: DataSettings) -> dict[str, Correction]:
    """`data.columns`, parsed. Raises UserError for a word that means nothing or contradicts."""
    return {name: _parsed(name, words) for name, words in settings.columns.items()}


def flag(name: str, word: str, settings: DataSettings) -> str:
    """The flag that adds a word to what the settings say of a column, ready for a shell."""
    words = [settings.columns[name], word] if name in settings.columns else [word]
    return f"--data.columns.{quote(name)}={quote(','.join(words))}"


def with_stated_roles(settings: DataSettings) -> DataSettings:
    """The settings, with the roles that `data.columns` gives put into `data.id` and `data.drop`."""
    for name, correction in corrections(settings).items():
        if correction.role and name in target_columns(settings):
            raise UserError(
                f"{name!r} is the target, and data.columns gives it another role.\n"
                "  Change one of them."
            )
        if correction.role == "drop" and name not in settings.drop:
            settings = replace(settings, drop=[*settings.drop, name])
        if correction.role == "id":
            if settings.id not in (None, name):
                raise UserError(
                    f"both {settings.id!r} and {name!r} are named as the id.\n"
                    f"  Leave one of them out with --data.drop={quote(name)}."
                )
            settings = replace(settings, id=name)
    return settings


def _parsed(name: str, text: str) -> Correction:
    words = [_SYNONYMS.get(word, word) for word in re.findall(r"[\w-]+", text.casefold())]
    kinds: set[Any] = {word for word in words if word in KINDS}
    roles = {word for word in words if word in ROLES}
    formats: dict[tuple[str, ...], str] = {}
    for word in (word for word in words if word not in (*KINDS, *ROLES)):
        stem = re.sub(rf"(?<={columns.YEARS_FROM})[12]\d{{3}}$", "", word)
        choice = next((each for each in FORMATS if stem in each), None)
        if choice is None or word == columns.YEARS_FROM:
            raise _unknown_word(name, word)
        if formats.setdefault(choice, word) != word:
            raise _contradiction(name, text)
    # A format implies its kind.
    kinds |= {FORMATS[choice] for choice in formats} - {None}
    if len(kinds) > 1 or len(roles) > 1:
        raise _contradiction(name, text)
    if not words:
        raise _unknown_word(name, text)
    return Correction(next(iter(kinds), None), tuple(formats.values()), next(iter(roles), None))


def _contradiction(name: str, text: str) -> UserError:
    return UserError(f"data.columns.{name} is {text!r}, which contradicts itself.\n  Choose one.")


def _unknown_word(name: str, word: str) -> UserError:
    if word in ("target", "group", "time", "split", "weight"):
        return UserError(
            f"data.columns.{name} cannot be {word!r}.\n  Pass --data.{word}={quote(name)}."
        )
    formats = ", ".join(word for choice in FORMATS for word in choice)
    return UserError(
        f"data.columns.{name} cannot be {word!r}.\n  Kinds: {', '.join(KINDS)}. "
        f"Roles: {', '.join(ROLES)}.\n"
        f"  Formats: {formats.replace(columns.YEARS_FROM, columns.YEARS_FROM + '1930')}."
    )
