"""Mistakes of the user's: shown as a few lines, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The message names the cause and the fix."""


def unknown(what: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a misspelt name, with the nearest right one."""
    names = {option.casefold(): option for option in known}
    if nearest := difflib.get_close_matches(name.casefold(), names, n=1):
        return UserError(f"there is no {what} {name!r}.\n  Did you mean {names[nearest[0]]!r}?")
    listed = ", ".join(list(names.values())[:20]) + (", ..." if len(names) > 20 else "")
    return UserError(f"there is no {what} {name!r}.\n  Choose from: {listed}")
