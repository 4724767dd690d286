"""What releases 0.1.0 and 0.2.0 stored of how columns were read, as a schema of version 3.

Their runs must read the same cells from the same files, since a run finds its rows by their hashes.
"""

from typing import Any


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Convert an earlier release's state to a schema's. A versioned one is returned as it is."""
    if "version" in state:
        return state
    hints, features = state["hints"], state["features"]
    kinds = {**features, **state.get("others", {})}
    if state["id"]:
        kinds.setdefault(state["id"], "text")
    columns = {}
    for name, kind in kinds.items():
        role = "feature" if name in features else "id" if name == state["id"] else "unused"
        columns[name] = _column(name, kind, role, hints)
    keys = ("encoding", "decimal", "dayfirst", "header", "multiline", "sheet", "missing")
    options = {key: state[key] for key in (*keys, "memory_mb") if key in state}
    if "header" not in state:  # release 0.1.0 trusted all quotes
        options["multiline"] = True
    return {
        "version": 3,
        "columns": columns,
        "features": list(features),
        "options": options | {"as_shown": False, "quote": '"'},
        "fixes_formats": "sizes" in hints,  # release 0.1.0 let a new file's own cells decide
        "keeps_all_rows": True,
    }


def _column(name: str, kind: str, role: str, hints: dict[str, dict]) -> dict[str, Any]:
    words, span = [], None
    if kind == "number":
        mark = hints["decimal"].get(name, "point")
        if name in hints.get("sizes", {}):
            mark, least, greatest = hints["sizes"][name]
            span = (least, greatest)
        words.append(f"decimal-{mark}")
        if role != "feature":  # it may be a target of 0 and 1, to be scored against True and False
            words.append("zero-one")
    if kind == "date" and name in hints["dayfirst"]:
        words.append("day-first" if hints["dayfirst"][name] else "month-first")
    kind = "category" if kind == "text" else kind
    return {"kind": kind, "role": role, "format": tuple(words), "span": span}
