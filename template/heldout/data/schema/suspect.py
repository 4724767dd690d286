"""Typed columns that may not be what they seem: amounts held as text, and codes for missing."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.columns import filled_sample
from heldout.data.read.names import target_columns
from heldout.data.read.numbers import matches
from heldout.data.read.storage import SAMPLE, spread
from heldout.data.schema.columns import Columns
from heldout.data.schema.corrections import flag, stated
from heldout.data.schema.kinds import FEW
from heldout_callbacks.findings import Finding, Severity, listed

# `12.5 kg`, `USD 40`, `<0.1` and `5 ft 11 in`, but not the codes `12A`, `E11.9` and `0123`.
_PREFIX = r"([<>~≈≤≥]=? ?|\p{Sc} ?|[A-Z]{3} |Rs\.? ?)?"
_FIGURE = r"[-+]?(0|[1-9][\d,]*)(\.\d+)?"
_UNIT = r"( [^\d\s-][^\d]{0,11}|[\p{Ll}KMB°%'\"+][^\d]{0,11}|[A-Z][A-Za-z][^\d]{0,10})"
_AMOUNT = rf"{_PREFIX}{_FIGURE}({_UNIT}({_FIGURE}{_UNIT}?)?)?"
FEWEST_FOR_CODES = 6  # with fewer distinct values, none can be said to stand apart
RECURS = 3  # a code occurs at least this often


def suspect_columns(typed: pa.Table, columns: Columns, settings: DataSettings) -> list[Finding]:
    """Findings on the features and targets. What the user has stated is not doubted."""
    targets, findings = target_columns(settings), []
    coded: dict[str, list[str]] = {}
    for name, column in columns.items():
        # Amounts such as 12.53kg may never repeat, and then look like an id.
        may_be_amounts = column.role in ("feature", "row id") and not stated(name, settings).kind
        if column.kind == "number" and column.role in ("feature", "time", "target"):
            for code in _codes(spread(typed[name], SAMPLE).drop_null().to_numpy()):
                coded.setdefault(code, []).append(name)
        elif column.kind in ("category", "text") and may_be_amounts:
            findings += _amounts(name, pc.unique(filled_sample(typed[name])), settings)
    for name in targets:
        if "na-missing" in columns[name].format and name not in settings.columns:
            message = (
                "`NA` and the like are taken as missing, as they are among the file's numbers."
            )
            fix = f"if they are labels, pass {flag(name, 'na-label', settings)}"
            findings.append(Finding("na-target", "data", "note", name, message, fix))
    for code, names in coded.items():
        message = f"{code} recurs far from the other values, and is likely a code for missing."
        fix = f"if it is, pass --data.missing={','.join([*settings.missing, *coded])}"
        severity: Severity = "warning" if set(names) & set(targets) else "note"
        findings.append(Finding("missing-code", "data", severity, listed(names), message, fix))
    return findings


def _amounts(name: str, distinct: pa.Array, settings: DataSettings) -> list[Finding]:
    """A warning if most of a column's many categories are numbers, with or without a unit."""
    amounts = distinct.filter(matches(distinct, _AMOUNT)).to_pylist()
    if len(amounts) <= max(FEW, len(distinct) / 2):
        return []
    # Addresses begin with a number too, but end in many ways. Postcodes have one width.
    units = {re.sub(r"[-+]?\d[\d,.]*| ", "", cell) for cell in amounts}
    widths = pc.utf8_length(distinct.filter(matches(distinct, r"\d+")))
    is_padded = matches(distinct, r"0\d+").true_count
    if len(units) > FEW or (is_padded and len(pc.unique(widths)) == 1):
        return []
    message = f"cells such as {amounts[0]!r} are taken as categories, not as numbers."
    mend = "write them as bare numbers in one unit"
    if units == {""}:
        mend = f"pass {flag(name, 'number', settings)}"
    fix = f"if they are amounts, {mend}; if not, pass {flag(name, 'category', settings)}"
    return [Finding("numbers-as-text", "data", "warning", name, message, fix)]


def _codes(cells: np.ndarray) -> list[str]:
    """The ends of the range that recur, stand apart, and are written as codes are: -200, 999."""
    values, counts = np.unique(cells, return_counts=True)
    if len(values) < FEWEST_FOR_CODES:
        return []
    apart = np.diff(values)[[0, -1]] > values[-2] - values[1]
    apart[0] |= values[0] <= -9 and values[1] >= 0 and len(values) > FEW
    ends = [f"{value:.15g}" for value in values[[0, -1]][apart & (counts[[0, -1]] >= RECURS)]]
    return [end for end in ends if re.fullmatch(r"-\d+|-?9+\.?9+", end)]
