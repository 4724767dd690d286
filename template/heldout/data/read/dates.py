"""Dates as people write them. Those with a time zone are moved to UTC."""

import contextlib
import warnings
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.numbers import NOTHING, matches, parse_numbers

Order = Literal["day", "month"]  # which comes first in 01/02/2024
STAMP = pa.timestamp("us")
USUAL_FIRST_YEAR = 1970  # by default, a two-digit year stands for 1970 to 2069
DAY = 86_400e6  # in microseconds
YEAR = 365.25 * DAY
EPOCH_REACH = 20 * YEAR  # how far from the training dates a number may land, to be taken as one

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_DAY_MONTH, _MONTH_DAY = rf"\d{{1,2}}[a-z.]*[ /-]?{_MONTH}", rf"{_MONTH}[ /-]\d{{1,2}}[a-z]*"
_NUMBERED = r"^(\d{1,2})[./-](\d{1,2})[./-]"  # and then the year
_NAMED = rf"^((?:[A-Za-z]+,? )?(?:{_DAY_MONTH},?[ /-]?|{_MONTH_DAY},?[ /-]))"  # likewise
_YEAR_LAST = r"^\s*(?P<first>\d{1,2})(?P<mark>[./-])(?P<second>\d{1,2})[./-](?:\d{4}|\d\d)\b"
_DAY = "|".join(
    [
        r"\d{4}[./-]\d{1,2}[./-]\d{1,2}",
        r"\d{1,2}[./-]\d{1,2}[./-](\d{4}|\d\d)",
        rf"([A-Za-z]+,? )?({_DAY_MONTH}|{_MONTH_DAY}),?[ /-]?\d{{2,4}}",
    ]
)
DATE = rf"({_DAY})(,?[ T]\d{{1,2}}:?\d\d.*)?|(19|20)\d\d[-/](0[1-9]|1[0-2])|{_MONTH}[ -]\d{{4}}"


def date_part(column: pa.ChunkedArray, part: str) -> np.ndarray:
    """Each date's "time" (in µs), "month", "day", "weekday" or "hour". With "", the bare cells."""
    if part:
        name = "day_of_week" if part == "weekday" else part
        column = column.cast(pa.int64()) if part == "time" else getattr(pc, name)(column)
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy()


def day_order(cells: pa.Array) -> tuple[set[Order], str | None]:
    """The orders of day and month that the cells prove, and one cell that fits both, if any."""
    parts = pc.extract_regex(cells, _YEAR_LAST)
    cells, parts = cells.filter(parts.is_valid()), parts.drop_null()
    if not len(parts):
        return set(), None
    first, second = (parts.field(name).cast(pa.int8()).to_numpy() for name in ("first", "second"))
    proven: set[Order] = set()
    if ((first > 12) & (second <= 12)).any():
        proven.add("day")
    if ((second > 12) & (first <= 12)).any():
        proven.add("month")
    if not proven and pc.all(pc.equal(parts.field("mark"), ".")).as_py():
        proven.add("day")  # no country writes the month first with dots
    open_to_doubt = np.flatnonzero((first != second) & (first <= 12) & (second <= 12))
    return proven, cells[open_to_doubt[0]].as_py() if len(open_to_doubt) else None


def short_years(cells: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The years that are written with two digits, and the cells that they are in."""
    before = rf"(?:\d{{1,2}}[./-]\d{{1,2}}[./-]|(?:{_NAMED[2:]})"
    found = pc.extract_regex(cells, rf"^\s*{before}(?P<year>\d\d)(?:$|[ ,T])")
    years = pc.struct_field(found.drop_null(), "year").cast(pa.int16())
    return years.to_numpy(), cells.filter(found.is_valid())


def parse_dates(cells: pa.Array, order: Order, first_year: int | None = None) -> pa.Array:
    """Timestamps, with null for whatever is not a date.

    A two-digit year is among the hundred from `first_year`. If that is not given, it is 1970
    where the month is a number, and pandas chooses where the month is a name.
    """
    with contextlib.suppress(pa.ArrowInvalid):
        if all((cell or "0000-")[4:5] == "-" for cell in cells[:8].to_pylist()):
            return cells.cast(STAMP)  # ISO 8601, the quick way
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    coded = pc.utf8_trim_whitespace(cells).dictionary_encode()
    text = _year_first(coded.dictionary, order, first_year)
    waiting = matches(text, DATE).to_numpy(zero_copy_only=False)
    written = text.to_numpy(zero_copy_only=False)
    # A spreadsheet that has lost a column's format shows the days since 30 December 1899.
    days = parse_numbers(pc.if_else(matches(text, r"[1-6]\d{4}(\.\d+)?"), text, NOTHING), "point")
    stamps = np.datetime64("1899-12-30", "us") + np.rint(days * 86400).astype("timedelta64[s]")
    with warnings.catch_warnings(action="ignore"):
        # A known format is parsed a hundred times faster than "mixed" is.
        for spelling in ("ISO8601", None, "mixed"):
            if waiting.any():
                spelling = spelling or guess_datetime_format(written[waiting][0]) or "mixed"
                parsed = pd.to_datetime(
                    written[waiting], format=spelling, errors="coerce", utc=True
                )
                stamps[waiting] = parsed.tz_localize(None).to_numpy("datetime64[us]")
                waiting = waiting & np.isnat(stamps)
    return pa.array(stamps, from_pandas=True).take(coded.indices)


def _year_first(text: pa.Array, order: Order, first_year: int | None) -> pa.Array:
    """The dates with four-digit years, and those that are all numbers as year-month-day.

    That keeps pandas from swapping day and month, as it would to make 13/01 valid.
    """
    start = first_year or USUAL_FIRST_YEAR
    years = range(start, start + 100)
    for century in {year // 100 for year in years}:
        short = "|".join(f"{year % 100:02}" for year in years if year // 100 == century)
        text = pc.replace_substring_regex(text, rf"{_NUMBERED}({short})\b", rf"\1/\2/{century}\3")
        if first_year:
            text = pc.replace_substring_regex(
                text, rf"{_NAMED}({short})($|[ ,T])", rf"\1{century}\2\3"
            )
    month_and_day = r"\2-\1" if order == "day" else r"\1-\2"
    return pc.replace_substring_regex(text, rf"{_NUMBERED}(\d{{4}})", rf"\3-{month_and_day}")


def from_epoch(numbers: np.ndarray, span: tuple[float, float]) -> pa.Array:
    """Counts of seconds, ms, µs or ns since 1970 as timestamps, by the unit that lands near `span`.

    `span` has the first and last training date in microseconds. A count that lands elsewhere in
    every unit is null.
    """
    stamps = np.full(len(numbers), np.nan)
    for microseconds in (1e6, 1e3, 1, 1e-3):
        with np.errstate(over="ignore"):
            tried = numbers * microseconds
        near = (tried >= span[0] - EPOCH_REACH) & (tried <= span[1] + EPOCH_REACH)
        stamps = np.where(np.isnan(stamps) & near, tried, stamps)
    return pa.array(np.rint(np.nan_to_num(stamps)).astype(np.int64), STAMP, mask=np.isnan(stamps))
