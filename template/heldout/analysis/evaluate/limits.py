"""What a comparison could not see, as findings."""

import shlex
from collections.abc import Iterator

import numpy as np

from heldout.analysis.evaluate.causes import MOST_UNLIKE, NAMED, Comparison
from heldout.analysis.evaluate.new_rows import note, warning
from heldout.analysis.evaluate.samples import Sample
from heldout.scoring.intervals import class_counts
from heldout_callbacks import Finding
from heldout_callbacks.findings import listed

FEW_ROWS = 100  # below this, little but a broken column can be told from chance


def limits(comparison: Comparison, labelled: Sample | None, scored: Sample | None) -> list[Finding]:
    """The findings. `scored` has every labelled new row, and `labelled` only the compared ones."""
    found = list(_unlike_rows(comparison))
    if scored is None:
        message = (
            "without labels, a change in how the target follows from the inputs (concept shift) "
            "cannot be seen. Any expected score assumes that there is none."
        )
        found.append(note("no-labels", message))
    else:
        found += _undefined_scores(scored)
    sizes = {"validation": len(comparison.val), "new": len(labelled or comparison.new)}
    which = min(sizes, key=sizes.__getitem__)
    if sizes[which] < FEW_ROWS:
        message = f"with only {sizes[which]} {which} rows, all but large changes go unseen."
        found.append(note("few-rows", message))
    return found


def _unlike_rows(comparison: Comparison) -> Iterator[Finding]:
    if not comparison.is_comparable:
        names = listed(comparison.broken)
        message = f"until {names} is mended, no estimate can be made and no other cause is sought."
        yield note("unlike-rows", message)
        return
    if not comparison.pair.unlike:
        return
    unseen = comparison.pair.unseen
    most = sorted(unseen, key=lambda name: -unseen[name].sum())[:NAMED]
    message = (
        f"{comparison.pair.unlike:.0%} of the rows have no like in validation, for their values of "
        f"{listed(most)}. "
    )
    if comparison.pair.unlike <= MOST_UNLIKE:
        message += "The expected scores, and the search for concept shift, cover only the others."
        yield note("unlike-rows", message)
        return
    message += "So no estimate can be made, and concept shift was not checked for those rows."
    fix = "validate on such rows"
    if most[0] in comparison.moving:
        fix += f". If {most[0]} counts time, train with --data.time={shlex.quote(most[0])}"
    yield warning("unlike-rows", message, fix)


def _undefined_scores(scored: Sample) -> Iterator[Finding]:
    undefined = [name for name, score in scored.scores.items() if np.isnan(score)]
    if not undefined:
        return
    present = [label for label, count in class_counts(scored.results).items() if count]
    why = f"every row's class is {present[0]!r}" if len(present) == 1 else "the target never varies"
    verb = "is" if len(undefined) == 1 else "are"
    yield note("undefined-score", f"{' and '.join(undefined)} {verb} undefined, since {why}.")
