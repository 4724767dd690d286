"""From what a user typed to typed values, with jsonargparse doing the conversion."""

import copy
import dataclasses
import re
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import jsonargparse

from heldout.config.schema import CLASSES, Recipe
from heldout.errors import UserError, unknown

Tree = dict[str, Any]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """Dotted keys as they are typed in flags: `model.width`, not `model.init_args.width`."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def key_path(dotted: str) -> list[str]:
    """The names in a dotted key. A column's name is not split, even if it has dots."""
    if dotted.startswith("data.columns."):
        return dotted.split(".", 2)
    return dotted.split(".")


def converted(cls: type, name: str, value: Any, others: Iterable[str]) -> Any:
    """`value` in the type of the constructor's argument `name`. Raises ValueError if it is not."""
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    if not parser.add_class_arguments(cls, skip={*others} - {name}, fail_untyped=False):
        return value
    try:
        parsed = parser.parse_object({name: copy.deepcopy(value)}, defaults=False)
        return parser.instantiate(parsed).as_dict()[name]
    except jsonargparse.ArgumentError as error:
        lines = [line.strip(" -") for line in str(error).splitlines()]
        reasons = [line for line in lines if not re.match("$|Subtypes|Errors|Given|.*:$", line)]
        raise ValueError(re.sub(r"^Parser key \S+ ", "", " ".join(reasons[-2:]))[:300]) from None


def is_choice(value: Any, hint: Any) -> bool:
    """Whether `value` is a text that a `Literal` in the type `hint` lists."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return isinstance(value, str) and value in options
    is_union = origin in (typing.Union, types.UnionType)
    return is_union and any(is_choice(value, option) for option in options)


def settings_from(kind: type, tree: Any, prefix: str) -> Any:
    """An instance of the dataclass `kind`, whose keys begin with `prefix` in messages."""
    if not isinstance(tree, dict):
        key = prefix.rstrip(".")
        raise UserError(f"{key} is a group of keys, not {tree!r}.\n  Set one as {key}.KEY=VALUE.")
    hints = typing.get_type_hints(kind)
    values = {}
    for key, value in tree.items():
        if key not in hints:
            raise _unknown_key(next(iter(flatten({key: value}, prefix)), prefix + key))
        hint = hints[key]
        if dataclasses.is_dataclass(hint):
            values[key] = settings_from(typing.cast(type, hint), value, f"{prefix}{key}.")
        elif key in vars(kind) and repr(value) == repr(getattr(kind, key)):
            values[key] = value  # the default, as a stored recipe lists it
        else:
            values[key] = _typed(kind, prefix + key, hint, value)
    return kind(**values)


def _unknown_key(typed: str) -> UserError:
    usual = ["model.width", "model.depth", "model.dropout", "trainer.max_epochs"]
    known = [*flatten(dataclasses.asdict(Recipe())), *usual]
    last = typed.rpartition(".")[2]
    # The right name in the wrong group, such as `lr`, is nearer than any spelling.
    elsewhere = [key for key in known if key.endswith((f".{last}", f"_{last}"))]
    if elsewhere:
        return UserError(f"there is no key {typed!r}.\n  Did you mean {elsewhere[0]!r}?")
    return unknown("key", typed, known)


def _typed(kind: type, key: str, hint: Any, value: Any) -> Any:
    """`value` as the type `hint`. Names of columns stay text, whatever YAML would make of them."""
    options = typing.get_args(hint)
    if hint == dict[str, str] and isinstance(value, dict):
        return {str(name): str(part) for name, part in value.items()}
    if hint == list[str] and isinstance(value, str | int):
        value = [item.strip() for item in str(value).strip("[]").split(",") if item.strip()]
        value = [item.strip("'\"") for item in value]
    if hint == list[str] and isinstance(value, list):
        return [str(item) for item in value]
    if (hint is str or str in options) and bool not in options:
        if type(value) in (int, float):
            if float in options:
                return value
            return str(value)  # a column named 2020
        if (
            isinstance(value, str)
            and float not in options
            and not re.match(r"[\[{].*[\]}]$|null$", value)
        ):
            return value  # a column named `yes` or `a: b`
    plain = type(value) in (hint, *options) and not isinstance(value, str | list)
    if plain or is_choice(value, hint):  # a parser takes milliseconds to build
        return value
    if key in (*CLASSES, "trainer", "cluster.options") and isinstance(value, dict):
        return value  # checked against the class, once that is imported
    try:
        return converted(kind, key.rpartition(".")[2], value, typing.get_type_hints(kind))
    except ValueError:
        expected = hint.__name__ if isinstance(hint, type) else str(hint)
        expected = expected.replace("typing.", "").replace("Literal", "one of ")
        raise UserError(f"{key} cannot be {value!r}.\n  It takes {expected}.") from None
