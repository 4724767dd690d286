"""Typed columns that may not be what they seem: amounts held as text, and codes for missing."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.columns import filled_sample
from heldout.data.read.names import plain, target_columns
from heldout.data.read.numbers import matches
from heldout.data.read.storage import SAMPLE, spread
from heldout.data.schema.columns import WITH_UNITS, Column
from heldout.data.schema.corrections import corrections, flag
from heldout.data.schema.kinds import FEW
from heldout_callbacks.findings import Finding, Severity, listed

# `12.5 kg`, `USD 40`, `<0.1` and `5 ft 11 in`, but not the codes `12A`, `E11.9` and `0123`.
_PREFIX = r"([<>~≈≤≥]=? ?|\p{Sc} ?|[A-Z]{3} |Rs\.? ?)?"
_FIGURE = r"[-+]?(0|[1-9][\d,]*)(\.\d+)?"
_UNIT = r"( [^\d\s-][^\d]{0,11}|[\p{Ll}KMB°%'\"+][^\d]{0,11}|[A-Z][A-Za-z][^\d]{0,10})"
_AMOUNT = rf"{_PREFIX}{_FIGURE}({_UNIT}({_FIGURE}{_UNIT}?)?)?"
FEWEST_FOR_CODES = 6  # distinct values, among which one can be said to stand apart
RECURS = 3  # a code occurs at least this often


def suspect_columns(
    typed: pa.Table, columns: dict[str, Column], settings: DataSettings
) -> list[Finding]:
    """Findings on the features and targets in `typed`. What the user has stated is not doubted."""
    targets, findings = target_columns(settings), []
    stated = {name for name, correction in corrections(settings).items() if correction.kind}
    coded: dict[str, list[str]] = {}
    for name in typed.column_names:
        kind = columns[name].kind
        if kind == "number":
            for code in _codes(spread(typed[name], SAMPLE).drop_null().to_numpy()):
                coded.setdefault(code, []).append(name)
        elif kind in ("category", "text") and name not in (*targets, *stated):
            distinct = pc.unique(filled_sample(typed[name]))
            findings += _amounts(name, distinct, settings)
            findings += _lookalikes(name, distinct) if kind == "category" else []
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


def amounts_in(distinct: pa.Array) -> tuple[list[str], set[str]]:
    """The values that are numbers with or without a unit, and those units, if that is most of them.

    Addresses begin with a number too, but have too many different endings.
    """
    amounts = distinct.filter(matches(distinct, _AMOUNT)).to_pylist()
    if len(amounts) <= max(FEW, len(distinct) / 2):
        return [], set()
    units = {re.sub(r"[-+]?\d[\d,.]*", "#", cell).replace(" ", "") for cell in amounts}
    return (amounts, units) if len(units) <= FEW else ([], set())


def _amounts(name: str, distinct: pa.Array, settings: DataSettings) -> list[Finding]:
    amounts, units = amounts_in(distinct)
    if not amounts:
        return []
    padded = distinct.filter(matches(distinct, r"0\d+")).to_pylist()
    if padded and len({len(cell) for cell in [*padded, *amounts] if cell.isdigit()}) == 1:
        return []  # codes of one width, such as postcodes
    message = f"cells such as {amounts[0]!r} are taken as categories, not as numbers."
    if units == {"#"}:
        fix = f"if they are amounts, pass {flag(name, 'number', settings)}"
    elif len(units - {"#"}) == 1 and all(unit.count("#") == 1 for unit in units):
        fix = f"if they are amounts in one unit, pass {flag(name, WITH_UNITS, settings)}"
    else:
        fix = "if they are amounts, write them as bare numbers in one unit"
    fix += f"; if not, pass {flag(name, 'category', settings)}"
    return [Finding("numbers-as-text", "data", "warning", name, message, fix)]


def _lookalikes(name: str, distinct: pa.Array) -> list[Finding]:
    """`OSLO` beside `Oslo` is likely a slip. `A` beside `a` may well be meant."""
    values = [value for value in distinct.to_pylist() if len(value) > 2]
    repeated = [key for key, count in Counter(map(plain, values)).items() if count > 1]
    if not repeated:
        return []
    first, second, *_ = (value for value in values if plain(value) == repeated[0])
    message = f"{first!r} and {second!r} are taken as two categories."
    fix = "if they are one, write them alike"
    return [Finding("lookalike-categories", "data", "note", name, message, fix)]


def _codes(cells: np.ndarray) -> list[str]:
    """The ends of the range that recur, stand apart, and are written as codes are: -200, 999."""
    values, counts = np.unique(cells, return_counts=True)
    if len(values) < FEWEST_FOR_CODES:
        return []
    apart = np.diff(values)[[0, -1]] > values[-2] - values[1]
    apart[0] |= values[0] <= -9 and values[1] >= 0 and len(values) > FEW
    ends = [f"{value:.15g}" for value in values[[0, -1]][apart & (counts[[0, -1]] >= RECURS)]]
    return [end for end in ends if re.fullmatch(r"-\d+|-?9+\.?9+", end)]
