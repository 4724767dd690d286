"""The audit's questions that take a probe model: does the split match the claim?

Only training and validation rows are used here.
"""

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from heldout.data.checks import group_columns
from heldout.data.checks.group_columns import sample
from heldout.data.checks.leakage import (
    flag,
    group_finding,
    listed,
    undeclared_group,
    unknown_when_predicting,
)
from heldout.data.checks.probes import Probe, Score, describe, folds
from heldout.data.encoders.ordinal import coded
from heldout.data.io.columns import is_text
from heldout.data.prepare import Prepared
from heldout.data.splits.hashing import mix
from heldout.data.splits.identity import is_counter
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity

PROBE_ROWS = 8000
FEWEST_ROWS = 60
_TIME = r"date|datetime|time|timestamp|ts|t|day|week|month|year|period|hour|epoch"


class Structure:
    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        train, val = prepared.index("train"), prepared.index("val")
        order = np.argsort(index := np.concatenate([train, val]))
        self.index = index[order]
        units = np.concatenate([2 * prepared.units("train"), 2 * prepared.units("val") + 1])
        self.units = units[order]
        self.most = int(np.clip(2**21 // len(prepared.rows.features), 1500, PROBE_ROWS))
        self.places = sample(np.arange(len(self.index)), self.most)

    def findings(self) -> Iterator[Finding]:
        if len(self.index) < FEWEST_ROWS or not folds(self.units[self.places]):
            message = "there are too few rows to look for shift or an undeclared time column."
            yield from undeclared_group(self.prepared, group_columns.groups(self.prepared))
            yield Finding("not-probed", "data", "note", "", message, "")
            return
        groups = group_columns.groups(self.prepared)
        certain = [g.column for g in groups if g.is_individual and g.fixes_label]
        times = list(self.undeclared_time(certain))
        yield from times
        timed = [finding.where for finding in times if finding.severity != "note"]
        yield from self.undeclared_group([g for g in groups if g.column not in timed])
        yield from self.giveaway()
        yield from self.shift()

    @cached_property
    def described(self) -> tuple[np.ndarray, list[str]]:
        return describe(self.prepared, self.index[self.places])

    @cached_property
    def probe(self) -> Probe:
        return self._probe(self.places)

    @cached_property
    def at_random(self) -> Score:
        units = self.units[self.places]
        return self.probe.score(self.described[0], folds(units), units)

    def _probe(self, places: np.ndarray) -> Probe:
        return Probe(self.prepared.targets[self.index[places]], self.prepared.task.kind)

    def _column(self, name: str, places: np.ndarray | slice) -> np.ndarray:
        return coded(self.prepared.rows.table, [name], self.index[places])[:, 0]

    def undeclared_group(self, groups: list[group_columns.Group]) -> Iterator[Finding]:
        for group in groups:
            if not (group.is_individual or group.fixes_label or group.named_as_id):
                continue
            # Whole groups are sampled, or the random split would have nothing to leak.
            ids = np.unique(self._column(group.column, slice(None)), return_inverse=True)[1]
            kept = max(self.most / len(ids), 40 / (ids.max() + 1))
            places = sample(np.flatnonzero(mix(ids) <= kept * 2.0**64), self.most)
            x, probe = describe(self.prepared, self.index[places])[0], self._probe(places)
            mixed, apart = (probe.score(x, folds(u), u) for u in (self.units[places], ids[places]))
            known = next(undeclared_group(self.prepared, [group]), None)
            if known or mixed.clearly_above(apart):
                certain = group.is_individual or group.size <= 64
                severity: Severity = known.severity if known else "warning" if certain else "note"
                scores = " " + _both(mixed, apart, group.column)
                yield group_finding(self.prepared, group, severity, scores)
                return

    def undeclared_time(self, groups: list[str]) -> Iterator[Finding]:
        prepared = self.prepared
        if prepared.settings.time:
            return
        units = self.units[self.places]
        for name, plainly in self._time_columns(groups)[:2]:
            times = self._column(name, self.places)
            late = times >= np.quantile(times, 0.8)
            in_val = np.isin(self.index[self.places], prepared.index("val"))
            if late.mean() > 0.6 or times[in_val].min(initial=np.inf) >= times[~in_val].max():
                continue  # there is no later period, or the source's own split is by time
            blocks = np.searchsorted(np.quantile(times[late], np.linspace(0, 1, 40)), times)
            resampled = blocks if len(set(blocks)) >= 10 else units
            ahead = self.probe.score(self.described[0], [late], resampled)
            drops = self.at_random.clearly_above(ahead)
            if not drops and (not plainly or prepared.settings.group):
                continue
            what = "holds times" if plainly else "rises through the file, as time would"
            message = f"this column {what}, and the split ignores it. "
            message += _both(self.at_random, ahead, name)
            fix = f"if the model is to predict the future, pass {flag('time', name)}"
            if drops and plainly:
                yield Finding("undeclared-time", "leakage", "warning", name, message, fix)
                return
            yield Finding("undeclared-time", "data", "note", name, message, fix)

    def _time_columns(self, groups: list[str]) -> list[tuple[str, bool]]:
        """Columns that may be time, each with whether it plainly is. The plainest come first."""
        table = self.prepared.rows.table
        names = [n for n in group_columns.plain_columns(self.prepared) if n not in groups]
        names = [n for n in names if not is_text(table[n].type)]
        found = []
        for name, values in zip(names, coded(table, names, self.index[self.places]).T, strict=True):
            steps = np.diff(values)
            rises = max((steps >= 0).mean(), (steps <= 0).mean()) > 0.98
            words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
            timely = [bool(re.fullmatch(_TIME, word)) for word in words]
            named = any(timely) and (rises or all(timely) or "date" in words)
            distinct = len(np.unique(values))
            if distinct < 5 or (not rises and "hour" in words):
                continue
            if pa.types.is_timestamp(table[name].type) or named:
                found.append((True, rises, distinct, name))
            elif rises and distinct >= 20 and not is_counter(table[name]):
                found.append((False, rises, distinct, name))
        return [(name, plainly) for plainly, _, _, name in sorted(found, reverse=True)]

    def giveaway(self) -> Iterator[Finding]:
        """A column that does nearly all the work, in whatever form."""
        if not self.prepared.encoder.columnar or len(self.prepared.rows.features) < 2:
            return
        x, names = self.described
        best = int(np.argmax([_explained(column, self.probe.y) for column in x.T]))
        units = self.units[self.places]
        alone = self.probe.score(x[:, [best]], folds(units), units, leaf=5)
        if alone.skill < 0.93:
            return
        rest = self.probe.score(np.delete(x, best, axis=1), folds(units), units)
        if not alone.clearly_above(rest) or 1 - rest.skill < 3 * (1 - alone.skill):
            return
        message = (
            f"this column alone gives a probe model {alone.name} {alone.value:.3f}, "
            f"and all the others together {rest.value:.3f}."
        )
        fix = unknown_when_predicting(self.prepared, [names[best]])
        # If the others say nothing at all, this column may simply be what the task is about.
        informative = rest.value - rest.trivial > 2 * rest.error
        severity: Severity = "warning" if informative else "note"
        yield Finding("target-in-inputs", "leakage", severity, names[best], message, fix)

    def shift(self) -> Iterator[Finding]:
        prepared, half = self.prepared, self.most // 4
        in_val = np.isin(self.index, prepared.index("val"))
        count = min(half, 4 * int(in_val.sum()))
        places = np.concatenate([sample(np.flatnonzero(m), count) for m in (~in_val, in_val)])
        in_val, units = in_val[places], self.units[places]
        x, names = describe(prepared, self.index[places])
        kept = [i for i, name in enumerate(names) if name != prepared.settings.time]
        x, names = x[:, kept], [names[i] for i in kept]
        sizes = [_effective(units[mask]) for mask in (in_val, ~in_val)]
        noise = np.sqrt(1 / sizes[0] + 1 / sizes[1])
        fix = "train on rows more like those, or expect the validation score to stay lower"

        y = prepared.targets[self.index[places]].reshape(len(places), -1).astype(float)
        if (moved := _distances(y, in_val).max()) > max(0.15, 2 * noise):
            message = f"the target's distribution differs by {moved:.0%} between the two splits."
            yield Finding("target-shift", "data", "warning", "", message, fix)
        if not names:
            return
        distances = _distances(x, in_val)
        told = Probe(in_val, "binary").score(x, folds(units), units, leaf=3)
        # Kolmogorov's bound, for one false alarm in a thousand over all the columns.
        plain = distances.max() > max(0.2, noise * np.sqrt(np.log(2000 * len(names)) / 2))
        if plain or told.value > 0.5 + max(0.1, 4 * told.error, 1.4 * noise):
            carrying = [
                names[i] for i in np.argsort(-distances) if distances[i] > distances.max() / 2
            ]
            message = (
                f"validation rows differ from training rows (a probe model tells them apart with "
                f"AUROC {told.value:.2f}), most of all in {listed(list(dict.fromkeys(carrying)))}."
            )
            yield Finding("shift", "data", "warning", "", message, fix)


def _both(mixed: Score, apart: Score, name: str) -> str:
    return (
        f"A probe model has {mixed.name} {mixed.value:.3f} split at random, "
        f"and {apart.value:.3f} split by {name!r}."
    )


def _explained(values: np.ndarray, y: np.ndarray) -> float:
    """Roughly how well one column predicts: how alike the targets of its neighbours are."""
    order = np.lexsort((mix(np.arange(len(values))), values))
    return -float(np.square(np.diff(y[order], axis=0)).sum())


def _effective(units: np.ndarray) -> float:
    """How many equal, independent units would be as informative as these."""
    counts = np.unique(units, return_counts=True)[1]
    return float(counts.sum() ** 2 / np.square(counts).sum())


def _distances(x: np.ndarray, first: np.ndarray) -> np.ndarray:
    """For each column, the Kolmogorov-Smirnov distance between the `first` rows and the rest."""
    order = np.argsort(x, axis=0)
    gaps = np.where(first, 1 / first.sum(), -1 / (~first).sum())[order].cumsum(0)
    ends = np.diff(np.take_along_axis(x, order, axis=0), axis=0) > 0
    return np.abs(gaps[:-1] * ends).max(0)
