"""Families of images or texts: near copies, and files that their folders or names tie together."""

from collections.abc import Iterator

import numpy as np

from heldout.data.split.appearance import Appearance
from heldout.data.split.hashing import look_up, mix, occurrence

NEIGHBOURS = 8
FEWEST = 15  # fewer clusters than this are kinds of row, not families
GAP = 1.5  # strangers lie this many times farther away than the links that hold a family together
PROBES = 100  # rows on which all views are tried
QUERIES = 600_000  # rows times views, at most


def find_families(
    appearance: Appearance, signatures: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers for each row: one that near copies share, and one that likely relatives share.

    No threshold suits all data, so a family is a cluster with
    a gap around it. One that makes up much of its class shows only that the class is distinct.
    """
    rows = np.arange(len(classes))
    keys = mix(np.ascontiguousarray(signatures).view(np.uint64), 1).sum(1)
    _, kind, counts = np.unique(keys, return_inverse=True, return_counts=True)
    wanted = ~too_frequent(counts)[kind] & ~appearance.blank
    index = rows[wanted][np.unique(keys[wanted], return_index=True)[1]]  # in no file's order
    if len(index) < FEWEST:
        return rows, _by_folder(appearance, classes)
    place = np.where(wanted, look_up(keys[index], keys), -1)
    start, end, distance = _links(appearance, index)
    sizes = np.bincount(classes[index])[classes[index]]
    largest = np.minimum(len(index) / FEWEST, np.maximum(sizes / 3, 2))
    close = _clusters(start, end, distance, largest, appearance.farthest)
    common = appearance.views and (np.bincount(close)[close] > 1).mean() > 0.05
    close = np.where(place >= 0, index[close[place]], rows)
    order = np.argsort(distance)
    start, end = index[start[order]], index[end[order]]
    origins, nearest = _by_folder(appearance, classes), occurrence(start) == 0
    for stems in appearance.stems():
        names = np.unique(stems, return_inverse=True)[1]
        # A name only nominates: the rows that share it must be each other's nearest.
        shared = names[start[nearest]] == names[end[nearest]]
        if shared.mean() > 0.3 and _divides_classes(names, classes):
            origins = tie_unless_chained(origins, names)
            break
    likely = tie_unless_chained(origins, close)
    if common:
        likely = _completed(likely, start[: 20 * len(index)], end[: 20 * len(index)])
    return close, likely


def too_frequent(counts: np.ndarray) -> np.ndarray:
    """An input far more frequent than the rest, such as "n/a", will recur in new data too."""
    return np.asarray(counts > max(15 * np.median(counts), counts.sum() / 50))


def tie(groups: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Groups merged wherever two of their rows share a link, each named by its lowest id."""
    return _merged(groups, np.arange(len(links)), look_up(links, links))


def tie_unless_chained(groups: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Chance links can chain many groups into one, which would leave nothing to split."""
    tied = tie(groups, links)
    after, *before = (np.unique(a, return_counts=True)[1].max() for a in (tied, groups, links))
    return groups if after > max(2 * before[0], before[1], len(groups) / 10) else tied


def _merged(groups: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    if (groups[start] == groups[end]).all():
        return groups
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ids, group = np.unique(groups, return_inverse=True)
    graph = coo_array((np.ones(len(start), bool), (group[start], group[end])), (len(ids), len(ids)))
    _, component = connected_components(graph, directed=False)
    _, lowest = np.unique(component, return_index=True)
    return ids[lowest][component][group]


def _by_folder(appearance: Appearance, classes: np.ndarray) -> np.ndarray:
    """The first depth of folders that divides the classes into many, as CLASS/PATIENT does."""
    rows = np.arange(len(classes))
    for names in appearance.folders():
        folders = np.unique(names, return_inverse=True)[1]
        for groups in (folders, folders * (classes.max() + 1) + classes):
            if (names != "").mean() > 0.5 and _divides_classes(groups, classes):
                return np.where(names != "", look_up(groups, groups), rows)
    return rows


def _divides_classes(groups: np.ndarray, classes: np.ndarray) -> bool:
    counts = np.bincount(groups)
    small = counts[groups] <= np.bincount(classes)[classes] / 3
    return bool(np.count_nonzero(counts) >= 10 and small.mean() > 0.5)


def _clusters(
    start: np.ndarray, end: np.ndarray, distance: np.ndarray, largest: np.ndarray, farthest: float
) -> np.ndarray:
    """Single-linkage clusters that gain no row while the links grow `GAP` times longer."""
    families = clusters = np.arange(len(largest))
    history = []
    for limit in farthest * GAP ** (np.arange(-28, 5) / 4):
        short = distance <= limit
        clusters = _merged(clusters, start[short], end[short])
        start, end, distance = start[~short], end[~short], distance[~short]
        history.append(sizes := np.bincount(clusters)[clusters])
        if len(history) > 4:
            families = np.where((sizes == history[-5]) & (sizes <= largest), clusters, families)
    return families


def _completed(families: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Where copies are common, some have changed too much to leave a gap. So families grow along
    the shortest links until they have the usual size: a stranger taken in does little harm."""
    from scipy.cluster.hierarchy import DisjointSet

    sizes = np.bincount(families)[families]
    usual = np.quantile(sizes[sizes > 1], 0.9)
    sets = DisjointSet(range(len(families)))
    for row, family in enumerate(families.tolist()):
        sets.merge(row, family)
    for a, b in zip(start.tolist(), end.tolist(), strict=True):
        small, large = sorted((sets.subset_size(a), sets.subset_size(b)))
        if small < usual and small + large <= 3 * usual:
            sets.merge(a, b)
    return np.array([sets[row] for row in range(len(families))])


def _links(appearance: Appearance, index: np.ndarray) -> tuple[np.ndarray, ...]:
    """From each row to its nearest, and to the nearest under each view that finds anything."""
    vectors, rows = appearance.vectors(index), np.arange(len(index))
    centre = vectors.mean(0) * (len(index) > 200)
    search = _Search(vectors - centre)
    links = [search.nearest(vectors - centre, rows, NEIGHBOURS)]

    def under(views: list[tuple[float, ...]], rows: np.ndarray) -> tuple[np.ndarray, ...]:
        seen = np.concatenate([appearance.vectors(index[rows], view) - centre for view in views])
        return search.nearest(seen, np.tile(rows, len(views)), 1)

    views = list(appearance.views)
    if views and len(index) > 1000:  # most data has no such copies, which a few rows can show
        ours, theirs, found = (a.reshape(len(views), -1) for a in under(views, rows[:PROBES]))
        plain = links[0][2].reshape(len(rows), -1)[:PROBES]
        best = np.argsort(-(found < plain[:, -1] / GAP).sum(1), kind="stable")
        # A view must bring a row nearer than it was, and nearer than any but the row's copies.
        unturned = np.sqrt((1 - (search.vectors[ours] * search.vectors[theirs]).sum(2)).clip(0))
        near = plain[:, -1] / GAP**2
        stranger = np.where(plain >= near[:, None], plain, np.inf).min(1)
        promising = (found < np.minimum(np.minimum(unturned, stranger) / GAP, near)).any(0)
        common = promising.mean() > (0.03 if len(index) < 5000 else 0.15)  # a large set is slow
        views = [views[n] for n in best[: max(8, QUERIES // len(index))] if common]
    if views:
        step = max(1, 100_000 // len(index))
        parts = [under(views[first : first + step], rows) for first in range(0, len(views), step)]
        start, end, distance = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(distance)
        best = order[occurrence(end[order]) < NEIGHBOURS]
        for number in np.unique(best // len(index)):
            link = best[best // len(index) == number]
            distance[link] = _aligned(
                appearance, index[start[link]], views[number], centre, search.vectors[end[link]]
            )
        links.append((start[best], end[best], distance[best]))
    return tuple(map(np.concatenate, zip(*links, strict=True)))


def _aligned(
    appearance: Appearance,
    rows: np.ndarray,
    view: tuple[float, ...],
    centre: np.ndarray,
    to: np.ndarray,
) -> np.ndarray:
    """The tangent distance: what is left once the view has been nudged to fit each pair."""
    nudges = 0.03 * np.eye(len(view))[1:]
    seen = appearance.vectors(rows, view)
    slopes = [appearance.vectors(rows, tuple(view + nudge)) - seen for nudge in nudges]
    basis = np.linalg.qr(np.stack([seen - centre, *slopes], 2))[0]
    return np.sqrt((1 - np.linalg.norm(to[:, None] @ basis, axis=(1, 2))).clip(0))


class _Search:
    """Nearest neighbours by angle. A large set is divided into cells, of which one is searched."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = _unit(vectors)
        count = 1 if len(vectors) <= 4000 else int(np.sqrt(len(vectors)))
        self.centres = self.vectors[:count]
        sample = self.vectors[: 30 * count]
        for _ in range(2):  # steps of k-means, which even out the cells
            nearest = (sample @ self.centres.T).argmax(1)
            self.centres = _unit((nearest == np.arange(count)[:, None]).astype(np.float32) @ sample)
        # A row is listed in several cells, so that a copy across a border finds it.
        self.members = dict(self._by_cell(self.vectors, min(3, count)))

    def _by_cell(self, vectors: np.ndarray, each: int) -> Iterator[tuple[int, np.ndarray]]:
        parts = np.array_split(vectors, 1 + len(vectors) // 4096)
        cells = np.concatenate([_largest(part @ self.centres.T, each)[0] for part in parts]).ravel()
        order = np.argsort(cells, kind="stable")
        found, first = np.unique(cells[order], return_index=True)
        return zip(found.tolist(), np.split(order // each, first[1:]), strict=True)

    def nearest(
        self, queries: np.ndarray, owners: np.ndarray, count: int
    ) -> tuple[np.ndarray, ...]:
        """Links (owner, row, distance) to the `count` nearest rows but the query's owner."""
        queries = _unit(queries)
        found = np.repeat(owners[:, None], count, 1)
        cosines = np.full(found.shape, -1, np.float32)
        for cell, asking in self._by_cell(queries, 1):
            members = self.members.get(cell, owners[:1])
            for part in np.array_split(asking, 1 + len(asking) * len(members) // 2**20):
                similar = queries[part] @ self.vectors[members].T
                own = np.searchsorted(members, owners[part]).clip(max=len(members) - 1)
                similar[np.arange(len(part)), own] -= 4 * (members[own] == owners[part])
                places, cosines[part] = _largest(similar, count)
                found[part] = members[places]
        return owners.repeat(count), found.ravel(), np.sqrt((1 - cosines.ravel()).clip(0, 4))


def _largest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The places and values of each row's largest. For a few, this is faster than partitioning."""
    rows, found = np.arange(len(values)), []
    for _ in range(count):
        place = values.argmax(1)
        found.append((place, values[rows, place]))
        values[rows, place] = -4
    places, largest = zip(*found, strict=True)
    return np.stack(places, 1), np.stack(largest, 1)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + np.float32(1e-12))
