"""How numbers, dates and durations are written, and a question where two readings fit.

A column's own cells decide. Failing that, the user's `data.decimal` or `data.dayfirst` does, then
the rest of the file, and then the format that the column had in an earlier run.

Each `settle_` function adds words to the formats in `columns`, and returns the questions that it
leaves open, by column.
"""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.columns import filled_sample, is_text
from heldout.data.read.dates import USUAL_FIRST_YEAR, day_order, short_years
from heldout.data.read.delimited import SEPARATOR
from heldout.data.read.durations import parse_durations
from heldout.data.read.numbers import decimal_evidence, matches
from heldout.data.read.questions import Question
from heldout.data.read.storage import GLANCE, spread
from heldout.data.schema.columns import CLOCKS, DECIMALS, ORDERS, YEARS_FROM, Columns
from heldout.data.schema.corrections import flag
from heldout.errors import UserError

_DECIMAL_ANSWERS = {
    "--data.decimal=point": "1.234 is just over one, and 1,234 over a thousand",
    "--data.decimal=comma": "1,234 is just over one, and 1.234 over a thousand",
}


def settle_decimal_marks(
    table: pa.Table, columns: Columns, settings: DataSettings, earlier: Columns
) -> dict[str, Question]:
    """Give each column of numbers its decimal mark."""
    numbers = {name: column for name, column in columns.items() if column.kind == "number"}
    marks = {name: column.decimal for name, column in numbers.items() if column.word(DECIMALS)}
    doubtful = {}
    for name in numbers:
        if name not in marks and is_text(table[name].type):
            proven, example = decimal_evidence(pc.unique(spread(table[name], GLANCE)))
            if not proven:
                proven, example = decimal_evidence(pc.unique(filled_sample(table[name])))
            if proven:
                marks[name] = proven
            elif example:
                doubtful[name] = example
    shown, questions = set(marks.values()), {}
    separator = (table.schema.metadata or {}).get(SEPARATOR, b"").decode()
    commas = list(marks.values()).count("comma")
    usual = settings.decimal or ("comma" if commas > len(marks) / 2 else "point")
    for name, cell in doubtful.items():
        mark: str | None = settings.decimal or _clear_mark(table[name], cell, shown, separator)
        if not mark and name in earlier:
            mark = earlier[name].decimal
        if not mark:
            text = f"Does {cell!r} in column {name!r} hold a decimal mark, or a mark for thousands?"
            questions[name] = Question(text, _DECIMAL_ANSWERS)
        marks[name] = mark or ("comma" if separator == ";" and "," in cell else "point")
    for name, column in numbers.items():
        if name not in marks:  # new rows may have marks where these have none
            marks[name] = earlier[name].decimal if name in earlier else usual
        columns[name] = column.with_format(f"decimal-{marks[name]}")
    return questions


def _clear_mark(column: pa.ChunkedArray, cell: str, shown: set[str], separator: str) -> str | None:
    """The decimal mark of a column whose every mark has three digits after it, as in `cell`.

    `shown` has the marks that the file's other columns prove. Returns None if both readings fit.
    """
    if separator == "sheet":  # a spreadsheet's numeric cells were converted with a point
        return "point" if "," not in cell or len(shown) != 1 else next(iter(shown))
    own = "comma" if "," in cell else "point"
    if len(shown) == 1:
        likely = next(iter(shown))
    elif separator == "," or (not separator and own == "point"):
        likely = "point"
    else:
        likely = None
    cells = pc.unique(filled_sample(column))
    if matches(cells, r"\D*\d{4,}\D*").true_count:  # thousands go unmarked here
        return likely or own
    # Beside 740.311, a bare 950 is what a mark for thousands gives, and three decimals seldom do.
    has_bare = matches(cells, r"[^\d.,]*[1-9]\d{0,2}\D*").true_count
    return None if likely == own and has_bare else likely


def settle_day_orders(
    table: pa.Table, columns: Columns, settings: DataSettings, earlier: Columns
) -> dict[str, Question]:
    """Give each column of dates such as 01/02/2024 its order: day first or month first."""
    given = None if settings.dayfirst is None else "day" if settings.dayfirst else "month"
    orders: dict[str, str] = {}
    doubtful, questions = {}, {}
    for name in _written_as(table, columns, "date", ORDERS):
        proven, example = day_order(pc.unique(table[name]).drop_null())
        is_needed = columns[name].role in ("feature", "time")
        if len(proven) == 1:
            orders[name] = proven.pop()
        elif proven and is_needed and not given and not (name in earlier and earlier[name].order):
            raise UserError(
                f"column {name!r} has the day first in some dates and the month first in others.\n"
                "  Write them all as YYYY-MM-DD."
            )
        elif example or proven:
            doubtful[name] = example
    shown = set(orders.values())
    for name, example in doubtful.items():
        order = given or (next(iter(shown)) if len(shown) == 1 else None)
        order = order or (earlier[name].order if name in earlier else None)
        if not order:
            questions[name] = Question(
                f"Does {example!r} in column {name!r} have the day or the month first?",
                {"--data.dayfirst=true": "the day", "--data.dayfirst=false": "the month"},
            )
        orders[name] = order or "month"
    for name, order in orders.items():
        columns[name] = columns[name].with_format(f"{order}-first")
    return questions


def settle_centuries(
    table: pa.Table, columns: Columns, settings: DataSettings, earlier: Columns
) -> dict[str, Question]:
    """Give each column of dates with two-digit years the first year that they may mean.

    The years from 1970 on are meant, unless that puts a date into a future year.
    """
    questions = {}
    this_year = datetime.date.today().year
    for name in _written_as(table, columns, "date", YEARS_FROM):
        years, cells = short_years(pc.unique(table[name]).drop_null())
        if not len(years):
            continue
        known = earlier[name].word(YEARS_FROM) if name in earlier else None
        columns[name] = columns[name].with_format(known or f"{YEARS_FROM}{USUAL_FIRST_YEAR}")
        future = np.flatnonzero((2000 + years > this_year) & (1900 + years < USUAL_FIRST_YEAR))
        if known or not len(future):
            continue
        year, cell = int(years[future[0]]), cells[future[0]].as_py()
        readings = {
            f"{YEARS_FROM}{this_year - 99}": f"{1900 + year}: no year is after {this_year}",
            f"{YEARS_FROM}{USUAL_FIRST_YEAR}": f"{2000 + year}: no year is before 1970",
        }
        questions[name] = Question(
            f"Is {cell!r} in column {name!r} in {1900 + year} or in {2000 + year}?",
            {flag(name, word, settings): meaning for word, meaning in readings.items()},
        )
    return questions


def settle_clocks(
    table: pa.Table, columns: Columns, settings: DataSettings, earlier: Columns
) -> dict[str, Question]:
    """Ask whether 59:30 is minutes and seconds, where as hours it would exceed every 1:02:10."""
    questions = {}
    for name in _written_as(table, columns, "duration", CLOCKS):
        known = earlier[name].word(CLOCKS) if name in earlier else None
        columns[name] = columns[name].with_format(known)
        cells = pc.unique(filled_sample(table[name]))
        short = cells.filter(matches(cells, r"\d+:[0-5]\d"))
        long = cells.filter(matches(cells, r"\d+:[0-5]\d:[0-5]\d"))
        if known or not len(short) or not len(long):
            continue
        seconds = parse_durations(short)
        if np.median(seconds) > parse_durations(long).max():
            questions[name] = Question(
                f"Beside {long[0].as_py()!r} in column {name!r}, what is {short[0].as_py()!r}?",
                {flag(name, word, settings): word.replace("-", " and ") for word in CLOCKS[::-1]},
            )
    return questions


STEPS = (settle_decimal_marks, settle_day_orders, settle_centuries, settle_clocks)


def _written_as(
    table: pa.Table, columns: Columns, kind: str, choices: str | tuple[str, ...]
) -> list[str]:
    """The columns of this kind that are stored as text, and have none of these words as yet."""
    return [
        name
        for name, column in columns.items()
        if column.kind == kind and is_text(table[name].type) and not column.word(choices)
    ]
