"""Lay recipe files and flags over one another, and check the result."""

import dataclasses
import os
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from heldout.config.schema import Recipe
from heldout.errors import UserError, unknown

CLASSES = ("model", "module", "datamodule")
Tree = dict[str, Any]

_parse_yaml = jsonargparse.get_loader("yaml")  # unlike PyYAML's own, it reads 1e-3 as a number


def shipped_folder() -> Path:
    packaged = Path(__file__).with_name("recipes")
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "recipes"


def load(
    recipes: Sequence[str | os.PathLike[str]], overrides: Mapping[str, Any] | None = None
) -> Recipe:
    """Later recipes lie over earlier ones, and `overrides` (dotted keys) over all."""
    layers = [layer for name in recipes for layer in _read(name)]
    flags = _flag_layers(overrides or {})
    if not any("model" in layer or "module" in layer for layer in layers):
        # Only overlays were named, so a task goes beneath them.
        given = _merged([*layers, *flags])
        data = given.get("data") or {}
        own_data = isinstance(data, dict) and (data.get("source") or given.get("datamodule"))
        task = data.get("modality", "table") if own_data else "digits"
        layers = [*_read(task), *layers]
        recipes = recipes if own_data and recipes else [task, *recipes]
    name = "-".join(Path(recipe).stem for recipe in recipes)
    return from_tree(_merged([*layers, {"name": name}, *flags]))


def changed(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    return from_tree(_merged([to_tree(recipe), *_flag_layers(overrides)]))


def to_tree(recipe: Recipe) -> Tree:
    return dataclasses.asdict(recipe)


def to_yaml(recipe: Recipe) -> str:
    return yaml.safe_dump(to_tree(recipe), sort_keys=False, allow_unicode=True)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """Dotted keys as they are typed in flags: `model.width`, not `model.init_args.width`."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def parse(path: Path) -> Tree:
    try:
        tree = _parse_yaml(path.read_text(encoding="utf-8-sig")) or {}
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split())[:200].replace('in "<unicode string>",', "at")
        raise UserError(f"{path} is not YAML in UTF-8: {reason}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a recipe, which holds `key: value` lines.")
    return tree


def from_tree(tree: Tree) -> Recipe:
    return _settings(Recipe, tree, "")


def brief(error: Exception) -> str:
    """The lines of a jsonargparse error that say what is wrong."""
    lines = [line.strip(" -") for line in str(error).splitlines()]
    reasons = [line for line in lines if line and not re.match("Subtypes|Errors|Given|.*:$", line)]
    return re.sub(r"^Parser key \S+ ", "", " ".join(reasons[-2:]))[:300]


def _settings(kind: type, tree: Any, prefix: str) -> Any:
    if not isinstance(tree, dict):
        key = prefix.rstrip(".")
        raise UserError(f"{key} is a group of keys, not {tree!r}.\n  Set one as {key}.KEY=VALUE.")
    hints = typing.get_type_hints(kind)
    values = {}
    for key, value in tree.items():
        if key not in hints:
            raise _unknown_key(next(iter(flatten({key: value}, prefix)), prefix + key))
        if dataclasses.is_dataclass(hint := hints[key]):
            values[key] = _settings(typing.cast(type, hint), value, f"{prefix}{key}.")
        else:
            values[key] = _typed(prefix + key, hint, value)
    return kind(**values)


def _unknown_key(typed: str) -> UserError:
    usual = ["model.width", "model.depth", "model.dropout", "trainer.max_epochs"]
    known = [*flatten(to_tree(Recipe())), *usual]
    last = typed.rpartition(".")[2]
    # The right name in the wrong group, such as `lr`, is nearer than any spelling.
    if elsewhere := [key for key in known if key.endswith((f".{last}", f"_{last}"))]:
        return UserError(f"there is no key {typed!r}.\n  Did you mean {elsewhere[0]!r}?")
    return unknown("key", typed, known)


def _typed(key: str, hint: Any, value: Any) -> Any:
    options = typing.get_args(hint)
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
    if type(value) is hint or (value is None and type(None) in options):
        return value
    if key in (*CLASSES, "trainer") and isinstance(value, dict):
        return value  # checked against the class, once that is imported
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    try:
        return parser.parse_object({"value": value}).as_dict()["value"]
    except jsonargparse.ArgumentError:
        expected = hint.__name__ if isinstance(hint, type) else str(hint)
        expected = expected.replace("typing.", "").replace("Literal", "one of ")
        raise UserError(f"{key} cannot be {value!r}.\n  It takes {expected}.") from None


def _read(name: str | os.PathLike[str], seen: tuple[Path, ...] = ()) -> list[Tree]:
    """A recipe's layers: those that it names as `base`, then its own."""
    folders = (Path("recipes"), shipped_folder())
    paths = [Path(name), *(folder / f"{name}.yaml" for folder in folders)]
    path = next((path for path in paths if path.is_file() and path.resolve() not in seen), None)
    if path is None:
        names = [path.stem for folder in folders for path in sorted(folder.glob("*.yaml"))]
        raise unknown("recipe", str(name), names)
    tree = parse(path)
    base = tree.pop("base", None)
    beneath = _read(base, (*seen, path.resolve())) if base else []
    return [*beneath, *(_nested(str(key), value) for key, value in tree.items())]


def _flag_layers(overrides: Mapping[str, Any]) -> list[Tree]:
    layers = []
    for key, value in overrides.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        # The other keys are read by their declared type, so that a column may be named 007.
        if isinstance(value, str) and key.split(".")[0] in (*CLASSES, "trainer"):
            try:
                value = _parse_yaml(value)
            except yaml.YAMLError:
                raise UserError(f"{key} cannot be {value!r}: that is not YAML.") from None
        layers.append(_nested(key, value))
    return layers


def _nested(dotted: str, value: Any) -> Tree:
    first, *rest = dotted.split(".")
    for key in reversed(rest):
        value = {key: value}
    if first in CLASSES and value is not None:
        spec = dict(value) if isinstance(value, dict) else {"class_path": value}
        named = {key: spec.pop(key) for key in ("class_path",) if key in spec}
        arguments = spec.pop("init_args", None) or {}
        value = {**named, "init_args": {**arguments, **spec}}
    return {first: value}


def _merged(layers: Sequence[Tree]) -> Tree:
    result: Tree = {}
    for key, value in (item for layer in layers for item in layer.items()):
        old = result.get(key := str(key))
        if key.endswith("+"):
            old = result.get(key[:-1]) or []
            result[key[:-1]] = [*_listed(old), *_listed(value)]
        elif isinstance(value, dict):
            # Another class does not inherit this one's arguments.
            same = isinstance(old, dict) and value.get("class_path") in (
                None,
                old.get("class_path"),
            )
            result[key] = _merged([old, value] if same else [value])  # type: ignore[list-item]
        else:
            result[key] = value
    return result


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
