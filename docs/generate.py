"""Write the reference pages that come from the code: `python -m docs.generate`.

A test fails where a page differs from what this would write.
"""

import ast
import dataclasses
import inspect
from pathlib import Path

import yaml

from heldout import catalogue
from heldout.config.schema import Recipe
from heldout_callbacks import catalogue as guards

REFERENCE = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by `make docs` from {}. Edit that, not this page. -->\n"


GUARD_TITLES = {
    "modes": "Training and evaluation modes",
    "selection": "Scores and selection",
    "test_set": "The test set",
    "decay": "Weight decay",
    "training": "Training",
    "leakage": "Leakage",
    "data": "Loaders and their rows",
}
GUARD_LOOPS = {
    "training": "Any",
    "evaluation": "Any",
    "Lightning": "Lightning",
    "test": "Lightning",
}


def checks_page() -> str:
    parts = [
        NOTICE.format("each package's catalogue.py"),
        "# Checks\n",
        "Each finding names its check. To waive one, put `CHECK` or `CHECK:PLACE` under `allow`.\n",
        "## The guards\n",
        "These run in every `heldout train`, and on [your own script](../guides/check-a-script.md)."
        "\nA finding is a warning unless its entry says otherwise.\n",
    ]
    for kind, title in GUARD_TITLES.items():
        rows = ["| Check | Loop | What it means |", "|---|---|---|"]
        for check in guards.of_kind(kind):
            entry = guards.CHECKS[check]
            rows.append(f"| `{check}` | {GUARD_LOOPS[entry.needs]} | {_cell(entry.summary)} |")
        parts += [f"### {title}\n", "\n".join(rows) + "\n"]
    parts += ["## heldout's own\n", "These need data that heldout reads, or a run's folder.\n"]
    for title, summaries in catalogue.CHECKS.items():
        rows = ["| Check | What it means |", "|---|---|"]
        rows += [f"| `{check}` | {_cell(summary)} |" for check, summary in summaries.items()]
        parts += [f"### {title}\n", "\n".join(rows) + "\n"]
    return "\n".join(parts)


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
    return {REFERENCE / "keys.md": keys_page(), REFERENCE / "checks.md": checks_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
