"""Errors that the user can fix. The command line shows them as a few lines, with no traceback."""

import difflib
from collections.abc import Iterable

MOST_LISTED = 20  # names in one message, which then still fits a few lines


class UserError(Exception):
    """An error whose message gives the cause and then, on an indented line, the fix."""


def unknown(what: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a misspelt name, with the nearest right one."""
    names = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.casefold(), names, n=1)
    if nearest:
        return UserError(f"there is no {what} {name!r}.\n  Did you mean {names[nearest[0]]!r}?")
    listed = ", ".join(list(names.values())[:MOST_LISTED])
    if len(names) > MOST_LISTED:
        listed += ", ..."
    return UserError(f"there is no {what} {name!r}.\n  Choose from: {listed}")
