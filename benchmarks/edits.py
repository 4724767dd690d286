"""Everyday edits of a table. Each keeps the frame's index, which says which row is which."""

import numpy as np
import pandas as pd


def _numbers(frame):
    return [name for name in frame.select_dtypes("number") if frame[name].nunique() > 10]


def _words(frame):
    return list(frame.select_dtypes(exclude=["number", "bool"]))


def _some(names, random):
    """One of the names or all of them."""
    return list(names) if random.random() < 0.5 else list(random.permutation(names)[:1])


def _changed(frame, names, random, change):
    return frame.assign(**{name: change(frame[name]) for name in _some(names, random)})


def drop_column(frame, random):
    return frame.drop(columns=random.choice(frame.columns)) if frame.shape[1] > 4 else frame


def add_column(frame, random):
    return frame.assign(**{f"new{random.integers(10**6)}": random.normal(size=len(frame))})


def rename(frame, random):
    return frame.rename(
        columns={n: f"c{random.integers(10**9)}" for n in _some(frame.columns, random)}
    )


def reorder_columns(frame, random):
    return frame[list(random.permutation(frame.columns))]


def round_off(frame, random):
    def rounded(x):
        return x.round(int(random.integers(1, 4) - np.floor(np.log10(x.std()))))

    return _changed(frame, _numbers(frame), random, rounded)


def change_units(frame, random):
    return _changed(frame, _numbers(frame), random, lambda x: x * random.uniform(0.1, 9) + 32)


def standardize(frame, random):
    return _changed(frame, _numbers(frame), random, lambda x: (x - x.mean()) / x.std())


def take_logarithm(frame, random):
    return _changed(frame, _numbers(frame), random, lambda x: np.log1p(x - x.min()))


def clip(frame, random):
    return _changed(frame, _numbers(frame), random, lambda x: x.clip(*x.quantile([0.02, 0.98])))


def fill_in(frame, random):
    return frame.fillna(frame.median(numeric_only=True))


def correct_cells(frame, random):
    name = random.choice(frame.columns)
    kept = random.random(len(frame)) > 0.05
    return frame.assign(**{name: frame[name].where(kept, random.permutation(frame[name]))})


def respell(frame, random):
    return _changed(frame, _words(frame), random, lambda x: x.astype("string").str.upper() + "_")


def number_categories(frame, random):
    return _changed(frame, _words(frame), random, lambda x: x.factorize()[0])


def shuffle(frame, random):
    return frame.sample(frac=1, random_state=random)


def drop_rows(frame, random):
    return frame[random.random(len(frame)) < random.uniform(0.6, 0.98)]


def filter_rows(frame, random):
    names = _numbers(frame)
    column = frame[random.choice(names)] if names else pd.Series(0, frame.index)
    return frame[~(column < column.quantile(0.25))]


EDITS = [
    *(drop_column, add_column, rename, reorder_columns, round_off, change_units, standardize),
    *(take_logarithm, clip, fill_in, correct_cells, respell, number_categories),
    *(shuffle, drop_rows, filter_rows),
]
