"""A search space, from `KEY=A,B,C`, `KEY=LOW:HIGH` and `KEY=log:LOW:HIGH`."""

import math
import re
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from heldout.analysis.study.arms import Vary, split_values, values_of
from heldout.errors import UserError
from heldout.reports.labels import as_typed

Space = dict[str, BaseDistribution]
FORMS = "Write it as KEY=A,B,C or KEY=LOW:HIGH or KEY=log:LOW:HIGH."


def as_texts(search: Vary) -> dict[str, str]:
    """The text after the = for each key. A mapping may give a list of choices in its place."""
    texts: dict[str, str] = {}
    for key, values in values_of(search, "--search"):
        if key in texts:
            raise UserError(f"--search names {key} twice.\n  Give all its values at once.")
        texts[key] = ",".join(map(as_typed, values))
    return texts


def distribution(key: str, text: str, current: Any) -> BaseDistribution:
    """The values that `text` stands for.

    Whole bounds give whole numbers, unless they are 0:1 or the key's `current` value is a float.
    """
    choices = split_values(text)
    if len(choices) > 1 or ":" not in text:
        return CategoricalDistribution(list(dict.fromkeys(choices)))
    log, bounds = text.startswith("log:"), text.removeprefix("log:").split(":")
    try:
        low, high = map(float, bounds)
    except ValueError:
        raise UserError(f"--search {key}={text} is no range of numbers.\n  {FORMS}") from None
    if not (0 if log else -math.inf) < low < high < math.inf:
        rule = "LOW must be below HIGH" + (", and above 0 on a log scale" if log else "")
        raise UserError(f"--search {key}={text} holds no values.\n  {rule}.")
    whole = all(re.fullmatch(r"\s*-?\d+\s*", bound) for bound in bounds) and (low, high) != (0, 1)
    if whole and not isinstance(current, float):
        return IntDistribution(int(low), int(high), log)
    return FloatDistribution(low, high, log)


def extremes(values: Any) -> list[Any]:
    """Every choice, or both bounds."""
    is_choice = isinstance(values, CategoricalDistribution)
    return list(values.choices) if is_choice else [values.low, values.high]


def size(space: Space) -> float:
    """The number of different trials."""

    def count(values: Any) -> float:
        if isinstance(values, CategoricalDistribution):
            return len(values.choices)
        return values.high - values.low + 1 if isinstance(values, IntDistribution) else math.inf

    return math.prod(map(count, space.values()))


def rounded(value: Any, values: BaseDistribution) -> Any:
    """A float rounded to a thousandth of itself or of the range, so that a user can type it."""
    if not isinstance(values, FloatDistribution):
        return value
    scale = min(value if values.log else math.inf, values.high - values.low)
    return min(max(round(value, 2 - math.floor(math.log10(scale))), values.low), values.high)
