"""Merge recipes, which are YAML files of settings, with flags, and check the result."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from heldout.config.schema import CLASSES, Recipe
from heldout.config.values import Tree, flatten, key_path, settings_from
from heldout.errors import UserError, unknown
from heldout.files import Place

_parse_yaml = jsonargparse.get_loader("yaml")  # unlike PyYAML's own, it reads 1e-3 as a number


def shipped_folder() -> Path:
    packaged = Path(__file__).with_name("recipes")
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "recipes"


def load(recipes: Sequence[Place], overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Merge the `recipes` in order, and then the dotted `overrides`. Later values win."""
    layers = [layer for name in recipes for layer in _read(name)]
    flags = _flag_layers(overrides or {})
    if not any("model" in layer or "module" in layer for layer in layers):
        # No recipe names a model (`ddp` does not), so the data's default recipe is merged first.
        given = _merged([*layers, *flags])
        data = given.get("data") or {}
        own_data = isinstance(data, dict) and (data.get("source") or given.get("datamodule"))
        task = data.get("modality", "table") if own_data else "digits"
        layers = [*_read(task), *layers]
        if not own_data:
            recipes = [task, *recipes]
        elif not recipes:
            recipes = ["custom" if given.get("datamodule") else task]
    name = "-".join(Path(recipe).stem for recipe in recipes)
    recipe = from_tree(_merged(_with_backbone([*layers, {"name": name}, *flags])))
    recipe.flags = frozenset(flatten(_merged(flags)))
    return recipe


def changed(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    return from_tree(_merged(_with_backbone([to_tree(recipe), *_flag_layers(overrides)])))


@functools.cache
def shipped(modality: str) -> list[Recipe]:
    """The task recipes that come with heldout, for one modality."""
    trees = (_merged(_read(path)) for path in shipped_folder().glob("*.yaml"))
    tasks = (from_tree(tree) for tree in trees if "model" in tree)
    return [recipe for recipe in tasks if recipe.data.modality == modality]


def to_tree(recipe: Recipe) -> Tree:
    return dataclasses.asdict(recipe)


def flat(recipe: Recipe) -> Tree:
    """The recipe's values by their dotted keys, as those are typed in flags."""
    return flatten(to_tree(recipe))


def to_yaml(recipe: Recipe) -> str:
    return yaml.safe_dump(to_tree(recipe), sort_keys=False, allow_unicode=True)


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
    return settings_from(Recipe, tree, "")


def _read(name: Place, seen: tuple[Path, ...] = ()) -> list[Tree]:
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


def _with_backbone(layers: list[Tree]) -> list[Tree]:
    """With `data.pretrained`, insert the recipe `backbone` after the layer that names the CNN."""

    def is_cnn(tree: Tree) -> bool:
        return (tree.get("model") or {}).get("class_path") == "heldout.models.cnn.CNN"

    tree = _merged(layers)
    data = tree.get("data")
    if not (is_cnn(tree) and isinstance(data, dict) and data.get("pretrained")):
        return layers
    place = 1 + next(place for place, layer in enumerate(layers) if is_cnn(layer))
    overlay = [layer for layer in _read("backbone") if "data" not in layer]
    return [*layers[:place], *overlay, *layers[place:]]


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
    """One dotted key as a tree. A class's arguments go under `init_args`."""
    first, *rest = key_path(dotted)
    for key in reversed(rest):
        value = {key: value}
    if first in CLASSES and value is not None:
        spec = dict(value) if isinstance(value, dict) else {"class_path": value}
        named = {key: spec.pop(key) for key in ("class_path",) if key in spec}
        arguments = spec.pop("init_args", None) or {}
        value = {**named, "init_args": {**arguments, **spec}}
    return {first: value}


def _merged(layers: Sequence[Tree]) -> Tree:
    """One tree, in which later layers win. A list is replaced, unless its key ends in `+`."""
    result: Tree = {}
    for key, value in (item for layer in layers for item in layer.items()):
        key = str(key)
        old = result.get(key)
        if key == "columns" and isinstance(value, dict):  # a column's name may end in `+`
            result[key] = (old if isinstance(old, dict) else {}) | value
        elif key.endswith("+"):
            old = result.get(key[:-1]) or []
            result[key[:-1]] = [*_listed(old), *_listed(value)]
        elif isinstance(value, dict):
            # Another class does not inherit this one's arguments.
            named = value.get("class_path")
            same = isinstance(old, dict) and named in (None, old.get("class_path"))
            result[key] = _merged([old, value] if same else [value])  # type: ignore[list-item]
        else:
            result[key] = value
    return result


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
