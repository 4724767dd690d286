"""Build the classes that a recipe names, with their arguments checked."""

import copy
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any, TypeVar

import jsonargparse

from heldout.errors import UserError, unknown
from heldout.recipe import brief

T = TypeVar("T")


def resolve(key: str, spec: Mapping[str, Any], base: type[T], home: str = "") -> type[T]:
    """The class in `spec`. A bare name is looked up in the module `home`."""
    path = spec.get("class_path")
    if not isinstance(path, str):
        raise UserError(f"{key} has arguments but no class.\n  Name one: --{key}=package.Class")
    module, _, name = path.rpartition(".")
    try:
        holder = pkgutil.resolve_name(module or home)
    except (ImportError, AttributeError, ValueError) as error:
        fix = "Give it as package.module.Class, installed or inside the project."
        raise UserError(f"{key}: cannot import {path!r}: {error}.\n  {fix}") from None
    if (found := getattr(holder, name, None)) is None:
        classes = [name for name, value in vars(holder).items() if isinstance(value, type)]
        raise unknown(f"class in {module or home} named", name, classes)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{key}: {path} is not a subclass of {base.__name__}.")
    return found


def parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The constructor's named arguments, and those that **kwargs passes to a base class."""
    found: dict[str, inspect.Parameter] = {}
    for init in (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)):
        _, *listed = inspect.signature(init).parameters.values()
        named = [
            each for each in listed if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ]
        found = {each.name: each for each in named} | found
        if all(each.kind != each.VAR_KEYWORD for each in listed):
            break
    return found


def checked(key: str, cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, converted to the constructor's types, with nested classes built."""
    known = parameters(cls)
    open_ended = inspect.getfullargspec(cls).varkw and not cls.__module__.startswith("lightning.")
    arguments = dict(given)
    for name, value in given.items():
        if name not in known:
            if open_ended:
                continue
            raise unknown("key", f"{key}.{name}", (f"{key}.{other}" for other in known))
        hint = known[name].annotation
        if hint is inspect.Parameter.empty or type(value) in (hint, *getattr(hint, "__args__", ())):
            continue
        parser = jsonargparse.ArgumentParser(exit_on_error=False)
        if not parser.add_class_arguments(cls, skip=set(known) - {name}, fail_untyped=False):
            continue
        try:
            arguments[name] = parser.instantiate(parser.parse_object({name: copy.deepcopy(value)}))[
                name
            ]
        except jsonargparse.ArgumentError as error:
            raise UserError(f"{key}.{name} cannot be {value!r}.\n  {brief(error)}") from None
    return arguments


def build(
    key: str,
    spec: Mapping[str, Any],
    base: type[T],
    offered: Mapping[str, Any] | None = None,
    home: str = "",
) -> T:
    """An instance, which also receives those of `offered` that its constructor names."""
    cls = resolve(key, spec, base, home)
    known = parameters(cls)
    arguments = {name: value for name, value in (offered or {}).items() if name in known}
    arguments |= checked(key, cls, spec.get("init_args") or {})
    for name, parameter in inspect.signature(cls).parameters.items():
        if name in known and name not in arguments and parameter.default is parameter.empty:
            raise UserError(f"{cls.__name__} needs {name}.\n  Set it with --{key}.{name}=...")
    try:
        return cls(**arguments)
    except ValueError as error:
        raise UserError(f"{key}: {cls.__name__} refused its arguments: {error}") from error
