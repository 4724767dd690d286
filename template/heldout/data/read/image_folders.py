"""What a folder's layout says about its images: their classes and their splits."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from heldout.data.read.split_names import settle_eval, split_of
from heldout.errors import UserError
from heldout_callbacks.findings import listed

SUFFIXES = re.compile(r"\.(png|jpe?g|jpe|jfif|jp2|bmp|gif|tiff?|webp|avif|p[bgpn]m)$", re.I)
_UNREADABLE = re.compile(r"\.(hei[cf]|dcm|svg|jxl|dng|cr[23]|nef|arw)$", re.I)
_NAME_THEM = "--data.source='{train: FOLDER, test: FOLDER}'"

Place = tuple[str, ...]  # the folders between the source and an image


def walk(folder: Path) -> Iterator[Path]:
    """Every image at any depth that is not hidden. An unreadable format is an error."""
    for entry in os.scandir(folder):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        path = folder / entry.name
        if entry.is_dir():
            if not folder.resolve().is_relative_to(path.resolve()):  # else a link that loops
                yield from walk(path)
        elif SUFFIXES.search(entry.name):
            yield path
        elif _UNREADABLE.search(entry.name):
            raise UserError(f"{path} is in a format that cannot be read.\n  Convert it to PNG.")


class Layout:
    """Reads SPLIT/CLASS, CLASS/SPLIT or CLASS, each with any sub-folders below.

    For each place, `split` has its split or "", and `below` its class folder and sub-folders.

    Args:
        folder: The source, for messages.
        places: The folders of its images, such as `("train", "cat")`.
        has_tables: Whether tables give the labels, so that a folder beside the splits is no class.
        strict: Whether to refuse such a folder. Predicting needs no splits.
    """

    def __init__(self, folder: Path, places: list[Place], has_tables: bool, strict: bool) -> None:
        self.folder, self.has_tables, self.strict = folder, has_tables, strict
        self.below = _unwrap({place: place for place in places})
        self.split = dict.fromkeys(self.below, "")
        unwrapped = dict(self.below)
        level = 0 if self._splits_at(0) else 1
        self.split_folders = self._splits_at(level)
        if self.split_folders:
            for place, parts in self.below.items():
                self.split[place] = self.split_folders[parts[level]] if parts[level:] else ""
                self.below[place] = parts[:level] + parts[level + 1 :]
        # Where the splits come first, no one folder could be the whole data set.
        self._tops = {} if self.split_folders and level == 0 else unwrapped
        self.below = _unwrap(self.below)
        self._clear_unlabelled()

    def _splits_at(self, level: int) -> dict[str, str]:
        """Each folder's split, if all at this depth are splits. Next to `car`, `train` is a class.

        Otherwise the result is empty.
        """
        deep = [parts for parts in self.below.values() if parts[level:]]
        splits = {name: split_of(name) for name in sorted({parts[level] for parts in deep})}
        found = set(splits.values())
        if "train" not in found or not found & {"val", "test", "eval"}:
            return {}
        if "" not in found:
            return settle_eval(splits)
        nested = any(len(parts) > 1 and splits[parts[level]] for parts in deep)
        if self.strict and (self.has_tables or nested):
            stray = next(name for name, split in splits.items() if not split)
            raise UserError(
                f"{self.folder} has split folders, and beside them {stray!r}, which is not one.\n"
                f"  Move it away, or name the splits: {_NAME_THEM}"
            )
        return {}

    def _clear_unlabelled(self) -> None:
        """Unlabel the images in a dummy class folder, such as the `test/unknown` loaders demand."""
        classes: dict[str, set[str]] = defaultdict(set)
        for place, parts in self.below.items():
            classes[self.split[place]].update(parts[:1])
        for place, parts in self.below.items():
            own = classes[self.split[place]]
            if parts and len(own) == 1 and not (self.split_folders and own <= classes["train"]):
                filler = re.fullmatch("un(known|label+ed)|images|imgs|all", parts[0], re.I)
                if filler or split_of(parts[0]) not in ("", "train"):
                    self.below[place] = ()

    def require_one_reading(self) -> None:
        """Raise UserError if the folders that would be classes may as well be something else."""
        parents = defaultdict(set)
        for parts in self.below.values():
            if parts[1:]:
                parents[parts[1]].add(parts[0])
        shared = sorted(name for name in parents if len(parents[name]) > 1)
        in_train = [name for name in parents if "train" in map(split_of, parents[name])]
        tops = sorted({parts[0] for parts in self.below.values() if parts})
        recurring = len(shared) > max(1, len(parents) / 2)
        if recurring or len(in_train) == len(parents) > 1:
            raise UserError(
                f"{self.folder} can be read in two ways: the classes are {listed(tops)}, or else "
                f"the folders in them, {listed(sorted(parents))}.\n"
                "  For the first, add --data.drop=subfolder, or --data.group=subfolder if those "
                "are people or objects.\n  For the second, add --data.target=subfolder, or name "
                f"the splits: {_NAME_THEM}\n  To read only one of them, name it: "
                f"--data.source={quote(str(self.folder / tops[0]))}"
            )
        self._require_no_wrapper()

    def _require_no_wrapper(self) -> None:
        """Raise UserError if one folder holds only folders, and others hold images themselves.

        A download may have its classes in `Dataset/`, and a few samples beside that.
        """
        inner: dict[Place, set[Place]] = defaultdict(set)
        for parts in self._tops.values():
            inner[parts[:1]].add(parts[1:2])
        wrappers = [top for top, folders in inner.items() if len(folders) > 1 and () not in folders]
        are_splits = all(
            folder and split_of(folder[0]) for each in inner.values() for folder in each
        )
        if len(wrappers) != 1 or len(inner) == 1 or are_splits:
            return
        place, parts = next(item for item in self._tops.items() if item[1][:1] == wrappers[0])
        path = self.folder.joinpath(*place[: place.index(parts[0]) + 1])
        tops = sorted(top[0] for top in inner if top)
        classes = sorted(folder[0] for folder in inner[wrappers[0]])
        raise UserError(
            f"{self.folder} can be read in two ways: the classes are {listed(tops)}, or else the "
            f"data is in {parts[0]}/, which holds {listed(classes)}.\n"
            f"  For the second, pass --data.source={quote(str(path))}\n"
            "  For the first, add --data.drop=subfolder."
        )


def _unwrap(places: dict[Place, Place]) -> dict[Place, Place]:
    """Leave out the folders that unpacking an archive adds: one around all, or `train/train`."""
    while len({parts[:1] for parts in places.values()}) == 1 and min(map(len, places.values())) > 1:
        places = {place: parts[1:] for place, parts in places.items()}
    children = defaultdict(set)
    for parts in places.values():
        children[parts[:1]].add(parts[1:2])
    return {
        place: parts[1:] if parts and children[parts[:1]] == {parts[:1]} else parts
        for place, parts in places.items()
    }
