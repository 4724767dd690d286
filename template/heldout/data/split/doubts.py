"""Whether rows that could not be matched may still be the old ones, edited."""

from enum import IntEnum

import numpy as np

from heldout.data.read.names import match as match_names
from heldout.data.split.columns import MOSTLY, ColumnPair, contained
from heldout.data.split.matching import RowMatch, agreement
from heldout.data.split.unchanged import CONVINCING, evidence, key_hashes, occur_in

MOST_GUESSED = 0.1  # of the rows, which may join a later split without a question


class Doubt(IntEnum):
    """How strongly the tables suggest that unmatched rows are old ones."""

    NONE = 0  # they are other rows
    FAINT = 1  # nothing rules it out, and nothing suggests it
    SOME = 2  # the tables have the same shape or file name, or the rows differ in one cell
    STRONG = 3  # the tables are plainly related


def is_mostly_guessed(match: RowMatch) -> bool:
    """Whether too many rows could each be several old ones to put them all in the latest split."""
    return bool(match.guessed.sum() > MOST_GUESSED * min(len(match.old), len(match.new)))


def doubt_about(match: RowMatch, gone: np.ndarray, fresh: np.ndarray, same_file: bool) -> Doubt:
    """Whether the `fresh` rows of the new version may be the old one's rows that are `gone`."""
    if match.by_id or not (len(gone) and len(fresh)):
        return Doubt.NONE
    old, new, target = match.old.cells, match.new.cells, match.column("target")
    same_labels = len(old) == len(new) and target is not None and contained(*target.hashes) == 1
    if match.new.signatures is not None and same_file and same_labels:
        return Doubt.STRONG  # every picture or text was changed where it lay
    if _are_other_rows(match, gone, fresh):
        return Doubt.SOME if _may_be_corrected(match, gone, fresh) else Doubt.NONE
    shared = match_names(old.column_names, new.column_names).keys() - {target and target.old.name}
    most_names = len(shared) >= max(1, (min(old.num_columns, new.num_columns) - 1) / 2)
    if most_names or same_labels or match.is_related:
        return Doubt.STRONG
    if target is None or target.is_rewritten:
        return Doubt.SOME if same_file else Doubt.NONE
    lengths = sorted([len(old), len(new)])
    alike = abs(old.num_columns - new.num_columns) <= 1 or lengths[0] > MOSTLY * lengths[1]
    return Doubt.SOME if same_file or alike else Doubt.FAINT


def _are_other_rows(match: RowMatch, gone: np.ndarray, fresh: np.ndarray) -> bool:
    """Whether the columns that kept their units and codes rule most of the rows out."""
    if any(pair.has_moved_on for pair in match.columns):
        return True
    kept: list[ColumnPair] = []
    redrawn, rewritten = 0, 0
    old_rows, new_rows = match.pairs()
    for pair in match.columns:
        if pair.old.is_counter and pair.new.is_counter:
            continue
        if match.is_related:
            differs = agreement(pair, old_rows, new_rows) < 0.5
        else:  # a column that was paired by a few of its values may be another altogether
            differs = pair.is_renamed and pair.kept <= MOSTLY
            if pair.is_renamed and not differs and pair is not match.column("target"):
                continue  # so may one of several with the same values, such as 0 and 1
        if differs or pair.is_rewritten:
            rewritten += 1
        elif pair.kept < 0.5 or contained(pair.hashes[0][gone], pair.hashes[1][fresh]) < 0.5:
            redrawn += 1
        else:
            kept.append(pair)
    # A slight change of units can pass for new values, so that must be the rule among the columns.
    if redrawn and redrawn >= rewritten:
        return True
    if not kept:
        return False
    old_keys, new_keys = key_hashes(kept)
    return contained(old_keys[gone], new_keys[fresh]) < (0.5 if rewritten else MOSTLY)


def _may_be_corrected(match: RowMatch, gone: np.ndarray, fresh: np.ndarray) -> bool:
    """Whether, among rows that are plainly related, a new one is a gone one but for one cell."""
    if not match.is_related:
        return False
    columns = [pair for pair in match.columns if agreement(pair, *match.pairs()) > 0.5]
    if len(columns) < 2:
        return False
    old, new = key_hashes(columns)
    _, kind, counts = np.unique(old, return_inverse=True, return_counts=True)
    if evidence(match.found >= 0, counts[kind] > 1) < CONVINCING:
        return False  # any sample of such rows would match as often
    return any(
        occur_in(np.sort((old - pair.hashes[0])[gone]), (new - pair.hashes[1])[fresh]).any()
        for pair in columns
    )
