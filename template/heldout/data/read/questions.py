"""Questions for the user, where a file has two readings and the choice changes the result."""

from collections.abc import Sequence
from dataclasses import dataclass

from heldout.errors import UserError

ALIKE_SHOWN = 3  # the most questions that are printed for one set of flags


@dataclass(frozen=True)
class Question:
    text: str
    answers: dict[str, str]  # each flag, and the reading that it chooses


class UnclearData(UserError):
    """All the questions about one source, each with the flags that answer it."""


def ask(source: str, questions: Sequence[Question]) -> UnclearData:
    """The error to raise. Questions that the same flags answer are listed together."""
    groups: dict[tuple[str, ...], list[Question]] = {}
    for question in questions:
        groups.setdefault(tuple(question.answers), []).append(question)
    each = " for each question" if len(groups) > 1 else ""
    lines = [f"{source} can be read in more than one way. Add one of the flags{each}."]
    for flags, group in groups.items():
        lines += [f"  {question.text}" for question in group[:ALIKE_SHOWN]]
        if len(group) > ALIKE_SHOWN:
            lines.append(f"  The same goes for {len(group) - ALIKE_SHOWN:,} more.")
        width = max(map(len, flags))
        lines += [f"    {flag:{width}}  {meaning}" for flag, meaning in group[0].answers.items()]
    return UnclearData("\n".join(lines))
