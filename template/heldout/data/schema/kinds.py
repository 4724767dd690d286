"""What a column holds, judged from its cells."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.columns import clean, filled_sample, is_list, is_text
from heldout.data.read.dates import DATE, parse_dates
from heldout.data.read.durations import parse_durations
from heldout.data.read.numbers import is_placeholder, matches, parse_numbers, plain_numbers
from heldout.data.read.storage import GLANCE, SAMPLE, spread
from heldout.data.read.targets import FEW_CLASSES
from heldout.data.schema.columns import Kind

FEW = 10  # up to this many distinct numbers may be categories, as in 0, 1, 2, "3+"
FITTING_SHARE = 2 / 3  # if this share of many distinct values parse, the rest are taken as typos
STRAY_SHARE = 0.01  # beside few distinct numbers, words in more of the cells make categories
DAY_MS = 86_400_000
# Chinese, Japanese and Thai have no spaces, so each of their characters counts as a word.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
SENTENCE_SHARE = 0.3  # in a text column, over this share of the distinct cells have several words
UNCOVERED_SHARE = 0.1  # and at least this share of the cells are not among its recurring values
MAX_CATEGORIES = 1024  # the most that are told apart in one column


def infer_kind(column: pa.ChunkedArray, codes: bool = True) -> Kind:
    """Guess a column's kind. `text` and `labels` come back as `category`, and are found later.

    With `codes`, digits with a leading zero are a category, so that 007 is not 7.
    """
    if not is_text(column.type):
        return _stored_kind(column)
    glance = plain_numbers(spread(column, GLANCE).drop_null())
    if glance is not None and len(np.unique(glance[np.isfinite(glance)].round(9) % 1)) > FEW:
        return "number"  # many different fractions
    cells = filled_sample(column)
    distinct = pc.unique(cells)
    distinct = distinct.filter(pc.invert(is_placeholder(distinct)))
    if not len(distinct):
        return "number"
    if matches(distinct, "(?i:true|false)").false_count == 0:
        return "boolean"
    padded = codes and matches(distinct, r"0\d+").true_count
    if padded and not matches(distinct, r"[-+]?\d*[.,]\d+").true_count:
        return "category"
    if _holds_durations(distinct, cells):
        return "duration"
    numeric = ~np.isnan(parse_numbers(distinct, "point"))
    if not numeric.all():
        numeric |= ~np.isnan(parse_numbers(distinct, "comma"))
    if _mostly(numeric, distinct, cells):
        return "number"
    return "date" if _holds_dates(distinct, cells) else "category"


def target_kind(column: pa.ChunkedArray) -> Kind:
    """The kind of a single target: a quantity, a list that is left verbatim, or a category."""
    kind = infer_kind(column)
    if kind in ("number", "duration") and is_text(column.type):
        # Beside a handful of numbers, even one word is a label. So are 09:00, 10% and 2 days.
        distinct = pc.unique(clean(pc.unique(column))).drop_null()
        if len(distinct) <= FEW_CLASSES:
            words = pc.match_substring_regex(distinct, r"^\pL[\pL ]*$|\d[:%]")
            if kind == "duration" or pc.and_not(words, is_placeholder(distinct)).true_count:
                return "category"
    if kind == "date" and pa.types.is_integer(column.type):
        return "number"
    return kind if kind in ("number", "duration", "verbatim") else "category"


def holds_tags(column: pa.ChunkedArray) -> bool:
    """Whether a column holds lists of words or whole numbers, which can be read as text."""
    if not is_list(column.type):
        return False
    item = column.type.value_type
    return is_text(item) or pa.types.is_integer(item) or pa.types.is_null(item)


def holds_epoch_days(column: pa.ChunkedArray) -> bool:
    """Whether whole numbers are all midnights in milliseconds since 1970, as in pandas' JSON."""
    if not pa.types.is_int64(column.type):
        return False
    values = np.unique(spread(column, GLANCE).drop_null().to_numpy())
    return len(values) > FEW and not (values % DAY_MS).any()


def holds_sentences(column: pa.ChunkedArray) -> bool:
    """Whether many of these typed cells have several words, and do not recur as categories do."""
    sample = spread(column, SAMPLE)
    cells = pc.unique(sample).drop_null()
    if len(cells) < UNCOVERED_SHARE * len(sample) / 2:  # which spares counting a long column
        return False
    several = pc.match_substring_regex(cells, rf"\pL\W*[\s,;|]\W*\pL|[{UNSPACED}]{{2}}")
    if several.true_count <= SENTENCE_SHARE * len(cells):
        return False
    counts = np.sort(pc.value_counts(column).field("counts").to_numpy())[-MAX_CATEGORIES:]
    return counts[counts > 1].sum() <= (1 - UNCOVERED_SHARE) * len(column)


def _stored_kind(column: pa.ChunkedArray) -> Kind:
    """The kind of a column that a typed format, such as Parquet, gave a type other than text."""
    types, stored = pa.types, column.type
    binary = types.is_binary(stored) or types.is_large_binary(stored)
    opaque = types.is_fixed_size_binary(stored) or isinstance(stored, pa.BaseExtensionType)
    if types.is_nested(stored) or binary or opaque:
        return "verbatim"
    if types.is_boolean(stored):
        return "boolean"
    if types.is_timestamp(stored) or types.is_date(stored):
        return "date"
    if types.is_temporal(stored):
        return "duration"
    if types.is_dictionary(stored):
        return "category"
    return "date" if holds_epoch_days(column) else "number"


def _holds_durations(distinct: pa.Array, cells: pa.Array) -> bool:
    # 5m, 30s and 3d alone may as well be metres, an age group and a code.
    telling = pc.match_substring_regex(distinct, r"(?i)\d(:\d| ?[hw]| ?[dms][a-z]|[dm] ?\d)|^PT?\d")
    if not telling.true_count:
        return False
    fits = ~np.isnan(parse_durations(distinct))
    is_told = (fits & telling.to_numpy(zero_copy_only=False)).any()
    return bool(is_told) and _mostly(fits, distinct, cells)


def _holds_dates(distinct: pa.Array, cells: pa.Array) -> bool:
    if not _mostly(matches(distinct, DATE).to_numpy(zero_copy_only=False), distinct, cells):
        return False
    some = distinct[:GLANCE]  # 18.00.00 and 1.20.15 look like dates, and are none
    either = pc.coalesce(parse_dates(some, "day"), parse_dates(some, "month"))
    return either.null_count <= max(1, len(some) / 2)


def _mostly(fits: np.ndarray, distinct: pa.Array, cells: pa.Array) -> bool:
    """Whether so many `distinct` values parse (`fits`) that the rest are typos, not categories."""
    if fits.all() or not fits.any():
        return bool(fits.all())
    if fits.sum() > FEW:
        return bool(fits.mean() >= FITTING_SHARE)
    strays = pc.sum(pc.is_in(cells, distinct.filter(~fits))).as_py()
    return bool(fits.sum() > 1 and strays <= max(1, STRAY_SHARE * len(cells)))
