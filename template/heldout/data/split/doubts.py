"""Whether rows that could not be matched may still be the old ones, edited.

Only columns that show no sign of an edit can tell rows apart. They are compared first over the
unmatched rows as a whole, and then row by row. `gone` holds the indices of the unmatched old rows,
and `fresh` those of the unmatched new rows.
"""

from enum import IntEnum

import numpy as np

from heldout.data.read.names import match as match_names
from heldout.data.split.columns import MOSTLY, contained
from heldout.data.split.key_search import CONVINCING, Key, evidence, key_hashes
from heldout.data.split.matching import RowMatch
from heldout.data.split.record import TEST

TOO_ALIKE = 0.001  # the p-value below which counts agree too well to come from two samples


class Doubt(IntEnum):
    """How strongly the tables suggest that unmatched rows are old ones."""

    NONE = 0  # they are other rows
    FAINT = 1  # nothing rules it out, and nothing suggests it
    SOME = 2  # the tables have the same shape or file name, or share more rows than by chance
    STRONG = 3  # the tables are plainly related


def doubt_as_a_whole(
    match: RowMatch, gone: np.ndarray, fresh: np.ndarray, same_file: bool
) -> Doubt:
    """Whether the `fresh` rows may be the `gone` ones, after an edit of whole columns."""
    if match.by_id or not (len(gone) and len(fresh)):
        return Doubt.NONE
    old, new, target = match.old.cells, match.new.cells, match.column("target")
    same_labels = len(old) == len(new) and target is not None and target.kept == 1
    if match.new.signatures is not None and same_file and same_labels:
        return Doubt.STRONG  # every picture or text was edited in place
    if any(pair.has_moved_on for pair in match.columns):
        return Doubt.NONE
    witnesses = _without_sign_of_edit(match)
    if witnesses:
        old_keys, new_keys = key_hashes(witnesses)
        if contained(old_keys[gone], new_keys[fresh]) < MOSTLY:
            return Doubt.NONE

    shared = match_names(old.column_names, new.column_names).keys() - {target and target.old.name}
    most_names = len(shared) >= max(1, (min(old.num_columns, new.num_columns) - 1) / 2)
    if most_names or same_labels or match.is_related:
        return Doubt.STRONG
    if target is None or target.is_rewritten:
        return Doubt.SOME if same_file else Doubt.NONE
    lengths = sorted([len(old), len(new)])
    alike = abs(old.num_columns - new.num_columns) <= 1 or lengths[0] > MOSTLY * lengths[1]
    return Doubt.SOME if same_file or alike else Doubt.FAINT


def _without_sign_of_edit(match: RowMatch) -> Key:
    """The columns in which an old row would still have its old cell."""
    columns = [pair for pair in match.columns if not pair.is_counter]
    if match.is_related:
        return [pair for pair in columns if not pair.is_rewritten and match.agreement(pair) >= 0.5]
    # A column that was paired by its values alone may be another altogether.
    named = [pair for pair in columns if not pair.is_renamed or pair is match.column("target")]
    comparable = [pair for pair in named if not pair.is_rewritten]
    edited = len(named) - len(comparable)
    edited += sum(pair.kept <= MOSTLY for pair in columns if pair not in named)
    # A column with many new values may have been slightly edited. Distrust such columns if the
    # clearly edited columns outnumber the comparable ones that have any new values.
    if sum(pair.kept < 1 for pair in comparable) < edited:
        comparable = [pair for pair in comparable if pair.kept > MOSTLY]
    if edited:
        comparable = [pair for pair in comparable if not pair.has_merged_values]
    return comparable


def doubt_of_single_rows(match: RowMatch, gone: np.ndarray, fresh: np.ndarray) -> Doubt:
    """Whether, in related tables, an edit of a few cells may have taken a row out of the test set.

    Only a column that is equal in every pair of rows can prove that two rows differ. A row that
    found no partner must differ from every gone row in two such columns, since the edits of a
    column may be just what kept its rows from being paired.
    """
    by_appearance = match.old.signatures is not None and match.new.signatures is not None
    is_settled = match.by_id or by_appearance or (match.by_position and not len(fresh))
    if is_settled or not len(gone) or not match.is_related:
        return Doubt.NONE
    is_test = match.splits == TEST
    lost, others = gone[is_test[gone]], gone[~is_test[gone]]
    agreements = {pair: match.agreement(pair) for pair in match.columns}
    unedited = [pair for pair, share in agreements.items() if share == 1]
    if not unedited:
        return Doubt.SOME if len(lost) else Doubt.NONE
    old, new = key_hashes(unedited)
    # Among duplicates, test rows are paired first, so a lost test row can look like another's loss.
    may_be_traded = contained(old[others], old[is_test]) > 0
    if not (len(lost) or may_be_traded):
        return Doubt.NONE
    old_rows, new_rows = match.pairs()
    may_be_mispaired = contained(old[lost], new[new_rows[~is_test[old_rows]]]) > 0
    may_be_missed = any(
        contained(old[gone] - pair.hashes[0][gone], new[fresh] - pair.hashes[1][fresh]) > 0
        for pair in unedited
    )
    if not (may_be_mispaired or may_be_missed):
        return Doubt.FAINT if may_be_traded else Doubt.NONE
    mostly_equal = [pair for pair, share in agreements.items() if share > 0.5]
    return Doubt.FAINT if _could_be_a_fresh_sample(match, mostly_equal) else Doubt.SOME


def _could_be_a_fresh_sample(match: RowMatch, columns: Key) -> bool:
    """Whether the tables have no more rows in common than two samples of one population would.

    With many duplicates, nearly every row has a match even in an independent sample. So each
    distinct row is counted in both tables: too small a chi-square means that the rows are the same.
    """
    from scipy.special import chdtr

    old, new = key_hashes(columns)
    kinds, kind = np.unique(np.concatenate([old, new]), return_inverse=True)
    sides = np.split(kind, [len(old)])
    counts = np.stack([np.bincount(side, minlength=len(kinds)) for side in sides])
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    if chdtr(len(kinds) - 1, ((counts - expected) ** 2 / expected).sum()) < TOO_ALIKE:
        return False
    longer = counts[0] if len(new) <= len(old) else counts[1]
    is_paired = np.arange(min(len(old), len(new))) < (match.found >= 0).sum()
    return evidence(is_paired, np.repeat(longer > 1, longer)) < CONVINCING
