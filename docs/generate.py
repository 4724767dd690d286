"""Write the reference pages that come from the code: `python -m docs.generate`.

A test fails where a page differs from what this would write.
"""

import ast
import dataclasses
import inspect
from pathlib import Path

import yaml

from heldout.config.schema import Recipe

REFERENCE = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by `make docs` from {}. Edit that, not this page. -->\n"


def keys_page() -> str:
    parts = [
        NOTICE.format("template/heldout/config/"),
        "# Keys\n",
        "Set a key in a [recipe](recipes.md) or as a flag, such as `--optimizer.lr=0.01`. The "
        "defaults here are\nthose of a key that no recipe sets; `--print_config` shows the values "
        "of a given command.\n",
        *_key_table("General", "", Recipe),
    ]
    for field in dataclasses.fields(Recipe):
        if dataclasses.is_dataclass(field.type):
            parts += _key_table(f"`{field.name}`", f"{field.name}.", field.type)
    return "\n".join(parts)


def _key_table(title: str, prefix: str, settings: type) -> list[str]:
    comments, defaults = _comments(settings), settings()
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for field in dataclasses.fields(settings):
        if dataclasses.is_dataclass(field.type):
            continue
        meaning = comments[field.name]
        choices = [f"`{name}`" for name in _choices(field.type)]
        if choices:
            meaning += f" One of {', '.join(choices)}."
        default = _as_typed(getattr(defaults, field.name))
        rows.append(f"| `{prefix}{field.name}` | {default} | {_cell(meaning)} |")
    return [f"## {title}\n", f"{inspect.getdoc(settings)}\n", "\n".join(rows) + "\n"]


def _comments(settings: type) -> dict[str, str]:
    """The comment above each field of a dataclass. A field that has none is left out."""
    source = inspect.getsource(settings)
    lines, comments = source.splitlines(), {}
    for node in ast.parse(source).body[0].body:
        if not isinstance(node, ast.AnnAssign):
            continue
        first = node.lineno - 1
        while lines[first - 1].lstrip().startswith("#"):
            first -= 1
        above = [line.strip().removeprefix("# ") for line in lines[first : node.lineno - 1]]
        if above:
            comments[node.target.id] = " ".join(above)
    return comments


def _choices(hint: object) -> list[str]:
    """The values of a Literal, also of one within a union."""
    if isinstance(hint, str):
        return [hint]
    return [name for part in getattr(hint, "__args__", ()) for name in _choices(part)]


def _as_typed(value: object) -> str:
    if value is None or value in ([], {}):
        return ""
    return "`" + yaml.safe_dump(value).splitlines()[0] + "`"


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


def pages() -> dict[Path, str]:
    return {REFERENCE / "keys.md": keys_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
