"""Typed columns that are likely not what they seem: amounts held as text, codes for missing."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.columns import FEW
from heldout.data.read.numbers import matches
from heldout.data.read.storage import GLANCE, SAMPLE, spread
from heldout_callbacks.findings import Finding, Severity, listed


def suspect_columns(table: pa.Table, targets: list[str]) -> list[Finding]:
    findings, coded = [], dict[str, list[str]]()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_floating(column.type):
            for code in _codes(spread(column, SAMPLE).drop_null().to_numpy()):
                coded.setdefault(code, []).append(name)
        elif pa.types.is_string(column.type) and name not in targets and (cell := _amount(column)):
            message = f"cells such as {cell!r} are taken as categories, not as numbers."
            fix = "if they are amounts, write them as bare numbers in one unit"
            findings.append(Finding("numbers-as-text", "data", "warning", name, message, fix))
    for code, names in coded.items():
        message = f"{code} recurs far from the other values, and is likely a code for missing."
        fix = f"if it is, pass --data.missing={','.join(coded)}"
        severity: Severity = "warning" if set(names) & set(targets) else "note"
        findings.append(Finding("missing-code", "data", severity, listed(names), message, fix))
    return findings


def _amount(column: pa.ChunkedArray) -> str | None:
    """A cell such as `12.5 kg`, if most are like it."""
    distinct = pc.unique(spread(column, GLANCE)).drop_null()
    measured = distinct.filter(matches(distinct, r"[<>~]?-?\d+([.,]\d+ ?\D{0,8}| \D{1,8})"))
    return measured[0].as_py() if len(measured) > max(2 * FEW, len(distinct) / 2) else None


def _codes(cells: np.ndarray) -> list[str]:
    """An end of the range that recurs, stands apart, and is written as codes are: -200, 999."""
    values, counts = np.unique(cells, return_counts=True)
    if len(values) < 6:
        return []
    apart = np.diff(values)[[0, -1]] > values[-2] - values[1]
    apart[0] |= values[0] <= -9 and values[1] >= 0 and len(values) > FEW
    ends = [f"{value:.15g}" for value in values[[0, -1]][apart & (counts[[0, -1]] > 2)]]
    return [end for end in ends if re.fullmatch(r"-\d+|-?9+\.?9+", end)]
