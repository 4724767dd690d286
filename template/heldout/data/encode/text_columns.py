"""Which column of a table holds the text, in any script, and joining a pair of them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.columns import is_text
from heldout.data.read.names import match
from heldout.data.read.storage import spread
from heldout.data.schema.kinds import infer_kind
from heldout.errors import UserError

PAIR = "\x1f"  # between the halves of a pair
# Letters with no digit or @ attached. In scripts written without spaces, two letters count as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{1,2}"
_WORD = r"^\pP*\pL[\pL\pM'’-]*\pP*$"
MOST_CATEGORIES = 20
SAMPLED_CELLS, SAMPLED_CHARACTERS = 500, 2000
WORDY, PHRASE, SENTENCE = 0.8, 2, 4  # mean numbers of words in a cell
QUOTED_SHARE = 0.25  # a short column belongs to the text if this many of its cells occur in it


def text_column(table: pa.Table, candidates: list[str]) -> str:
    """The one column of free text. Ids, dates and categories are used only as a last resort."""
    strings = [name for name in candidates if is_text(table[name].type)]
    if not strings:
        raise UserError(f"found no text in: {', '.join(candidates)}.\n  Is the target right?")
    cells = {
        name: spread(table[name], SAMPLED_CELLS).cast(pa.string()).fill_null("") for name in strings
    }
    untyped = [name for name in strings if infer_kind(table[name]) == "category"]
    words = {name: _words(cells[name]) for name in untyped}
    wordy = [name for name in words if words[name] >= WORDY]
    found = wordy or list(words) or strings
    main = max(found, key=lambda name: words.get(name, 0) * len(pc.unique(cells[name])))
    if len(wordy) > 1 and words[main] >= PHRASE:
        texts = cells[main]
        found = [n for n in wordy if n == main or _is_free(cells[n], words[n], texts)]
    if len(found) > 1:
        raise UserError(
            f"several columns hold text: {', '.join(found)}.\n"
            f"  Choose one with --data.input={main}, or use them together with "
            f"--data.input={','.join(found)}"
        )
    return found[0]


def with_pair(table: pa.Table, name: str) -> pa.Table:
    """The table, with a column `first,second` of both texts if `name` is such a list."""
    wanted = [part.strip() for part in name.split(",")]
    found = match(wanted, table.column_names)
    if match([name], table.column_names) or len(found) < len(wanted):
        return table
    parts = [table[found[part]].cast(pa.string()).fill_null("") for part in wanted]
    rest = pc.binary_join_element_wise(*parts[1:], " ")
    return table.append_column(name, pc.binary_join_element_wise(parts[0], rest, PAIR))


def _words(cells: pa.ChunkedArray) -> float:
    """The mean number of words in the cells that are filled."""
    openings = pc.utf8_slice_codeunits(cells, 0, SAMPLED_CHARACTERS)
    spaced = pc.replace_substring_regex(openings, _UNSPACED, " w ")
    pieces = pc.list_flatten(pc.utf8_split_whitespace(spaced))
    count = pc.sum(pc.match_substring_regex(pieces, _WORD)).as_py() or 0
    return count / max(1, pc.sum(pc.not_equal(cells, "")).as_py() or 0)


def _is_free(cells: pa.ChunkedArray, words: float, texts: pa.ChunkedArray) -> bool:
    """Whether a column is free text and no category: long, varied, or quoted from the `texts`."""
    values, others = (pc.utf8_lower(column).to_pylist() for column in (cells, texts))
    if words >= SENTENCE or len(set(values)) > min(MOST_CATEGORIES, len(values) / 2):
        return True
    pairs = zip(values, others, strict=True)
    quoted = [bool(re.search(rf"\b{re.escape(value)}\b", text)) for value, text in pairs if value]
    return bool(np.mean(quoted) > QUOTED_SHARE)
