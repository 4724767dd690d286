"""Numbers as people write them: 1,234.5 and 1.234,5, $12, 12%, (12) and 12-."""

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
    values = _plain_numbers(cells) if decimal == "point" else None
    if values is None:
        coded = cells.dictionary_encode()
        distinct = np.append(_written_numbers(coded.dictionary, decimal), np.nan)
        values = distinct[coded.indices.fill_null(-1).to_numpy()]
    return np.where(np.isfinite(values), values, np.nan)


def _plain_numbers(cells: pa.Array) -> np.ndarray | None:
    try:
        # A cast that fails is slow, so a few cells go first.
        cells[:64].cast(pa.float64())
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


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
    mark = _MARK[decimal]
    ungrouped = rf"(\d+{mark}?\d*|{mark}\d+)([eE][+-]?\d+)?"
    text = pc.if_else(matches(text, f"[+-]?({_GROUPED[decimal]}|{ungrouped})"), text, NOTHING)
    text = pc.replace_substring(text, "," if decimal == "point" else ".", "")
    values = pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(percent, values / 100, values)
