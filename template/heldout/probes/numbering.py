"""Columns that may number individuals or periods, judged by their values and not by their names.

Nothing here is a finding. It only chooses the columns that are worth a refit.
"""

import numpy as np
import pyarrow as pa

from heldout.data.prepare import Prepared
from heldout.data.read.columns import is_text
from heldout.data.read.names import target_columns

# The Kolmogorov-Smirnov distance from a uniform spread. A bell curve has about 0.19, and the
# skewed spread of an amount has more.
EVEN = 0.15
MOSTLY = 0.9
LONG_ID = 7  # digits. Amounts of that size are rounded, or differ in length


def plain_columns(prepared: Prepared) -> list[str]:
    """The numbers, dates and categories that have no part in the split, features or not."""
    settings = prepared.settings
    aside = {*target_columns(settings), settings.split, settings.group, settings.time}
    aside |= {settings.input, settings.weight}
    return [
        field.name
        for field in prepared.rows.table.schema
        if field.name not in aside
        and (pa.types.is_floating(field.type) or is_date(field) or is_text(field.type))
    ]


def is_date(column: pa.Field | pa.ChunkedArray) -> bool:
    return pa.types.is_timestamp(column.type)


def is_spread_evenly(values: np.ndarray) -> bool:
    """Whether the values fill their range about uniformly, as ids and times do."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return False
    step = np.ptp(distinct) / (len(distinct) - 1)
    places = (distinct - distinct[0] + step / 2) / (np.ptp(distinct) + step)
    shares = (counts.cumsum() - counts / 2) / len(values)
    return bool(np.abs(places - shares).max() <= EVEN)


def runs_one_way(values: np.ndarray) -> bool:
    """Whether the values rise, or fall, once through the file, apart from small steps back."""
    steps = np.diff(values)
    back = min(steps.clip(min=0).sum(), -steps.clip(max=0).sum())
    return bool(back < (1 - MOSTLY) * np.ptp(values))


def could_be_ids(values: np.ndarray) -> bool:
    """Whether numbers, in the file's order, were given out as ids are.

    Ids are whole. They are given out in order, or spread evenly, or long and all of one length.
    An amount of money has fractions, or is skewed, or heaps up on round numbers.
    """
    distinct, first = np.unique(values, return_index=True)
    if np.mean(distinct % 1 == 0) < MOSTLY:  # the code of an empty cell may have a fraction
        return False
    in_order = bool(np.mean(np.diff(first) > 0) >= MOSTLY)
    if np.mean(distinct % 5 == 0) > 0.5:
        return in_order and is_spread_evenly(distinct)
    digits = {len(f"{end:.0f}") for end in distinct[[0, -1]]}
    return in_order or is_spread_evenly(values) or (len(digits) == 1 and min(digits) >= LONG_ID)
