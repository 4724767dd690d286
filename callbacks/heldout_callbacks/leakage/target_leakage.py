"""Whether an input column is exactly the target in another form."""

import numpy as np

# With fewer rows, or fewer outside the largest class, a column may match the target by chance.
FEWEST_ROWS, FEWEST_OTHERS = 32, 8
ROWS_TO_A_CLASS = 4  # with fewer, the target is taken to be a quantity
EXACT = 1 - 1e-9  # a squared correlation of 1, but for the rounding of float32


def target_columns(x: np.ndarray, y: np.ndarray) -> list[int]:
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
