"""A table of any size, for timing."""

import numpy as np
import pyarrow as pa
import pyarrow.csv


def write_table(path: str, rows: int, numbers: int = 6, categories: int = 12) -> str:
    """Numbers, eight columns of `categories` names each, and a noisy binary target `y`."""
    random = np.random.default_rng(0)
    x = random.normal(size=(numbers, rows)).round(4)
    codes = random.integers(categories, size=(8, rows))
    signal = (
        x[0] * x[1] + x[2] + random.normal(size=categories)[codes[0]] + random.normal(size=rows)
    )
    columns = {f"x{i}": values for i, values in enumerate(x)}
    columns |= {f"c{i}": np.char.add("k", values.astype(str)) for i, values in enumerate(codes)}
    pyarrow.csv.write_csv(pa.table(columns | {"y": np.where(signal > 0, "yes", "no")}), path)
    return path
