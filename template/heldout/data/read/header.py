"""Which row of a file names its columns."""

import re
import statistics
from collections.abc import Sequence
from itertools import pairwise

from heldout.config.data import DataSettings
from heldout.data.read.names import plain, target_columns
from heldout.data.read.questions import Question, ask

HEAD_ROWS = 100  # the header is looked for among these
TITLE_ROWS = 10  # a header may lie this far below a title that fills a whole row
SERIES_COLUMNS = 8  # fewer decimal numbers in a row may well be in order by chance
_NUMBER = re.compile(r"[-+.,\d]*\d[-+.,\deE]*")


def expected_name(settings: DataSettings) -> str:
    """The plain name of a column that the header should have: the target, or else the input."""
    return plain([*target_columns(settings), settings.input or ""][0])


def find_header(rows: Sequence[Sequence[str]], expected: str) -> int:
    """The index of the row that has the `expected` name, or else of the first full row.

    Titles and export details above the header fill fewer cells than a row does.
    """
    filled = [sum(map(bool, cells)) for cells in rows]
    usual = statistics.median_high(filled[len(rows) // 2 :])
    # An index has no name, so a header may leave its first cell empty.
    first_full = next(i for i, cells in enumerate(rows) if filled[i] + (not cells[0]) >= usual)
    if not re.search(r"[^-.\d]", expected):  # a number would be found among the data
        return first_full
    naming = [i for i, cells in enumerate(rows) if expected in map(plain, cells)]
    # A survey's header leaves the cells above a question's further options empty.
    sparse = [i for i in naming if i < first_full and filled[i] > 1]
    mostly_filled = [i for i in naming if filled[i] > usual / 2 and i < first_full + TITLE_ROWS]
    return (mostly_filled or sparse[-1:] or [first_full])[0]


def refuse_data_as_header(
    header: list[str], below: Sequence[list[str]], expected: str, name: str
) -> None:
    """Raise a question if the row that was taken for the header is like those below it."""
    if not _looks_like_data(header, [cells for cells in below if cells != header], expected):
        return
    names = [plain(cell) for cell in header]
    target = len(names) - names[::-1].index(expected) if expected in names else len(names)
    text = f"Is the first row data, or the columns' names? It reads: {', '.join(header)[:80]}"
    as_data = f"--data.header=false --data.target=column{target}"
    raise ask(name, [Question(text, {as_data: "data", "--data.header=true": "names"})])


def _looks_like_data(first: list[str], below: list[list[str]], expected: str) -> bool:
    columns = [(top, set(rest) - {""}) for top, *rest in zip(first, *below, strict=False)]
    above_numbers = [top for top, rest in columns if rest and all(map(_NUMBER.fullmatch, rest))]
    recurring = [top for top, rest in columns if top in rest]
    if not above_numbers:
        return bool(recurring) and expected not in map(plain, first)
    if not all(map(_NUMBER.fullmatch, above_numbers)):
        return False
    return not _is_series(above_numbers) or not all(map(_NUMBER.fullmatch, recurring))


def _is_series(names: list[str]) -> bool:
    """Whether numbers run in order, as columns named by years or wavelengths do."""
    try:
        steps = [float(after) - float(before) for before, after in pairwise(names)]
    except ValueError:  # dates, or decimal commas
        return not any("," in name for name in names)
    ordered = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    return ordered and (len(names) >= SERIES_COLUMNS or "".join(names).isdigit())
