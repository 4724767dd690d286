"""Parse `data.columns.NAME`: a column's kind, format words or role, as in `date,day-first`."""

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


def stated(name: str, settings: DataSettings) -> Correction:
    """What `data.columns` says of a column. Raises UserError for unknown or clashing words."""
    if name not in settings.columns:
        return Correction()
    text = settings.columns[name]
    words = [_SYNONYMS.get(word, word) for word in re.findall(r"[\w-]+", text.casefold()) or [text]]
    kinds: set[Any] = {word for word in words if word in KINDS}
    roles = {word for word in words if word in ROLES}
    choices = {word: _choice_of(name, word) for word in words if word not in (*KINDS, *ROLES)}
    kinds |= {FORMATS[choice] for choice in choices.values()} - {None}  # a format implies its kind
    if len(kinds) > 1 or len(roles) > 1 or len(set(choices.values())) < len(choices):
        raise UserError(
            f"data.columns.{name} is {text!r}, which contradicts itself.\n  Choose one."
        )
    return Correction(next(iter(kinds), None), tuple(choices), next(iter(roles), None))


def flag(name: str, word: str, settings: DataSettings) -> str:
    """The flag that adds a word to what the settings say of a column, ready for a shell."""
    words = [settings.columns[name], word] if name in settings.columns else [word]
    return f"--data.columns.{quote(name)}={quote(','.join(words))}"


def with_stated_roles(settings: DataSettings) -> DataSettings:
    """The settings, with the roles that `data.columns` gives put into `data.id` and `data.drop`."""
    for name in settings.columns:
        role = stated(name, settings).role
        if role and name in target_columns(settings):
            raise UserError(
                f"{name!r} is the target, and data.columns gives it another role.\n"
                "  Change one of them."
            )
        if role == "drop" and name not in settings.drop:
            settings = replace(settings, drop=[*settings.drop, name])
        if role == "id":
            if settings.id not in (None, name):
                raise UserError(
                    f"both {settings.id!r} and {name!r} are named as the id.\n"
                    f"  Leave one of them out with --data.drop={quote(name)}."
                )
            settings = replace(settings, id=name)
    return settings


def _choice_of(name: str, word: str) -> tuple[str, ...]:
    """The key of `FORMATS` that a word belongs to. Raises UserError if there is none."""
    stem = re.sub(rf"(?<={columns.YEARS_FROM})[12]\d{{3}}$", "", word)
    for choice in FORMATS:
        if stem in choice and word != columns.YEARS_FROM:
            return choice
    if word in ("target", "group", "time", "split", "weight"):
        raise UserError(
            f"data.columns.{name} cannot be {word!r}.\n  Pass --data.{word}={quote(name)}."
        )
    formats = ", ".join(word for choice in FORMATS for word in choice)
    raise UserError(
        f"data.columns.{name} cannot be {word!r}.\n  Kinds: {', '.join(KINDS)}. "
        f"Roles: {', '.join(ROLES)}.\n"
        f"  Formats: {formats.replace(columns.YEARS_FROM, columns.YEARS_FROM + '1930')}."
    )
