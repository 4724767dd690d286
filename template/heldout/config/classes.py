"""Build the classes that a recipe names, with their arguments checked."""

import inspect
import itertools
import pkgutil
import sys
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, TypeVar

from heldout.config.schema import CLASSES
from heldout.config.values import converted, is_choice
from heldout.errors import UserError, unknown
from heldout.files import Place
from heldout.migrations.networks import with_current_names
from heldout_callbacks.ledger import project_root

T = TypeVar("T")


def import_from(*folders: Path) -> None:
    """Let class paths name modules in the user's project, as `python -m` would."""
    sys.path.extend(str(folder) for folder in folders if str(folder) not in sys.path)


def refuse_code_in(run: Place, tree: Mapping[str, Any]) -> None:
    """Raise UserError if a run's recipe, `tree`, names code inside that untrusted run folder."""
    folder = Path(run).resolve()
    if not any((folder / name).exists() for name in ("summary.json", "recipe.yaml", "study.json")):
        return  # a checkpoint that was copied out by itself
    places = {Path(place).resolve() for place in (*sys.path, ".", str(project_root()))}
    for name in _strings([tree.get(key) for key in (*CLASSES, "trainer")]):
        parts = name.split(".")
        if len(parts) < 2 or not all(map(str.isidentifier, parts)):
            continue
        for place, length in itertools.product(places, range(1, len(parts))):
            module = place.joinpath(*parts[:length])
            if module.resolve().is_relative_to(folder) and (
                module.is_dir() or any(module.parent.glob(f"{module.name}.*"))
            ):
                raise UserError(
                    f"{name} lies inside the run folder, and no code is imported from there.\n"
                    "  If you trust it, read it, and move it into your project."
                )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)


def resolve(key: str, spec: Mapping[str, Any], base: type[T], home: str = "") -> type[T]:
    """Import `spec["class_path"]`, which must be a subclass of `base`.

    A bare name is looked up in the module `home`. `key` is the recipe's key, for messages.
    """
    path = spec.get("class_path")
    if not isinstance(path, str):
        raise UserError(f"{key} has arguments but no class.\n  Name one: --{key}=package.Class")
    module, _, name = path.rpartition(".")
    import_from(Path.cwd(), project_root())
    try:
        holder = pkgutil.resolve_name(module or home)
    except (ImportError, AttributeError, ValueError) as error:
        fix = "Give it as package.module.Class, installed or inside the project."
        raise UserError(f"{key}: cannot import {path!r}: {error}.\n  {fix}") from None
    found = getattr(holder, name, None)
    if found is None:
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


def defaults(cls: type) -> dict[str, Any]:
    """The constructor's defaults as a recipe writes them, except those that YAML cannot hold."""
    found = {}
    for name, parameter in parameters(cls).items():
        with suppress(TypeError):
            found[name] = _as_written(parameter.default)
    return found


def _as_written(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, PurePath):
        return str(value)
    if type(value) in (list, tuple):
        return [_as_written(part) for part in value]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: _as_written(part) for key, part in value.items()}
    raise TypeError(f"a recipe cannot hold a {type(value).__name__}")


def checked(key: str, cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, converted to the constructor's types, with nested classes built."""
    import_from(Path.cwd(), project_root())
    known, usual = parameters(cls), defaults(cls)
    given = with_current_names(given, known)
    open_ended = inspect.getfullargspec(cls).varkw and not cls.__module__.startswith("lightning.")
    arguments = dict(given)
    _check_nested(key, cls, given)
    for name, value in given.items():
        if name not in known:
            if open_ended:
                continue
            raise unknown("key", f"{key}.{name}", (f"{key}.{other}" for other in known))
        if name in usual and repr(value) == repr(usual[name]):
            # A run's recipe lists the defaults, and a tuple or a path must come back as one.
            arguments[name] = known[name].default
            continue
        hint = known[name].annotation
        is_typed = type(value) in (hint, *getattr(hint, "__args__", ())) or is_choice(value, hint)
        if is_typed or hint is inspect.Parameter.empty:
            continue
        try:
            arguments[name] = converted(cls, name, value, known)
        except ValueError as error:
            raise UserError(f"{key}.{name} cannot be {value!r}.\n  {error}") from None
    return arguments


def _check_nested(key: str, cls: type, given: Mapping[str, Any]) -> None:
    """A class among the arguments must be of a kind that the constructor's annotation names."""
    for name, value in given.items():
        for spec in _specs(value):
            if "." not in str(spec["class_path"]):
                continue  # a bare name is looked up among the subclasses of that kind
            found: type = resolve(f"{key}.{name}", spec, object)
            if not issubclass(found, _kinds(cls, name)):
                raise UserError(
                    f"{key}.{name} does not take a {found.__name__}.\n  A class is built only "
                    f"for an argument whose type annotation in {cls.__name__} allows it."
                )
            _check_nested(f"{key}.{name}", found, spec.get("init_args") or {})


def _specs(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and "class_path" in value:
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _specs(part)


def _kinds(cls: type, name: str) -> tuple[type, ...]:
    """The classes that the annotation of one constructor argument names, built-in ones aside."""

    def within(hint: Any) -> Iterator[type]:
        for part in hint if isinstance(hint, list) else typing.get_args(hint):
            yield from within(part)
        if isinstance(hint, type) and hint.__module__ not in ("builtins", "typing", "inspect"):
            yield hint

    for base in cls.__mro__:
        hint = getattr(vars(base).get("__init__"), "__annotations__", {}).get(name)
        if hint:
            if isinstance(hint, str):
                hint = typing.get_type_hints(base.__init__)[name]  # type: ignore[misc]
            return tuple(within(hint))
    return ()


def build(
    key: str,
    spec: Mapping[str, Any],
    base: type[T],
    offered: Mapping[str, Any] | None = None,
    home: str = "",
) -> T:
    """Build `spec`'s class from its `init_args`, and any of `offered` that it takes by name."""
    cls = resolve(key, spec, base, home)
    known = parameters(cls)
    offered = with_current_names(offered or {}, known)
    arguments = {name: value for name, value in offered.items() if name in known}
    arguments |= checked(key, cls, spec.get("init_args") or {})
    for name, parameter in inspect.signature(cls).parameters.items():
        if name in known and name not in arguments and parameter.default is parameter.empty:
            raise UserError(f"{cls.__name__} needs {name}.\n  Set it with --{key}.{name}=...")
    try:
        return cls(**arguments)
    except ValueError as error:
        raise UserError(f"{key}: {cls.__name__} refused its arguments: {error}") from error
