"""Rows of a benchmark, or of a held-out split, whose text a model is trained on."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from heldout.config.data import DataSettings
from heldout.data.prepare import Prepared
from heldout.data.read.names import match
from heldout.data.read.rows import Rows
from heldout.data.read.sources import locate
from heldout.errors import UserError
from heldout.files import Place
from heldout.probes.overlap import Overlap, find_overlaps, is_repeat
from heldout_callbacks.findings import Finding, Severity, quoted

SHOWN_CHARACTERS = 100
# Any two samples of real text have a few whole rows in common, which is only worth a note.
WARNING_SHARE = 0.02


def overlaps(prepared: Prepared, rows: Rows, among: np.ndarray) -> list[Overlap] | None:
    """Find the `rows` whose input text overlaps that of a prepared row whose index is in `among`.

    Returns None if the inputs are not text. Responses and labels are not compared.
    """
    benchmark = prepared.encoder.texts(rows)
    return None if benchmark is None else _search(prepared, benchmark, among)


def split_findings(prepared: Prepared) -> list[Finding]:
    """How many validation and test rows overlap a training row."""
    texts = prepared.encoder.texts(prepared.rows)
    if texts is None:
        return []
    findings = []
    for split in ("val", "test"):
        index = prepared.index(split)
        found = _search(prepared, texts.take(index), prepared.index("train"))
        if not found:
            continue
        pairs = [(int(index[overlap.row]), overlap.training_row) for overlap in found]
        repeats = [pair for pair in pairs if is_repeat(*texts.take(list(pair)).to_pylist())]
        example = (repeats or pairs)[0]
        held, trained = prepared.rows.origin["row"].take(list(example)).to_pylist()
        message = (
            f"{len(found):,} of {len(index):,} {split} rows share half or more of their own "
            f"wording with a training row, and {len(repeats):,} of them repeat one whole. For "
            f"example, row {held} (from 0) is like row {trained}: {_shown(texts, example[1])!r}."
        )
        fix = "delete the repeats, or name a column that they have in common as data.group"
        severity: Severity = "warning"
        if len(repeats) <= WARNING_SHARE * len(index):
            severity, fix = "note", ""
        findings.append(Finding("overlapping-rows", "leakage", severity, split, message, fix))
    return findings


def against(prepared: Prepared, path: Place) -> tuple[list[dict[str, Any]], list[Finding]]:
    """Each row of a benchmark that overlaps a row of the source, and a finding that counts them.

    All of the source is searched, since its held-out rows choose the model or are trained on later.
    """
    texts = prepared.encoder.texts(prepared.rows)
    if texts is None:
        raise UserError(
            f"--against compares texts, and this recipe is for {prepared.settings.modality}.\n"
            "  Use it with the text or sft recipe."
        )
    columns = _benchmark(prepared, path)
    train = prepared.index("train")
    among = np.concatenate([train, np.setdiff1d(np.arange(len(texts)), train)])
    best: dict[int, dict[str, Any]] = {}
    for column in columns.values():
        for overlap in _search(prepared, column, among):
            if overlap.row not in best or overlap.share > best[overlap.row]["share"]:
                origin = prepared.rows.origin.slice(overlap.training_row, 1).to_pylist()[0]
                best[overlap.row] = asdict(overlap) | {
                    "training_row": origin["row"],
                    "source": origin["source"],
                    "text": _shown(column, overlap.row),
                    "training_text": _shown(texts, overlap.training_row),
                }
    size = len(next(iter(columns.values())))
    message = (
        f"{len(best):,} of its {size:,} rows overlap a row of the source. Their {quoted(columns)} "
        f"was compared with the source's {prepared.rows.features[0]!r}, word by word, so a "
        "paraphrase or a translation would not be found."
    )
    fix = "delete the matches from the source, or score those rows apart with `heldout evaluate`"
    where = Path(path).name
    finding = Finding("contamination", "leakage", "warning", where, message, fix)
    if not best:
        finding = replace(finding, severity="note", fix="")
    return [best[row] for row in sorted(best)], [finding]


def _search(prepared: Prepared, benchmark: pa.ChunkedArray, among: np.ndarray) -> list[Overlap]:
    texts: Any = prepared.encoder.texts(prepared.rows)
    found = find_overlaps(benchmark, texts.take(among))
    return [replace(each, training_row=int(among[each.training_row])) for each in found]


def _benchmark(prepared: Prepared, path: Place) -> dict[str, Any]:
    """A benchmark's inputs by column: as the source has them, or else every column of text."""
    encoder, name = prepared.encoder, prepared.rows.features[0]
    settings = DataSettings(modality=prepared.settings.modality, input=name)
    rows = encoder.read(locate(str(path), Path.cwd()), settings, every_row=True)
    if encoder.recognizes(rows.table, name):
        rows = encoder.arrange(rows, settings, new=True)
        column = match([name], rows.table.column_names)[name]
        return {name: encoder.texts(replace(rows, features=[column]))}
    kinds = (pa.string(), pa.large_string())
    names = [field.name for field in rows.table.schema if field.type in kinds]
    if not names:
        raise UserError(f"{path} has no column of text.\n  Give it one named {name!r}.")
    return {name: rows.table[name] for name in names}


def _shown(texts: pa.ChunkedArray, row: int) -> str:
    text = " ".join(str(texts[row].as_py()).split())
    if len(text) <= SHOWN_CHARACTERS:
        return text
    half = SHOWN_CHARACTERS // 2  # the start alone may be an instruction that all rows share
    return f"{text[:half]} … {text[-half:]}"
