"""How the validation rows differ from the training rows: in inputs, targets or label codes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from heldout.data.prepare import Prepared
from heldout.data.split.hashing import sample
from heldout.probes.reference_model import ROWS, Leak, Probe, development_rows
from heldout.scoring.stats import effective_n
from heldout_callbacks import Finding
from heldout_callbacks.findings import quoted
from heldout_callbacks.leakage.labels import find_swapped_labels


def shift(prepared: Prepared) -> Iterator[Leak]:
    """A probe tries to tell the two splits apart, and each column's distributions are compared."""
    index, groups = development_rows(prepared)
    in_val = np.isin(index, prepared.index("val"))
    if not (count := min(ROWS, 4 * int(in_val.sum()))):
        return
    chosen = np.concatenate([sample(np.flatnonzero(mask), count) for mask in (~in_val, in_val)])
    in_val, groups = in_val[chosen], groups[chosen]
    probe = Probe(prepared, index[chosen], groups, labels=in_val)
    sizes = (np.unique_counts(groups[mask]).counts for mask in (in_val, ~in_val))
    noise = np.sqrt(sum(1 / effective_n(each) for each in sizes))
    fix = "train on rows more like those, or expect the validation score to stay lower"

    y = prepared.targets[probe.index].reshape(len(chosen), -1).astype(float)
    if (moved := _distances(y, in_val).max()) > max(0.15, 2 * noise):
        message = f"the target's distribution differs by {moved:.0%} between the two splits."
        yield Leak(Finding("target-shift", "data", "warning", "", message, fix))
    x, names = probe.described
    x, names = x[:, (kept := names != prepared.settings.time)], names[kept]
    if not len(names):
        return
    distances, told = _distances(x, in_val), probe.skill(probe.predict(x))
    # Kolmogorov's bound, for one false alarm in a thousand over all the columns.
    plain = distances.max() > max(0.2, noise * np.sqrt(np.log(2000 * len(names)) / 2))
    if plain or told.value > max(0.2, 4 * told.error, 2.8 * noise):
        carrying = names[np.argsort(-distances)[: (distances > distances.max() / 2).sum()]]
        most = [*dict.fromkeys(carrying.tolist())]
        message = (
            "validation rows differ from training rows (a probe model tells them apart with "
            f"{probe.shown(told.value)}), most of all in {quoted(most)}."
        )
        droppable = set(most) < set(prepared.rows.features)
        remedy = {"data.drop": [*prepared.settings.drop, *most]} if droppable else {}
        yield Leak(Finding("shift", "data", "warning", "", message, fix), remedy)


def swapped_labels(probe: Probe) -> Iterator[Finding]:
    """Validation rows that the probe sorts well, but under other labels than theirs."""
    prepared = probe.prepared
    in_val = np.isin(probe.index, prepared.index("val"))
    if probe.metric == "r2" or prepared.rows.given is None or not in_val.any():
        return
    given = prepared.targets[probe.index]
    trained = Probe(prepared, probe.index[~in_val], probe.groups[~in_val])
    fitted = trained.classes(trained.at_random), given[~in_val]
    held = probe.classes(probe.predict(held_out=[in_val]))[in_val], given[in_val]
    names = np.array(prepared.task.labels)
    held, fitted = ((names[guessed], names[true]) for guessed, true in (held, fitted))
    if finding := find_swapped_labels(held, fitted):
        yield replace(finding, fix="give each class the same label in every file")


def _distances(x: np.ndarray, first: np.ndarray) -> np.ndarray:
    """For each column, the Kolmogorov-Smirnov distance between the `first` rows and the rest."""
    order = np.argsort(x, axis=0)
    gaps = np.where(first, 1 / first.sum(), -1 / (~first).sum())[order].cumsum(0)
    ends = np.diff(np.take_along_axis(x, order, axis=0), axis=0) > 0
    return np.abs(gaps[:-1] * ends).max(0)
