"""Families of images or texts: near copies, and files that their folders or names tie together."""

import numpy as np

from heldout.data.split.appearance import Appearance
from heldout.data.split.hashing import count_distinct, look_up, mix, occurrence
from heldout.data.split.neighbours import NeighbourSearch, unit

NEIGHBOURS = 8  # nearest rows to look up for each row
FEWEST = 15  # fewer clusters than this are kinds of row, not families
GAP = 1.5  # unrelated rows lie this many times farther away than the links within a family
STEPS = 4  # single linkage takes this many steps to lengthen its links by GAP
COMMON = 0.05  # if a larger share of rows are near copies, the data was made with copies
FEWEST_FOLDERS = 10  # fewer are kinds of row, such as "day" and "night", and not patients
# An input that was saved anew lies this many times nearer to its old self than to an unrelated one.
SAME_INPUT = 2.0
FEWEST_IN_CLASS = 3  # a class holds at least this many families; a larger cluster is no family
NAMED_ALIKE = 0.3  # the share of rows named like their nearest, above which names mean an origin


def find_families(
    appearance: Appearance, signatures: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers for each row: one that near copies share, and one that likely relatives share.

    No threshold suits all data, so a family is a cluster with a gap around it.
    """
    rows = np.arange(len(classes))
    # Rows whose signatures have the same signs are searched as one, in an order that is no file's.
    signs = np.packbits(unit(signatures) > 1e-4, axis=1)
    keys = np.sum([mix(column, place) for place, column in enumerate(signs.T)], axis=0)
    _, kind, counts = np.unique(keys, return_inverse=True, return_counts=True)
    wanted = ~too_frequent(counts)[kind] & ~appearance.blank
    index = rows[wanted][np.unique(keys[wanted], return_index=True)[1]]
    if len(index) < FEWEST:
        return rows, _by_folder(appearance, classes)
    place = np.where(wanted, look_up(keys[index], keys), -1)

    start, end, distance = _links(appearance, signatures[index])
    class_sizes = np.bincount(classes[index])[classes[index]]
    largest = np.minimum(len(index) / FEWEST, np.maximum(class_sizes / FEWEST_IN_CLASS, 2))
    clusters = _clusters(start, end, distance, largest, appearance.farthest)
    close = np.where(place >= 0, index[clusters[place]], rows)

    shortest_first = np.argsort(distance)
    start, end = index[start[shortest_first]], index[end[shortest_first]]
    origins = _with_names(_by_folder(appearance, classes), appearance, classes, start, end)
    likely = tie_unless_chained(origins, close)
    are_pictures = appearance.mirrored(signatures[:1]) is not None
    if are_pictures and (np.bincount(clusters)[clusters] > 1).mean() > COMMON:
        completed = _completed(likely, start, end)
        if count_distinct(completed) >= FEWEST:  # or the pictures were only of a few kinds
            likely = completed
    return close, likely


def same_inputs(old: np.ndarray, new: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each new signature the old one of the same picture or text, or -1.

    `groups` is equal for old rows that are near copies of each other.
    """
    if old.shape[1] != new.shape[1] or len(old) <= NEIGHBOURS:
        return np.full(len(new), -1)
    old, new = old.astype(np.float32), new.astype(np.float32)
    centre = old.mean(0)
    found, distance = NeighbourSearch(old - centre).nearest(new - centre, 2 * NEIGHBOURS)
    unrelated = np.where(groups[found] != groups[found[:, :1]], distance, 1).min(1)
    return np.where(SAME_INPUT * distance[:, 0] < unrelated, found[:, 0], -1)


def too_frequent(counts: np.ndarray) -> np.ndarray:
    """Which inputs are so much more frequent than the rest, as "n/a" is, that they will recur."""
    return np.asarray(counts > max(15 * np.median(counts), counts.sum() / 50))


def tie(groups: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Groups merged wherever two of their rows share a link, each named by its lowest id."""
    return _merged(groups, np.arange(len(links)), look_up(links, links))


def tie_unless_chained(groups: np.ndarray, links: np.ndarray) -> np.ndarray:
    """As `tie`, unless chance links chain so many groups into one that little is left to split."""
    tied = tie(groups, links)
    largest_tied, largest_group, largest_link = (
        np.unique(each, return_counts=True)[1].max() for each in (tied, groups, links)
    )
    is_chained = largest_tied > max(2 * largest_group, largest_link, len(groups) / 10)
    return groups if is_chained else tied


def _merged(groups: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Groups merged wherever a link joins two of their rows."""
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
    """Group rows by the first folder depth that divides the classes, as CLASS/PATIENT does."""
    rows = np.arange(len(classes))
    for names in appearance.folders():
        folders = np.unique(names, return_inverse=True)[1]
        for groups in (folders, folders * (classes.max() + 1) + classes):
            if (names != "").mean() > 0.5 and _divides_classes(groups, classes):
                return np.where(names != "", look_up(groups, groups), rows)
    return rows


def _with_names(
    origins: np.ndarray,
    appearance: Appearance,
    classes: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
) -> np.ndarray:
    """Merge `origins` whose file names begin alike, if nearest neighbours' names often do."""
    nearest = occurrence(start) == 0  # the links come shortest first
    for stems in appearance.stems():
        names = np.unique(stems, return_inverse=True)[1]
        shared = names[start[nearest]] == names[end[nearest]]
        if shared.mean() > NAMED_ALIKE and _divides_classes(names, classes):
            return tie_unless_chained(origins, names)
    return origins


def _divides_classes(groups: np.ndarray, classes: np.ndarray) -> bool:
    """Whether there are many groups, and most rows lie in one that is small for their class."""
    counts = np.bincount(groups)
    small = counts[groups] <= np.bincount(classes)[classes] / FEWEST_IN_CLASS
    return bool(np.count_nonzero(counts) >= FEWEST_FOLDERS and small.mean() > 0.5)


def _clusters(
    start: np.ndarray, end: np.ndarray, distance: np.ndarray, largest: np.ndarray, farthest: float
) -> np.ndarray:
    """Single-linkage clusters that gain no row while the links grow `GAP` times longer."""
    families = clusters = np.arange(len(largest))
    history = []
    for limit in farthest * GAP ** (np.arange(-7 * STEPS, STEPS + 1) / STEPS):
        short = distance <= limit
        clusters = _merged(clusters, start[short], end[short])
        start, end, distance = start[~short], end[~short], distance[~short]
        sizes = np.bincount(clusters)[clusters]
        history.append(sizes)
        if len(history) > STEPS:
            has_gap = sizes == history[-STEPS - 1]
            families = np.where(has_gap & (sizes <= largest), clusters, families)
    return families


def _completed(families: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Families grown along these links, in order, until they have the usual size.

    Where copies are common, some have changed too much to leave a gap. An unrelated row that is
    taken in does little harm.
    """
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


def _links(appearance: Appearance, signatures: np.ndarray) -> tuple[np.ndarray, ...]:
    """Links (start, end, distance) from each row to its nearest, and from its mirror image."""
    # What all rows share says nothing. The mean of a few rows is mostly those rows themselves.
    centre = signatures.mean(0) if len(signatures) > 200 else np.float32(0)
    search, rows = NeighbourSearch(signatures - centre), np.arange(len(signatures))
    found, distance = search.nearest(signatures - centre, NEIGHBOURS, own_rows=rows)
    mirrored = appearance.mirrored(signatures)
    if mirrored is not None:
        more, farther = search.nearest(mirrored - centre, 2, own_rows=rows)
        found, distance = np.hstack([found, more]), np.hstack([distance, farther])
    return rows.repeat(found.shape[1]), found.ravel(), distance.ravel()
