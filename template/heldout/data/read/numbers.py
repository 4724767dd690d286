"""Numbers as people write them: 1,234.5 and 1.234,5, $12, 12%, (12), 12- and 8:30."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NOTHING = pa.scalar(None, pa.string())
_SPREADSHEET_ERROR = r"#[A-ZÄÖÜ¡¿/0_ ]+[!?]|#N/[AVD]|#NV|#{3,}|Err:\d+"
# Beside numbers or dates these stand for a missing value. Beside other words they are words.
_PLACEHOLDER = r"(?i:n/?a|n\.a\.?|<na>|nan|nat|null|\\n|missing|[+-]?inf(inity)?|[-–—?.]+)"
_GROUPED = {
    "point": r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?",
    "comma": r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?",
}
_MARK = {"point": r"\.", "comma": ","}


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").fill_null(False)


def is_error(cells: pa.Array) -> pa.Array:
    return matches(cells, _SPREADSHEET_ERROR)


def is_placeholder(cells: pa.Array) -> pa.Array:
    return matches(cells, f"{_SPREADSHEET_ERROR}|{_PLACEHOLDER}")


def parse_numbers(cells: pa.Array, decimal: str) -> np.ndarray:
    """float64, with NaN for whatever is not a finite number."""
    values = plain_numbers(cells) if decimal == "point" else None
    if values is None:
        plain = matches(cells, rf"-?\d+({_MARK[decimal]}\d+)?")
        values = _floats(pc.if_else(plain, cells, NOTHING))
        if len(others := pc.indices_nonzero(pc.and_not(cells.is_valid(), plain))):
            coded = cells.take(others).dictionary_encode()
            written = _written_numbers(coded.dictionary, decimal)
            values[others.to_numpy()] = written[coded.indices.to_numpy()]
    return np.where(np.isfinite(values), values, np.nan)


def plain_numbers(cells: pa.Array) -> np.ndarray | None:
    """The quick way, if every cell is written as a program would write it."""
    try:
        cells[:64].cast(pa.float64())  # a cast that fails is slow, so a few cells go first
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _floats(cells: pa.Array) -> np.ndarray:
    numbers = pc.replace_substring(cells, ",", ".").cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False, writable=True)


def decimal_evidence(cells: pa.Array) -> tuple[str | None, str | None]:
    """The decimal mark that the cells prove. Failing that, one that could be read either way."""
    marked = pc.replace_substring_regex(cells, r"^[^-+\d.,]+|[^\d]+$|[ '’\x{a0}\x{202f}]", "")
    marked = marked.filter(pc.match_substring_regex(marked, r"[.,]\d"))
    point, comma = (matches(marked, _number(mark)) for mark in ("point", "comma"))
    if lead := point.true_count - comma.true_count:
        return "point" if lead > 0 else "comma", None
    return None, marked.filter(point)[0].as_py() if point.true_count else None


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
    return np.where(percent, values / 100, np.where(np.isnan(values), _seconds(cells), values))


def _seconds(cells: pa.Array) -> np.ndarray:
    """A time of day, or a duration: 8:30 and 08:30:00 are both 30,600."""
    parts = pc.extract_regex(cells, r"^\s*(?P<h>\d{1,3}):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d))?\s*$")
    hours, minutes, seconds = (_floats(pc.utf8_lpad(part, 1, "0")) for part in parts.flatten())
    return 3600 * hours + 60 * minutes + seconds
