"""Dates as people write them. Those with a time zone are moved to UTC."""

import contextlib
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.numbers import NOTHING, matches, parse_numbers

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_DAY_AND_MONTH = rf"\d{{1,2}}[a-z.]*[ /-]?{_MONTH}|{_MONTH}[ /-]\d{{1,2}}[a-z]*"
_YEAR_LAST = r"^\s*(?P<first>\d{1,2})(?P<mark>[./-])(?P<second>\d{1,2})[./-](?:\d{4}|\d\d)\b"
_DAY = "|".join(
    [
        r"\d{4}[./-]\d{1,2}[./-]\d{1,2}",
        r"\d{1,2}[./-]\d{1,2}[./-](\d{4}|\d\d)",
        rf"([A-Za-z]+,? )?({_DAY_AND_MONTH}),?[ /-]?\d{{2,4}}",
    ]
)
DATE = rf"({_DAY})(,?[ T]\d{{1,2}}:?\d\d.*)?|(19|20)\d\d[-/](0[1-9]|1[0-2])|{_MONTH}[ -]\d{{4}}"


def date_part(column: pa.ChunkedArray, part: str) -> np.ndarray:
    """The time in microseconds, the month, day, weekday or hour; with "", a column of numbers."""
    if part:
        name = "day_of_week" if part == "weekday" else part
        column = column.cast(pa.int64()) if part == "time" else getattr(pc, name)(column)
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy()


def day_order(cells: pa.Array) -> tuple[set[bool], str | None]:
    """What the cells prove about the day coming first, and one cell for which it matters."""
    parts = pc.extract_regex(cells, _YEAR_LAST)
    cells, parts = cells.filter(parts.is_valid()), parts.drop_null()
    if not len(parts):
        return set(), None
    first, second = (parts.field(name).cast(pa.int8()).to_numpy() for name in ("first", "second"))
    proofs = {True: (first > 12) & (second <= 12), False: (second > 12) & (first <= 12)}
    proven = {dayfirst for dayfirst, proof in proofs.items() if proof.any()}
    if not proven and pc.all(pc.equal(parts.field("mark"), ".")).as_py():
        proven = {True}  # no country writes the month first with dots
    open_to_doubt = np.flatnonzero((first != second) & (first <= 12) & (second <= 12))
    return proven, cells[open_to_doubt[0]].as_py() if len(open_to_doubt) else None


def parse_dates(cells: pa.Array, dayfirst: bool) -> pa.Array:
    """Timestamps, with null for whatever is not a date."""
    with contextlib.suppress(pa.ArrowInvalid):
        if all((cell or "0000-")[4:5] == "-" for cell in cells[:8].to_pylist()):
            return cells.cast(pa.timestamp("us"))  # ISO 8601, the quick way
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    coded = pc.utf8_trim_whitespace(cells).dictionary_encode()
    text = coded.dictionary
    # With the year first, the month is second whatever `dayfirst` says. Spelling it out keeps
    # pandas from swapping the two, and from mending 13/01 in a column that has the month first.
    pattern = r"^(\d{1,2})[./-](\d{1,2})[./-]"
    iso = r"\2-\1" if dayfirst else r"\1-\2"
    text = pc.replace_substring_regex(text, pattern + r"([0-6]\d)\b", r"\1/\2/20\3")
    text = pc.replace_substring_regex(text, pattern + r"([7-9]\d)\b", r"\1/\2/19\3")
    text = pc.replace_substring_regex(text, pattern + r"(\d{4})", rf"\3-{iso}")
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
