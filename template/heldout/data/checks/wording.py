"""How the checks name columns and flags."""

import shlex
from typing import Any


def flags(change: dict[str, Any]) -> str:
    """A change to the recipe as it is typed, such as `--data.drop=a,b`."""
    values = {k: ",".join(v) if isinstance(v, list) else v for k, v in change.items()}
    return " ".join(f"--{key}={shlex.quote(value)}" for key, value in values.items())


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more
