"""Column profiles for a table encoder of release 0.1.0 or 0.2.0, which stored none."""

from typing import Any

import numpy as np

from heldout.data.encode.unfamiliar import LEVELS, Profile


def profiles_from(state: dict[str, Any]) -> dict[str, Profile]:
    """Approximate them from the encoder's state: its ranges, medians and categories' shares."""
    rows = state.get("rows", 1000)
    names = [*(name for name, _ in state["numbers"]), *state["categories"]]
    # Release 0.1.0 did not count empty cells, so there only a nearly empty column is a change.
    empty = state.get("empty") or dict.fromkeys(names, 0.8)
    found: dict[str, Profile] = {name: {"rows": rows, "empty": empty[name]} for name in names}

    for place, (name, date_part) in enumerate(state["numbers"]):
        if date_part or name == state.get("time"):
            continue
        low, median, high = (float(state[key][place]) for key in ("low", "median", "high"))
        levels, values = [0, 0.5, 1], [low, median, high]
        if state.get("usual") is not None:
            levels = [0, 0.05, 0.5, 0.95, 1]
            values = sorted([*values, *state["usual"][:2, place].tolist()])
        # Each stored value stands for its neighbours, so that a column of 0 and 1 keeps two values.
        nearest = np.abs(LEVELS[:, None] - np.array(levels)).argmin(1)
        quantiles = np.array(values)[nearest].tolist()
        found[name] |= {"quantiles": quantiles, "nonzero": [q for q in quantiles if q]}

    shares = state["shares"].tolist()
    for name, values in state["categories"].items():
        own, shares = shares[: len(values)], shares[len(values) + 1 :]
        pairs = list(zip(values, own, strict=True))
        filled = 1 - sum(share for value, share in pairs if value is None)
        if name not in state.get("words", {}):
            found[name]["shares"] = {v: share / filled for v, share in pairs if v is not None}
    return found
