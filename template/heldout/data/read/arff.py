"""ARFF, the format of Weka and OpenML: declared columns, then comma-separated rows."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from heldout.config.data import DataSettings
from heldout.data.read.delimited import as_tables, not_text, text_lines
from heldout.data.read.storage import collect
from heldout.errors import UserError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"(?i)@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S+)")
_CELL = re.compile(rf"(?:^|[,\t])\s*({_QUOTED}|[^,\t]*)")
_NUMERIC_TYPES = ("numeric", "real", "integer")


def read_arff(path: Path, name: str, settings: DataSettings) -> pa.Table:
    """Numeric attributes as numbers, nominal ones as categories, and the others as text."""
    numbered = enumerate(text_lines(path, settings.encoding), 1)
    lines = ((n, line.strip()) for n, line in numbered if line.strip()[:1] not in ("", "%"))
    try:
        attributes = _attributes(lines, name)
        schema = pa.schema([(column, pa.string()) for column, _ in attributes])
        pieces = [schema.empty_table(), *as_tables(_rows(lines, len(schema), name), schema)]
    except (UnicodeError, LookupError):
        raise not_text(path, name, settings.encoding) from None
    table = collect(pieces, settings.memory_mb)
    columns = [_typed(table[place], kind) for place, (_, kind) in enumerate(attributes)]
    return pa.table(columns, schema.names)


def _attributes(lines: Iterator[tuple[int, str]], name: str) -> list[tuple[str, str]]:
    """Each column's name and type. This takes the lines up to `@data`."""
    attributes: list[tuple[str, str]] = []
    for _, line in lines:
        if line.casefold().startswith("@data") and attributes:
            return attributes
        declared = _ATTRIBUTE.match(line)
        if declared:
            attributes.append((_unquoted(declared[1]), declared[2].casefold()))
    raise UserError(f"{name} lacks the @attribute and @data lines of ARFF.\n  Export it again.")


def _rows(lines: Iterator[tuple[int, str]], width: int, name: str) -> Iterator[list[str | None]]:
    for number, line in lines:
        cells = [cell.strip() for cell in _CELL.findall(line)]
        if line.startswith("{") or len(cells) != width:
            raise UserError(
                f"line {number:,} of {name} does not have one value for each of its {width} "
                f"attributes: {line[:60]!r}\n  Sparse and relational ARFF are not read. Save the "
                "table as CSV."
            )
        yield [None if cell == "?" else _unquoted(cell) for cell in cells]


def _unquoted(text: str) -> str:
    return re.sub(r"\\(['\"\\%])", r"\1", text[1:-1]) if re.fullmatch(_QUOTED, text) else text


def _typed(cells: pa.ChunkedArray, kind: str) -> pa.ChunkedArray:
    if kind.startswith("{"):
        return cells.dictionary_encode()
    try:
        return cells.cast(pa.float64()) if kind in _NUMERIC_TYPES else cells
    except pa.ArrowInvalid:  # the schema will name the cells that are no numbers
        return cells
