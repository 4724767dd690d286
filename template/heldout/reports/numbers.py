"""How a score is written, on a page and in the terminal alike."""

import math
from collections.abc import Sequence


def number(value: float | None, signed: bool = False, digits: int = 4) -> str:
    """A score with `digits` decimals, or fewer if it is large. A dash if it is undefined."""
    if value is None or not math.isfinite(value):
        return "–"
    sign = "+" if signed else ""
    size = abs(value)
    if size >= 1e9 or (0 < value < 1e-3 and not signed):  # a tiny negative R² is as good as 0
        return f"{value:{sign}.2e}"
    if size >= 10:
        digits = 2 if size < 1000 else 0
    # A difference keeps its sign when it rounds to zero, since a verdict can depend on it.
    return f"{value:+,.{digits}f}" if signed and value else f"{value:{sign}z,.{digits}f}"


def span(bounds: Sequence[float] | None) -> str:
    """An interval, as in [0.681, 0.812], with a digit more if it is narrow."""
    if not bounds:
        return "–"
    digits = 3 if bounds[1] - bounds[0] >= 0.002 else 4
    return f"[{', '.join(number(end, digits=digits) for end in bounds)}]"
