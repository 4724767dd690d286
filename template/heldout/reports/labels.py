"""How a setting or a count is written in a table or on a plot."""

import json
from typing import Any

LABEL_LENGTH = 32


def as_typed(value: Any) -> str:
    """The value as a user would type it in a flag."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    return value if isinstance(value, str) else json.dumps(value, default=str).removesuffix(".0")


def brief(value: Any) -> str:
    """A setting in a table: numbers to three figures, long text cut in the middle."""
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.3g}"
    return "–" if value is None else shortened(as_typed(value))


def last_parts(keys: list[str]) -> list[str]:
    """`lr` for `optimizer.lr`, where that is clear."""
    last = [key.removesuffix(".class_path").rpartition(".")[2] for key in keys]
    return [part if last.count(part) == 1 else key for key, part in zip(keys, last, strict=True)]


def shortened(label: str) -> str:
    keep = LABEL_LENGTH // 2
    return label if len(label) <= LABEL_LENGTH else f"{label[: keep - 1]}…{label[-keep:]}"


def count(value: float | None, decimals: int = 0) -> str:
    return "–" if value is None else f"{value:,.{decimals}f}"
