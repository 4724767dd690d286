"""Which mark is decimal, and whether the day comes first.

A column's own cells decide. Failing that: the user, the rest of the file, then what training used.
In rows to predict, training decides, so that a row's answer never depends on its neighbours.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.dates import day_order
from heldout.data.read.numbers import decimal_evidence, matches, parse_numbers
from heldout.data.read.storage import GLANCE, SAMPLE, spread
from heldout.errors import UserError
from heldout_callbacks import Finding

Columns = dict[str, pa.ChunkedArray]
_OTHER = {"point": "comma", "comma": "point"}


def decimal_marks(
    columns: Columns, separator: bytes | None, given: str | None, earlier: dict[str, str]
) -> dict[str, str]:
    proven, doubtful = {}, {}
    for name, column in columns.items():
        mark, example = decimal_evidence(pc.unique(spread(column, GLANCE)))
        if not mark:
            mark, example = decimal_evidence(pc.unique(spread(column, SAMPLE)))
        if mark:
            proven[name] = mark
        elif example:
            doubtful[name] = example
    marks = set(proven.values())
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


def day_orders(columns: Columns, given: bool | None, earlier: dict[str, bool]) -> dict[str, bool]:
    proven, doubtful = {}, {}
    for name, column in columns.items():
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


def sizes(table: pa.Table, marks: dict[str, str], given: str | None) -> dict[str, tuple]:
    """For each column of numbers: its decimal mark, and its least and greatest size but for 0."""
    found, shown = {}, [marks.get(name) for name in table.column_names]
    usual = given or max(_OTHER, key=shown.count)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_floating(column.type):
            values = np.abs(column.to_numpy())
            values = values[values > 0] if (values > 0).any() else np.ones(1)
            found[name] = (marks.get(name, usual), float(values.min()), float(values.max()))
    return found


def parse_as_trained(cells: pa.Array, mark: str, least: float, greatest: float) -> np.ndarray:
    """By training's mark, unless only the other gives a number, or one of training's size."""
    values = parse_numbers(cells, mark)

    def fits(numbers: np.ndarray) -> np.ndarray:
        return (np.abs(numbers) >= least / 10) & (np.abs(numbers) <= greatest * 10)

    doubtful = np.flatnonzero(~fits(values) & (values != 0))
    if len(doubtful) > cells.null_count:
        other = parse_numbers(cells.take(doubtful), _OTHER[mark])
        better = np.isnan(values[doubtful]) | fits(other)
        values[doubtful[better]] = other[better]
    return values


def contradictions(columns: Columns, hints: dict[str, dict]) -> list[Finding]:
    """Columns whose cells are written unlike training's, while some can be read either way."""
    findings = []
    for name, column in columns.items():
        cells = pc.unique(spread(column, SAMPLE)).drop_null()
        if name in hints["sizes"]:
            mark, *size = hints["sizes"][name]
            either = cells.filter(matches(cells, r"\D*[1-9]\d{0,2}[.,]\d{3}\D*"))
            if len(either):
                read = parse_as_trained(either, mark, *size)
                either = either.filter(read != parse_numbers(either, _OTHER[mark]))
            differs = len(either) and decimal_evidence(cells)[0] == _OTHER[mark]
            example, way = differs and either[0].as_py(), f"a decimal {mark}"
        else:
            (orders, example), dayfirst = day_order(cells), hints["dayfirst"][name]
            differs = bool(orders - {dayfirst})
            way = f"the {'day' if dayfirst else 'month'} first"
        message = f"{example!r} is read as in training, with {way}, but other cells differ."
        fix = "write the column as it was written in training"
        if differs and example:
            findings.append(Finding("written-differently", "data", "warning", name, message, fix))
    return findings
