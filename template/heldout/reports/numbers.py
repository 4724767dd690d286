"""How a score is written, on a page and in the terminal alike."""

import math
from collections.abc import Sequence


def number(value: float | None, signed: bool = False) -> str:
    if value is None or not math.isfinite(value):
        return "–"
    sign, size = "+" * signed, abs(value)
    if size >= 1e9 or (0 < size < 1e-3 and not signed):
        return f"{value:{sign}.2e}"
    return f"{value:{sign},.{4 if size < 10 else 2 if size < 1000 else 0}f}"


def span(bounds: Sequence[float] | None, signed: bool = False) -> str:
    """An interval, as in [0.6812, 0.8120]."""
    return f"[{', '.join(number(end, signed) for end in bounds)}]" if bounds else "–"
