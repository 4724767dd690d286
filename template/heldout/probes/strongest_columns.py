"""Look for target leakage: score a quick model with and without its few strongest columns.

A column that is recorded after the outcome looks just like one that decides it. Only the user
knows which it is, so this gives the numbers and asks.

Scores are compared as skill: R², AUROC or accuracy, rescaled so that 0 is a model that ignores its
inputs and 1 is a perfect one. Messages show the metric itself. Below, `whole` is the skill with all
the columns, and `rest` is the skill without the strongest.
"""

from collections.abc import Iterator

import numpy as np

from heldout.data.read.names import match
from heldout.errors import unknown
from heldout.probes.probe import LARGE, SMALLEST, Leak, Probe, flags
from heldout.probes.reference_model import cross_predict
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity, quoted

MOST_COLUMNS = 4  # enough for one quantity in several forms, such as a weight and three lengths
AS_STRONG = 0.6  # a column with over this share of the strongest's importance is removed with it
# Columns stand out, as a leak does, if they remove this share of the error that the others leave.
STANDS_OUT = 0.8
# Two honest columns can solve an easy task such as Iris, but they seldom reach this skill.
NEAR_PERFECT = 0.97
# With fewer rows outside the commonest class, a column could match the target by chance.
FEWEST_OTHERS = 8


def strongest_columns(probe: Probe) -> Iterator[Leak]:
    """Yield at most one finding about the columns that the score depends on most.

    It is an error if one of them is the target in another form, a warning if they look leaked, and
    otherwise a note. A table always gets a finding. Texts get one only if a word gives the target
    away.
    """
    prepared = probe.prepared
    if not prepared.encoder.columnar and not _are_binary(probe, probe.names).any():
        return  # a picture has no part that might be unknown at prediction time
    everything = probe.predict()
    whole = probe.skill(everything)
    strongest = _strongest(probe, whole.value) if whole.positive() else []
    if not strongest:
        if prepared.encoder.columnar:
            doubt = "." if whole.positive() else ", which is not clearly better than guessing."
            message = f"a quick reference model has {probe.shown(whole.value)}{doubt}"
            yield Leak(Finding("strongest-columns", "data", "note", "", message, ""))
        return
    others = probe.predict(without=strongest)
    rest, fall = probe.value(others), probe.skill(everything, less=others)
    which = "the strongest outside data.known" if prepared.settings.known else "the strongest"
    message = (
        f"a quick reference model has {probe.shown(whole.value)} with all the inputs, and "
        f"{probe.number(rest)} without {which}, {quoted(strongest)}."
    )
    severity: Severity = "note"
    copies = [name for name in strongest if _is_the_target(probe, name)]
    if copies:
        severity, message = "error", f"this column is the target in another form: {message}"
    elif fall.positive() and _stands_out(whole.value, rest) and _looks_leaked(probe, strongest):
        severity = "warning"
    elif not prepared.encoder.columnar:
        return
    elif not _carries_most(whole.value, rest):
        yield Leak(Finding("strongest-columns", "data", "note", "", message, ""))
        return

    remedy, fix = {}, "if new inputs will not carry this, remove it from the source"
    if prepared.encoder.columnar:
        subject = "Is it" if len(strongest) == 1 else "Are they"
        message += f" {subject} known when a prediction is made?"
        remedy = {"data.drop": [*prepared.settings.drop, *strongest]}
        known = {"data.known": [*prepared.settings.known, *strongest]}
        fix = f"if not, add {flags(remedy)}; if so, record that with {flags(known)}"
    where = (copies or strongest)[0]
    yield Leak(Finding("target-in-inputs", "leakage", severity, where, message, fix), remedy, fall)


def storage_leakage(probe: Probe) -> Iterator[Leak]:
    """Yield a finding for each kind of metadata, such as resolution, that predicts the target."""
    prepared = probe.prepared
    for name, values in prepared.encoder.metadata(prepared.rows, probe.index).items():
        if (values == values[0]).all():
            continue
        skill = probe.skill(cross_predict(values.reshape(len(values), -1), probe.y, probe.groups))
        if not (skill.positive() and skill.value >= LARGE):
            continue
        message = (
            f"a quick reference model has {probe.shown(skill.value)} from the {name} alone. A "
            "network can learn its traces in place of the content."
        )
        fix = f"unless new rows will follow the same pattern, give every class the same {name}"
        severity: Severity = "warning" if skill.value - skill.half_width() >= 0.5 else "note"
        yield Leak(Finding("target-in-inputs", "leakage", severity, name, message, fix), {}, skill)


def known_columns(probe: Probe) -> list[str]:
    """Return the columns of `data.known` as the data spells them. An unknown name is an error.

    These are the columns that the user has declared to be known when a prediction is made.
    """
    names, found = probe.prepared.rows.table.column_names, []
    for entry in probe.prepared.settings.known:
        for name in [entry] if match([entry], names) else entry.split(","):
            if not match([name], names):
                raise unknown("column", name, names)
            found.append(match([name], names)[name])
    return found


def _strongest(probe: Probe, whole: float) -> list[str]:
    """Return the columns with the highest permutation importance, the strongest first.

    They are removed and the model is refitted, until most of the skill is gone or enough are named.
    One refit is not enough, since a correlated column can take the place of one that is removed.
    """
    exempt = {*known_columns(probe), probe.prepared.settings.time}
    most = min(MOST_COLUMNS, max(len(probe.names) // 2, 2))
    if not probe.prepared.encoder.columnar:
        most = max(most, probe.y.shape[1])  # a text may hold a word for each class
    removed: list[str] = []
    for _ in range(MOST_COLUMNS):
        reliance = {k: v for k, v in probe.reliance(removed).items() if v and k not in exempt}
        top = max(reliance.values(), default=0)
        strong = [name for name, value in reliance.items() if value > AS_STRONG * top]
        removed += strong[: most - len(removed)]
        rest = probe.value(probe.predict(without=removed))
        if len(removed) == most or _carries_most(whole, rest) or _stands_out(whole, rest):
            break
    return removed


def _carries_most(whole: float, rest: float) -> bool:
    """Whether the model has real skill, and loses over half of it without the columns."""
    return rest < whole / 2 and whole >= LARGE


def _stands_out(whole: float, rest: float) -> bool:
    """Whether the columns add much skill, and remove most of the error that the others leave."""
    return whole - rest >= max(LARGE, STANDS_OUT * (1 - max(rest, 0)))


def _looks_leaked(probe: Probe, strongest: list[str]) -> bool:
    """Whether columns that stand out look more like records of the outcome than like its causes.

    Given a leaked column, the true causes add nothing, though without it they predict the target.
    Several columns that are needed together may simply be the rule of an easy task.
    """
    all_binary = _are_binary(probe, strongest).all()
    if all_binary and probe.y.shape[1] > 2:
        return True  # each class has its own indicator, such as its name in the text
    if not (all_binary or probe.prepared.encoder.columnar):
        return False  # a text's length is known whenever the text is
    if len(strongest) != 2:
        return len(strongest) == 1 and _suffice(probe, strongest)
    whole, others = probe.value(probe.predict()), probe.predict(without=strongest)
    if _suffice(probe, strongest[:1]):  # the second repeats the first, or adds nothing
        return whole >= NEAR_PERFECT or _carries_most(whole, probe.value(others))
    return whole >= NEAR_PERFECT and probe.skill(others).positive() and _suffice(probe, strongest)


def _are_binary(probe: Probe, columns: list[str]) -> np.ndarray:
    """Which of these columns hold only two values, as the presence of a word does."""
    x, names, _ = probe.described
    return np.array([len(np.unique(each)) == 2 for each in x[:, np.isin(names, columns)].T])


def _suffice(probe: Probe, columns: list[str]) -> bool:
    """Whether the squared error from these columns alone is about that from all of them."""
    alone = probe.predict(without=[name for name in probe.names if name not in columns])
    error_with_all = np.square(probe.predict() - probe.y).mean()
    error_alone = np.square(alone - probe.y).mean()
    tolerance = max(error_with_all / 2, SMALLEST * probe.y.var(0).mean())
    return bool(error_alone - error_with_all < tolerance)


def _is_the_target(probe: Probe, name: str) -> bool:
    """Whether a table's column is the target itself, under other labels or in other units."""
    if not probe.prepared.encoder.columnar or probe.prepared.task.kind == "multilabel":
        return False
    x, names, _ = probe.described
    values, y = x[:, names == name][:, 0], probe.prepared.targets[probe.index]
    counts = np.unique_counts(y).counts
    if len(y) - counts.max() < FEWEST_OTHERS:
        return False
    if not probe.prepared.task.labels:
        return bool(np.ptp(values) and abs(np.corrcoef(values, y)[0, 1]) > 1 - 1e-9)
    pairs = np.unique(np.stack([values, y]), axis=1)
    is_one_to_one = pairs.shape[1] == len(counts) == len(np.unique(values))
    # If there are nearly as many classes as distinct rows, any id column matches them one to one.
    return is_one_to_one and len(counts) <= len(np.unique(x, axis=0)) / 4
