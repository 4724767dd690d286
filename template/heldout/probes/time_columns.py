"""A column that says when each row happened, and whether ignoring it inflates the score."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from heldout.data.encode.ordinal import coded
from heldout.data.read.columns import is_text
from heldout.data.read.names import words
from heldout.probes.reference_model import MATERIAL, Leak, Probe, flags
from heldout_callbacks import Finding

# Up to these values, such a column may go round and round, like the day of the month.
_CYCLES = {"day": 31, "week": 53, "month": 12, "quarter": 4, "date": 31, "timestamp": 0}
_TIMELY = {*_CYCLES, "year", "yr", "time", "datetime", "ts", "t", "hour", "period", "trend", "wave"}


def time_columns(probe: Probe, names: list[str]) -> list[str]:
    """Those of `names` that are plainly a calendar, the finest first."""
    table = probe.prepared.rows.table
    names = [name for name in names if not is_text(table[name].type)]
    found = {}
    for name, values in zip(names, coded(table, names, probe.index).T, strict=True):
        said = set(words(name))
        steps, (low, high) = np.diff(values), np.quantile(values, [0.05, 0.95])
        # Rising once through the file, not anew in each month or for each patient.
        ordered = min(steps.clip(min=0).sum(), -steps.clip(max=0).sum()) < 0.1 * np.ptp(values)
        if pa.types.is_timestamp(table[name].type):
            plain = ordered or not said & {"birth", "born", "dob", "birthdate", "birthday"}
        elif ordered:
            plain = bool(said & _TIMELY) or 1900 < low < high < 2100
        else:  # a bare `time` is as likely to be a duration, unless it counts from 1970
            counts_on = any(values.max() > _CYCLES.get(word, np.inf) for word in said)
            years = bool(said & {"year", "yr"}) and low > 30
            plain = bool(said) and said <= _TIMELY and (years or counts_on or low > 1e8)
        if plain and (distinct := len(np.unique(values))) >= 3:
            found[name] = distinct
    return sorted(found, key=lambda name: -found[name])


def undeclared_time(probe: Probe, names: list[str]) -> Iterator[Leak]:
    """The latest rows are predicted from rows all around them, and then from earlier ones only."""
    prepared = probe.prepared
    in_val = np.isin(probe.index, prepared.index("val"))
    for name in names[:2]:
        times = coded(prepared.rows.table, [name], probe.index)[:, 0]
        late = times >= np.quantile(times, 0.8)
        if late.mean() > 0.6 or (in_val.any() and times[in_val].min() >= times[~in_val].max()):
            continue  # there is no later period, or the source's own split is by time
        ahead = probe.predict(held_out=[late])
        drop = probe.skill(probe.at_random, ahead, late)
        later = probe.skill(ahead, rows=late).value
        if drop.positive() and drop.value >= MATERIAL:
            message = (
                "this column holds times, and the split ignores it. On the latest rows a probe "
                f"model has {probe.shown(later + drop.value)} split at random, and "
                f"{probe.shown(later)} from earlier rows alone."
            )
            remedy = {"data.time": name}
            fix = f"if the model is to predict the future, add {flags(remedy)}"
            finding = Finding("undeclared-time", "leakage", "warning", name, message, fix)
            yield Leak(finding, remedy, min(drop.value, max(later + drop.value, 0)))
            return
