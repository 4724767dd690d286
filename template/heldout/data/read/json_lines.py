"""JSON Lines, or one array of objects. A key may hold a number in one row and text in the next."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.json

from heldout.config.data import DataSettings
from heldout.data.read.frames import to_table
from heldout.data.read.storage import collect
from heldout.errors import UserError


def read_json_lines(path: Path, settings: DataSettings) -> pa.Table:
    try:
        try:
            reader = pyarrow.json.open_json(pa.input_stream(path))
            return collect(map(pa.table, reader), settings.memory_mb)
        except pa.ArrowInvalid:  # pyarrow streams only lines whose types never change
            text = io.TextIOWrapper(pa.input_stream(path), "utf-8-sig").read().strip()
        if text.startswith("["):
            return to_table(json.loads(text))
        lines = [line for line in text.split("\n") if line.strip()]
        return to_table(json.loads("[" + ",\n".join(lines) + "]"))
    except (ValueError, OSError, UserError) as error:
        reason = str(error).splitlines()[0][:300]
        raise UserError(
            f"{path} could not be read as JSON Lines: {reason}\n"
            "  Write one object a line, in UTF-8."
        ) from None
