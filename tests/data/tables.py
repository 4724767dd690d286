"""Small tables, and `prepare` called on them in the current project."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from heldout import recipe
from heldout.config.data import DataSettings
from heldout.data.loading import load
from heldout.data.prepare import prepare
from heldout.data.read.frames import save_frame
from heldout.runs.train import train

SIDES = ("train", "val", "test")


def visits(rows=300, seed=0, start=0):
    """`serial` names a row, whatever its position."""
    random = np.random.default_rng([seed, start])
    serial = np.arange(start, start + rows)
    return pd.DataFrame(
        {
            "serial": [f"r{number}" for number in serial],
            "patient": [f"{number // 5:03}" for number in serial],
            "day": (pd.Timestamp("2024-01-01") + pd.to_timedelta(serial // 3, "D")).date,
            "weight": random.normal(1500, 900, rows).round(2),
            "dose": random.random(rows).round(4),
            "site": random.choice(["NA", "Zürich", "Lyon, FR"], rows),
            "y": random.choice(["no", "yes"], rows, p=[0.8, 0.2]),
        }
    )


def prepared(data, name="data.csv", **settings):
    """`data` is a frame or a file's text, to be saved as `name`; or None, to read `name`."""
    if isinstance(data, pd.DataFrame):
        data = data.to_csv(index=False)
    if data is not None:
        Path(name).write_bytes(data.encode())
    return prepare(DataSettings(name, **{"target": "y", **settings}), Path.cwd())


def loaded(data, **settings):
    """`data` is a file's text, or a table in memory, which is saved as `heldout.train` saves it."""
    path = Path("data.csv").absolute()
    if isinstance(data, str):
        path.write_bytes(data.encode())
    else:
        path = save_frame(data, Path.cwd())
    return load(DataSettings(str(path), **{"target": "y", **settings}))


def trained(name, keys):
    """A run of a recipe, without the guards and the report."""
    return train(recipe.load([name], keys), quiet=True, guards=False)


def sides(result, column="serial", splits=SIDES):
    values = result.rows.table[column]
    return {split: set(values.take(result.index(split)).to_pylist()) for split in splits}


def whole(inputs):
    return inputs.take(torch.arange(len(inputs)))


def checks(result):
    """But for the note that `serial` is no feature."""
    return [f.check for f in result.findings if f.waiver.lower() != "row-id:serial"]
