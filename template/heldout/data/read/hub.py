"""Data sets of the Hugging Face Hub, and folders that `datasets` saved."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.storage import collect
from heldout.errors import UserError

_REVISION = r"@(?P<revision>[\w./-]+)"
_CONFIGURATION = r":(?P<configuration>[\w.-]+)"
HUB_ID = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@[\w./-]+|:[\w.-]+){0,2}")
EMBEDDED_ROWS = 256  # images that are taken out of an archive at a time


def is_dataset(path: Path) -> bool:
    """Whether `path` is a folder `datasets` saved, or a Hub id. Local paths must be absolute."""
    saved = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
    return saved or not path.is_absolute()


def read_dataset(source: str, memory_mb: float) -> pa.Table | dict[str, pa.Table]:
    """Read `OWNER/NAME[@REVISION][:CONFIGURATION]` or a folder, as a table or a table per split."""
    try:
        loaded = _load(source)
        if not isinstance(loaded, dict):
            return _table(loaded, memory_mb)
        return {split: _table(part, memory_mb) for split, part in loaded.items()}
    except UserError:
        raise
    except Exception as error:  # the Hub's client raises many kinds
        # "An error occurred while generating the dataset" has its reason in its cause.
        reasons = [str(each) or type(each).__name__ for each in (error, error.__cause__) if each]
        reason = " ".join(": ".join(reasons).split())  # later lines may list configurations
        raise UserError(
            f"{source!r} could not be read as a saved data set or a Hub id: {reason[:600]}\n"
            "  Check the path, or the id (OWNER/NAME[@REVISION][:CONFIGURATION]) and the network."
        ) from None


def _load(source: str) -> Any:
    import datasets

    if Path(source).is_absolute():
        return datasets.load_from_disk(source)
    revision, configuration = re.search(_REVISION, source), re.search(_CONFIGURATION, source)
    options = revision.groupdict() if revision else {}
    name = re.split("[@:]", source)[0]
    return datasets.load_dataset(name, configuration[1] if configuration else None, **options)


def _table(part: Any, memory_mb: float) -> pa.Table:
    import datasets

    table = name_classes(part.with_format("arrow")[:], part.features)
    for name, feature in part.features.items():
        if isinstance(feature, datasets.Image) and _lies_in_archive(table[name]):
            starts = range(0, len(table), EMBEDDED_ROWS)
            batches = (table[name].slice(start, EMBEDDED_ROWS).combine_chunks() for start in starts)
            pieces = (pa.table({name: feature.embed_storage(batch)}) for batch in batches)
            images = collect(pieces, memory_mb)[name]
            table = table.set_column(table.column_names.index(name), name, images)
    return table


def _lies_in_archive(images: pa.ChunkedArray) -> bool:
    """Whether `datasets` left any image zipped, under a path such as `zip://a.png::b.zip`."""
    zipped = pc.match_substring(pc.struct_field(images, "path"), "::")
    return bool(pc.any(pc.and_(zipped, pc.struct_field(images, "bytes").is_null())).as_py())


def name_classes(table: pa.Table, features: Any = None) -> pa.Table:
    """Replace class numbers with their names, which `datasets` keeps in its `features`.

    Without `features`, they are taken from the metadata of a Parquet file that it wrote.
    """
    if features is None:
        if b"huggingface" not in (table.schema.metadata or {}):
            return table
        import datasets

        features = datasets.Features.from_arrow_schema(table.schema)
    for name, feature in features.items():
        labels = getattr(getattr(feature, "feature", feature), "names", None)
        if not labels:
            continue
        column = table[name].combine_chunks()
        if hasattr(feature, "feature"):  # a list of classes
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
            values = _named(column.flatten(), labels).dictionary_decode()
            named = pa.ListArray.from_arrays(offsets, values, mask=column.is_null())
        else:
            named = _named(column, labels)
        table = table.set_column(table.column_names.index(name), name, named)
    return table


def _named(numbers: pa.Array, labels: list[str]) -> pa.DictionaryArray:
    codes = numbers.fill_null(-1).to_numpy().astype(np.int32)  # -1 stands for no label
    return pa.DictionaryArray.from_arrays(codes, labels, mask=codes < 0)
