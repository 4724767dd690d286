"""Numbers as people write them: 1,234.5 and 1.234,5, $12, 12%, (12), 12- and 8:30."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.durations import parse_durations

NOTHING = pa.scalar(None, pa.string())
SPREADSHEET_ERROR = r"#[A-ZÄÖÜ¡¿/0_ ]+[!?]|#N/[AVD]|#NV|#{3,}|Err:\d+"
# In a column of numbers or dates these stand for a missing value. In a column of text they do not.
PLACEHOLDER = r"(?i:n/?a|n\.a\.?|<na>|nan|nat|null|\\n|missing|[+-]?inf(inity)?|[-–—?.]+)"
_GROUPED = {
    "point": r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?",
    "comma": r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?",
}
_MARK = {"point": r"\.", "comma": ","}


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    """Whether the pattern fits each cell as a whole. It fits no missing cell."""
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").fill_null(False)


def is_placeholder(cells: pa.Array) -> pa.Array:
    return matches(cells, f"{SPREADSHEET_ERROR}|{PLACEHOLDER}")


def parse_numbers(cells: pa.Array, decimal: str) -> np.ndarray:
    """float64, with NaN for whatever is not a finite number. `decimal` is "point" or "comma"."""
    values = plain_numbers(cells) if decimal == "point" else None
    if values is None:
        plain = matches(cells, rf"-?\d+({_MARK[decimal]}\d+)?")
        values = _floats(pc.if_else(plain, cells, NOTHING))
        others = pc.indices_nonzero(pc.and_not(cells.is_valid(), plain))
        if len(others):
            coded = cells.take(others).dictionary_encode()
            written = _written_numbers(coded.dictionary, decimal)
            values[others.to_numpy()] = written[coded.indices.to_numpy()]
    return np.where(np.isinf(values), np.nan, values)


def plain_numbers(cells: pa.Array) -> np.ndarray | None:
    """The numbers if Arrow can cast every cell to float64, which is quick, else None."""
    try:
        cells[:64].cast(pa.float64())  # a cast that fails is slow, so a few cells go first
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _floats(cells: pa.Array) -> np.ndarray:
    numbers = pc.replace_substring(cells, ",", ".").cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False, writable=True)


def decimal_evidence(cells: pa.Array) -> tuple[str | None, str | None]:
    """("point" or "comma", None) if the cells prove it, else (None, an ambiguous cell or None)."""
    marked = pc.replace_substring_regex(cells, r"^[^-+\d.,]+|[^\d]+$|[ '’\x{a0}\x{202f}]", "")
    has_mark = pc.match_substring_regex(marked, r"[.,]\d")
    cells, marked = cells.filter(has_mark), marked.filter(has_mark)
    point, comma = (matches(marked, _number(mark)) for mark in ("point", "comma"))
    lead = point.true_count - comma.true_count
    if lead:
        return "point" if lead > 0 else "comma", None
    return None, cells.filter(point)[0].as_py() if point.true_count else None


def _number(decimal: str) -> str:
    mark = _MARK[decimal]
    return rf"[+-]?({_GROUPED[decimal]}|(\d+{mark}?\d*|{mark}\d+)([eE][+-]?\d+)?)"


def _written_numbers(cells: pa.Array, decimal: str) -> np.ndarray:
    text = pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKC"))
    percent = pc.ends_with(text, "%").to_numpy(zero_copy_only=False)
    for pattern, replacement in [
        (r"\s*\p{Sc}\s*|\s*%$", ""),
        (r"[−–]", "-"),
        (r"^\((.+)\)$|^(.+)-$", r"-\1\2"),
        (r"(\d)[ '’](\d{3})\b", r"\1\2"),
        (r"(\d)[ '’](\d{3})\b", r"\1\2"),  # again, since neighbouring matches overlap
    ]:
        text = pc.replace_substring_regex(text, pattern, replacement)
    text = pc.if_else(matches(text, _number(decimal)), text, NOTHING)
    values = _floats(pc.replace_substring(text, "," if decimal == "point" else ".", ""))
    clocks = matches(cells, r"\s*\d{1,3}(:[0-5]\d){1,2}\s*")
    if clocks.true_count:
        values[clocks.to_numpy(zero_copy_only=False)] = parse_durations(cells.filter(clocks))
    return np.where(percent, values / 100, values)
