"""Nearest neighbours by angle, in time that is well below quadratic."""

from collections.abc import Iterator

import numpy as np

EXHAUSTIVE = 4000  # rows, up to which every pair is compared
LISTED_IN = 3  # each row is listed in this many cells, so that a copy across a border finds it
_NEVER = -4.0  # below any cosine


class NeighbourSearch:
    """An inverted-file index: k-means divides the rows into cells, and a query searches one."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = unit(vectors)
        count = 1 if len(vectors) <= EXHAUSTIVE else int(np.sqrt(len(vectors)))
        some = self.vectors[:: max(1, len(vectors) // (30 * count))]
        self.centres = some[:: len(some) // count][:count]
        for _ in range(2):  # steps of k-means, which even out the cells
            nearest = (some @ self.centres.T).argmax(1)
            self.centres = unit((nearest == np.arange(count)[:, None]).astype(np.float32) @ some)
        self.members = dict(self._by_cell(self.vectors, min(LISTED_IN, count)))

    def nearest(
        self, queries: np.ndarray, count: int, own_rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `count` nearest rows to each query, and their distances: 1 is a right angle.

        `own_rows` gives each query a row that it must not find.
        """
        queries = unit(queries)
        found = np.zeros((len(queries), count), int)
        cosines = np.full(found.shape, _NEVER, np.float32)
        for cell, asking in self._by_cell(queries, 1):
            if cell not in self.members:
                continue
            members = self.members[cell]
            for part in np.array_split(asking, 1 + len(asking) * len(members) // 2**20):
                similar = queries[part] @ self.vectors[members].T
                if own_rows is not None:
                    own = np.searchsorted(members, own_rows[part]).clip(max=len(members) - 1)
                    is_there = members[own] == own_rows[part]
                    similar[np.flatnonzero(is_there), own[is_there]] = _NEVER
                places, cosines[part] = _largest(similar, count)
                found[part] = members[places]
        return found, np.sqrt((1 - cosines).clip(0))

    def _by_cell(self, vectors: np.ndarray, each: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each cell, with the rows that have it among their `each` nearest."""
        parts = np.array_split(vectors, 1 + len(vectors) // 4096)
        cells = np.concatenate([_largest(part @ self.centres.T, each)[0] for part in parts]).ravel()
        order = np.argsort(cells, kind="stable")
        found, first = np.unique(cells[order], return_index=True)
        return zip(found.tolist(), np.split(order // each, first[1:]), strict=True)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + np.float32(1e-12))


def _largest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices and values of each row's `count` largest. It overwrites them in `values`."""
    rows, found = np.arange(len(values)), []
    for _ in range(count):  # for a few, this is faster than partitioning
        place = values.argmax(1)
        found.append((place, values[rows, place]))
        values[rows, place] = _NEVER
    places, largest = zip(*found, strict=True)
    return np.stack(places, 1), np.stack(largest, 1)
