"""JSON Lines, or one array of objects. A key may hold a number in one row and text in the next."""

import glob
from pathlib import Path

import pyarrow as pa

from heldout.config.data import DataSettings
from heldout.data.io.storage import collect
from heldout.errors import UserError

# Every row counts towards the types, and dates other than ISO's stay text: 01-02-24 is ambiguous.
_READ = """FROM read_json(
    ?, records=true, sample_size=-1, map_inference_threshold=-1, field_appearance_threshold=0,
    dateformat='%Y-%m-%d', timestampformat='%Y-%m-%dT%H:%M:%S'
)"""


def read_json_lines(path: Path, settings: DataSettings) -> pa.Table:
    import duckdb

    file = [glob.escape(str(path))]
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            described = connection.execute(f"DESCRIBE {_READ}", file).fetchall()
            columns = [
                f"#{place}->>'$'" if kind == "JSON" else f"#{place}"
                for place, (_, kind, *_) in enumerate(described, 1)
            ]
            result = connection.sql(f"SELECT {', '.join(columns)} {_READ}", params=file)
            reader = result.to_arrow_reader(2**14)
            table = collect(map(pa.table, reader), settings.memory_mb)
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        reason = str(error).splitlines()[0][:300]
        raise UserError(
            f"{path} could not be read as JSON Lines: {reason}\n"
            "  Write one object a line, in UTF-8."
        ) from None
    return table.rename_columns([name for name, *_ in described])
