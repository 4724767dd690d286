"""Durations and times of day as people write them: 8:30, 2h 50m, 1 day, 7:12:00 and PT90M."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_AMOUNT = r"\d+(?:[.,]\d+)?"
_UNITS = {  # each with its length in seconds
    "weeks?|wks?": 604_800,
    "days?|d": 86_400,
    "hours?|hrs?|h": 3600,
    "minutes?|mins?|m": 60,
    "seconds?|secs?|s": 1,
}
_PARTS = "".join(
    rf"(?:(?P<unit{place}>{_AMOUNT}) ?(?:{names})\.?,? ?(?:and )?)?"
    for place, names in enumerate(_UNITS)
)
_CLOCK = r"(?P<first>\d+):(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d))?(?P<fraction>\.\d+)?"
_DURATION = rf"^(?P<minus>-)?{_PARTS}(?:\+?{_CLOCK})?$"


def parse_durations(cells: pa.Array, minutes_first: bool = False) -> np.ndarray:
    """Seconds, with NaN for whatever is no duration. 8:30 and 08:30:00 are both 30,600.

    With `minutes_first`, 8:30 is 510.
    """
    coded = cells.dictionary_encode()
    text = pc.utf8_trim_whitespace(coded.dictionary)
    text = pc.replace_substring_regex(text, r"^P(\d+D)?(?:T(\d.*))?$", r"\1\2")  # ISO 8601
    text = pc.replace_substring_regex(text, r"^(\d+) ?h ?(\d\d)$", r"\1:\2:00")  # 2h50, not 2H23
    text = pc.utf8_lower(pc.replace_substring_regex(text, r"^0$", "0s"))
    found = pc.extract_regex(text, _DURATION)
    parts = dict(zip((field.name for field in found.type), found.flatten(), strict=True))

    def amount(name: str) -> np.ndarray:
        digits = pc.replace_substring(pc.utf8_lpad(parts[name], 1, "0"), ",", ".")
        return digits.cast(pa.float64()).to_numpy(zero_copy_only=False)

    def has(name: str) -> np.ndarray:
        return pc.not_equal(parts[name], "").fill_null(False).to_numpy(zero_copy_only=False)

    units = sum(amount(f"unit{place}") * size for place, size in enumerate(_UNITS.values()))
    clock = 3600 * amount("first") + 60 * amount("second") + amount("third")
    # Only seconds have a fraction, so 1:23.4 is minutes and seconds.
    clock = np.where(~has("third") & (minutes_first | has("fraction")), clock / 60, clock)
    clock += amount("fraction")
    # Python and pandas write a negative duration as negative days and a positive time.
    negative = np.where(units > 0, clock - units, -clock)
    seconds = np.where(has("minus"), negative, units + clock)
    has_digit = pc.match_substring_regex(text, r"\d").to_numpy(zero_copy_only=False)
    seconds = np.append(np.where(has_digit, seconds, np.nan), np.nan)
    return seconds[coded.indices.fill_null(-1).to_numpy()]


def stored_seconds(cells: pa.Array) -> np.ndarray:
    """Arrow's own durations or times of day in seconds, with NaN for a missing one."""
    per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[cells.type.unit]
    return stored_ticks(cells) / per_second


def stored_ticks(cells: pa.Array) -> np.ndarray:
    """Arrow's temporal values as floats in their stored unit, with NaN for a missing one."""
    ticks = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
    return ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
