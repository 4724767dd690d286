"""Whether an input column is exactly the target in another form."""

import numpy as np

from heldout_callbacks.arrays import evenly
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage.recorder import Record
from heldout_callbacks.leakage.windows import slides

# With fewer rows, or fewer outside the largest class, a column may match the target by chance.
FEWEST_ROWS, FEWEST_OTHERS = 32, 8
ROWS_TO_A_CLASS = 4  # with fewer, the target is taken to be a quantity
EXACT = 1 - 1e-9  # a squared correlation of 1, but for the rounding of float32


def find_target_in_inputs(train: Record) -> Finding | None:
    """Warn of the first input column that gives the target away, in a field that the step uses."""
    inputs = list(filter(train.is_used, train.inputs))
    if not train.target or not inputs or train.flattened:
        return None
    width = sum(train.sample[name][0].size for name in inputs)
    rows = evenly(len(train.sampled), int(np.clip(2**19 // width, 128, 2048)))
    y = train.scalars[train.target][rows]
    blocks = {name: train.sample[name][rows].reshape(len(y), -1) for name in inputs}
    found = _target_columns(np.concatenate(list(blocks.values()), axis=1), y)
    if not found:
        return None
    places = [(name, column) for name, x in blocks.items() for column in range(x.shape[1])]
    name, column = places[found[0]]
    if column + 1 < blocks[name].shape[1] and slides(train.sample[name]):
        return None  # an earlier value of a series that repeats itself
    # Only a warning, since the target's field and the columns that the model reads are inferred.
    message = f"column {column} is the target, {train.target}, in another form."
    fix = "if it is unknown at prediction time, drop it"
    return finding("target-in-inputs", "warning", name, message, fix)


def _target_columns(x: np.ndarray, y: np.ndarray) -> list[int]:
    """The columns of the matrix `x` that follow from the target `y` alone, and give it away.

    A column that merely separates the classes is not one: an easy task is no fault.
    """
    varying = np.flatnonzero((x != x[0]).any(0))
    _, first, codes, sizes = np.unique(y, True, True, True)
    if len(y) < FEWEST_ROWS or len(varying) < 2 or len(y) - sizes.max() < FEWEST_OTHERS:
        return []
    x = x[:, varying].astype(np.float64)
    if len(sizes) * ROWS_TO_A_CLASS <= len(y):
        exact = np.flatnonzero((x == x[first][codes]).all(0))
        # One column, or one for each class. Where all follow from the class, they are the task.
        few = 0 < len(exact) <= len(sizes) + 1 and len(exact) < x.shape[1]
        found = few and len(np.unique(x[first][:, exact], axis=0)) == len(sizes)
    else:
        y = y.astype(np.float64)
        explained = ((y - y.mean()) @ (x - x.mean(0)) / len(y)) ** 2 / (x.var(0) * y.var())
        exact = np.flatnonzero(explained > EXACT)
        found = len(exact) <= min(2, x.shape[1] / 2)
    return varying[exact].tolist() if found else []
