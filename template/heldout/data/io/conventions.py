"""Which mark is decimal, and whether the day comes first.

A column's own cells decide. Failing that: the user, the rest of the file, then what training used.
"""

import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.io.dates import day_order
from heldout.data.io.numbers import decimal_evidence
from heldout.data.io.storage import GLANCE, SAMPLE, spread
from heldout.errors import UserError


def decimal_marks(table: pa.Table, given: str | None, earlier: dict[str, str]) -> dict[str, str]:
    proven, doubtful = {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        mark, example = decimal_evidence(pc.unique(spread(column, GLANCE)))
        if not mark:
            mark, example = decimal_evidence(pc.unique(spread(column, SAMPLE)))
        if mark:
            proven[name] = mark
        elif example:
            doubtful[name] = example
    marks = set(proven.values())
    separator = (table.schema.metadata or {}).get(b"separator")
    for name, cell in doubtful.items():
        if given or len(marks) == 1:
            proven[name] = given or next(iter(marks))
        elif separator == b"," or ("," not in cell and separator != b";"):
            proven[name] = "point"
        elif separator == b";" and "," in cell:  # which is why the separator is not a comma
            proven[name] = "comma"
        elif name in earlier:
            proven[name] = earlier[name]
        else:
            raise UserError(
                f"{cell!r} in column {name!r} may hold a decimal mark or a thousands separator.\n"
                "  Say which mark is decimal with --data.decimal=point or --data.decimal=comma."
            )
    return proven


def day_orders(table: pa.Table, given: bool | None, earlier: dict[str, bool]) -> dict[str, bool]:
    proven, doubtful = {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        orders, example = day_order(pc.unique(column).drop_null())
        if len(orders) == 1:
            proven[name] = orders.pop()
        elif orders and given is None and name not in earlier:
            raise UserError(
                f"column {name!r} has the day first in some dates and the month first in others.\n"
                "  Write them all as YYYY-MM-DD."
            )
        elif example or orders:
            doubtful[name] = example
    orders = set(proven.values())
    for name, example in doubtful.items():
        order = next(iter(orders)) if len(orders) == 1 else earlier.get(name)
        if (order := order if given is None else given) is None:
            raise UserError(
                f"{example!r} in column {name!r} may have the day or the month first.\n"
                "  Write it as YYYY-MM-DD, or train with --data.dayfirst=true or false."
            )
        proven[name] = order
    return proven
