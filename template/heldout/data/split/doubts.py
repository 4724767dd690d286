"""Whether rows that could not be matched may still be the old ones, edited."""

from enum import IntEnum

import numpy as np

from heldout.data.read.names import match as match_names
from heldout.data.split.columns import MOSTLY, ColumnPair, contained
from heldout.data.split.matching import RowMatch, agreement
from heldout.data.split.record import TEST
from heldout.data.split.unchanged import CONVINCING, Key, evidence, key_hashes, occur_in

MOST_GUESSED = 0.1  # of the rows, which may join a later split without a question


class Doubt(IntEnum):
    """How strongly the tables suggest that unmatched rows are old ones."""

    NONE = 0  # they are other rows
    FAINT = 1  # nothing rules it out, and nothing suggests it
    SOME = 2  # the tables have the same shape or file name, or nothing proves the rows others
    STRONG = 3  # the tables are plainly related


def is_mostly_guessed(match: RowMatch) -> bool:
    """Whether too many rows could each be several old ones to put them all in the latest split."""
    return bool(match.guessed.sum() > MOST_GUESSED * min(len(match.old), len(match.new)))


def doubt_about(match: RowMatch, gone: np.ndarray, fresh: np.ndarray, same_file: bool) -> Doubt:
    """Whether the old rows that are `gone` may be `fresh` ones, or were taken for other rows."""
    if match.by_id or not len(gone):
        return Doubt.NONE
    if not len(fresh):
        is_unsure = not match.by_position and _may_hide_test_rows(match, gone, fresh)
        return Doubt.SOME if is_unsure else Doubt.NONE
    old, new, target = match.old.cells, match.new.cells, match.column("target")
    same_labels = len(old) == len(new) and target is not None and contained(*target.hashes) == 1
    if match.new.signatures is not None and same_file and same_labels:
        return Doubt.STRONG  # every picture or text was changed where it lay
    if _are_other_rows(match, gone, fresh):
        return Doubt.SOME if _may_hide_test_rows(match, gone, fresh) else Doubt.NONE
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
    # Where rewritten columns are the rule, the few that differ a little may have been edited too.
    intact = [pair for pair in kept if pair.kept == 1]
    if not match.is_related and len(kept) - len(intact) < rewritten:
        kept = intact
    if not kept:
        return False
    old_keys, new_keys = key_hashes(kept)
    return contained(old_keys[gone], new_keys[fresh]) < (0.5 if rewritten else MOSTLY)


def _may_hide_test_rows(match: RowMatch, gone: np.ndarray, fresh: np.ndarray) -> bool:
    """Whether, in related tables, a test row that is gone may be a row outside the test set.

    Only a column that is equal in every pair of rows can prove that two rows differ. A row that
    found no partner must differ from every gone row in two such columns, since the edits of a
    column may be just what kept its rows from being paired.
    """
    lost = gone[match.splits[gone] == TEST]
    by_appearance = match.old.signatures is not None and match.new.signatures is not None
    if not len(lost) or not match.is_related or by_appearance:
        return False
    old_rows, new_rows = match.pairs()
    agreements = {pair: agreement(pair, old_rows, new_rows) for pair in match.columns}
    unedited = [pair for pair, share in agreements.items() if share == 1]
    if not unedited:
        return True
    old, new = key_hashes(unedited)
    paired = new_rows[match.splits[old_rows] != TEST]
    may_be_mispaired = occur_in(np.sort(old[lost]), new[paired]).any()
    may_be_missed = len(fresh) > 0 and any(
        occur_in(np.sort((old - pair.hashes[0])[gone]), (new - pair.hashes[1])[fresh]).any()
        for pair in unedited
    )
    if not (may_be_mispaired or may_be_missed):
        return False
    mostly_equal = [pair for pair, share in agreements.items() if share > 0.5]
    return _shares_rows_beyond_chance(match, mostly_equal)


def _shares_rows_beyond_chance(match: RowMatch, columns: Key) -> bool:
    """Whether more of the shorter table's rows were paired than a fresh sample's would be."""
    old, new = key_hashes(columns)
    shorter, longer = (new, old) if len(new) <= len(old) else (old, new)
    _, kind, counts = np.unique(longer, return_inverse=True, return_counts=True)
    is_paired = np.arange(len(shorter)) < (match.found >= 0).sum()
    return evidence(is_paired, counts[kind] > 1) >= CONVINCING
