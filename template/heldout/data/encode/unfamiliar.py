"""Columns of new rows that are unlike the training rows: empty, in other units, or unknown."""

import math
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from heldout.data.encode.scaling import WILD
from heldout_callbacks import Finding

if TYPE_CHECKING:
    from heldout.data.encode.table import TableEncoder


def unfamiliar_columns(
    encoder: "TableEncoder", table: pa.Table, sample: np.ndarray, compact: np.ndarray
) -> list[Finding]:
    """At most one finding for each column. `compact` holds the `sample` rows of `table`."""
    found: dict[str, Finding] = {}

    def report(check: str, name: str, message: str, fix: str) -> None:
        found.setdefault(name, Finding(check, "data", "warning", name, message, fix))

    def is_excess(count: int, total: int, before: float) -> bool:
        """Whether a share has risen by a tenth or more, and not by chance (Chernoff's bound)."""
        share, before = count / max(1, total), max(before, 1 / encoder.rows)
        if share < before + 0.1:
            return False
        pairs = ((share, before), (1 - share, 1 - before))
        return total * sum(p * math.log(p / q) for p, q in pairs if p) > math.log(100)

    for name in dict.fromkeys([*dict(encoder.numbers), *encoder.categories]):
        count, before = table[name].null_count, encoder.empty.get(name)
        if is_excess(count, len(table), 0.8 if before is None else before):
            then = "" if before is None else f", against {before:.0%} in training"
            message = f"it is empty in {count / len(table):.0%} of the rows{then}."
            report("empty-column", name, message, "fill it in, or train without it")

    median, scale = encoder.median.numpy(), encoder.scale.numpy()
    low, high = encoder.low.numpy(), encoder.high.numpy()
    usual = (low, high, 0 * low) if encoder.usual is None else encoder.usual.numpy()
    values = compact[:, : len(median)] * scale + median
    excess, slack = np.maximum(low - values, values - high), 1e-5 * scale
    filled = np.abs(values) > slack
    wild, outside = excess > WILD * (high - low) + slack, excess > (high - low) / 10 + slack
    # Smaller units can stay within the range, and crowd at one end of it.
    tails = (filled & ((values < usual[0] - slack) | (values > usual[1] + slack))).sum(0)
    for place in np.flatnonzero((low < high) & (outside.any(0) | (tails > 0))):
        name, part = encoder.numbers[place]
        count, total = outside[:, place].sum(), filled[:, place].sum()
        if part or name == encoder.time:  # a later date is to be expected
            continue
        before = usual[2][place]
        if is_excess(count, len(values), before) or (wild[:, place].any() and not before):
            span = f"the training range, {low[place]:.4g} to {high[place]:.4g}"
            example = values[np.nanargmax(excess[:, place]), place]
        elif is_excess(count := tails[place], total, 0.6):
            span = f"{usual[0][place]:.4g} to {usual[1][place]:.4g}, its usual values in training"
            example = np.median(values[filled[:, place], place])
        else:
            continue
        share = f"{max(0.01, round(100 * count / len(values), 2 * (count < len(values) / 100))):g}%"
        message = f"it lies outside {span}, in {share} of the rows, such as {example:.4g}."
        report("out-of-range", name, message, "check its units, and its code for a missing value")

    start = 0
    for codes, (name, known) in zip(
        compact.T[len(median) :], encoder.categories.items(), strict=False
    ):
        unseen, start = np.flatnonzero(codes == len(known)), start + len(known) + 1
        if not len(unseen) or name in encoder.words:
            continue
        # Left out of training, a row of a category that it had twice would be unseen too.
        shares = encoder.shares.numpy()[start - len(known) - 1 : start]
        before = 1 - float(shares[shares > 2.5 / encoder.rows].sum())
        if is_excess(len(unseen), len(codes), before):
            cell = table[name][sample[unseen[0]]].as_py() or ""
            message = (
                f"{len(unseen) / len(codes):.0%} of the rows have a category that the model does "
                f"not know, such as {cell[:40]!r}."
            )
            report("unseen-categories", name, message, "write them as in training, or train again")
    return list(found.values())
