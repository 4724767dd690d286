"""What a folder's layout says about its images: their classes and their splits."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from heldout.data.read.names import words
from heldout.errors import UserError
from heldout_callbacks.findings import listed

SUFFIXES = re.compile(r"\.(png|jpe?g|jpe|jfif|jp2|bmp|gif|tiff?|webp|avif|p[bgpn]m)$", re.I)
_UNREADABLE = re.compile(r"\.(hei[cf]|dcm|svg|jxl|dng|cr[23]|nef|arw)$", re.I)
_SPLIT_WORDS = {
    "train": "train(ing|val)?",
    "val": "val|valid|validate|validation|dev",
    "test": "test(ing)?|h[eo]ld(out)?",
    "eval": "eval|evaluate|evaluation",
}
_NAME_THEM = "--data.source='{train: FOLDER, test: FOLDER}'"

Place = tuple[str, ...]  # the folders between the source and an image


def walk(folder: Path) -> Iterator[Path]:
    """Every image at any depth, but for hidden ones."""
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

    Args:
        folder: The source, for messages.
        places: The folders of its images, such as `("train", "cat")`.
        has_tables: Whether tables give the labels, so that a folder beside the splits is no class.
        strict: Whether to refuse such a folder. Predicting needs no splits.
    """

    def __init__(self, folder: Path, places: list[Place], has_tables: bool, strict: bool) -> None:
        self.folder, self.has_tables, self.strict = folder, has_tables, strict
        self.below = _unwrap({place: place for place in places})  # CLASS and what follows it
        self.split = dict.fromkeys(self.below, "")
        self.split_folders: dict[str, str] = {}
        for level in (0, 1):
            if self.split_folders:
                break
            self.split_folders = self._splits_at(level)
            for place, parts in self.below.items() if self.split_folders else ():
                self.split[place] = self.split_folders[parts[level]] if parts[level:] else ""
                self.below[place] = parts[:level] + parts[level + 1 :]
        self.below = _unwrap(self.below)
        self._clear_unlabelled()

    def _splits_at(self, level: int) -> dict[str, str]:
        """Beside `car`, a folder called `train` is a class."""
        deep = [parts for parts in self.below.values() if parts[level:]]
        splits = {name: _split_of(name) for name in sorted({parts[level] for parts in deep})}
        found = set(splits.values())
        if "train" not in found or not found & {"val", "test", "eval"}:
            return {}
        if "" not in found:
            # `eval` means either. Where it may be the test set, it is locked.
            meant = "val" if "test" in found and "val" not in found else "test"
            return {name: meant if split == "eval" else split for name, split in splits.items()}
        nested = any(len(parts) > 1 and splits[parts[level]] for parts in deep)
        if self.strict and (self.has_tables or nested):
            stray = next(name for name, split in splits.items() if not split)
            raise UserError(
                f"{self.folder} has split folders, and beside them {stray!r}, which is not one.\n"
                f"  Move it away, or name the splits: {_NAME_THEM}"
            )
        return {}

    def _clear_unlabelled(self) -> None:
        """Loaders demand a class folder, so unlabelled images lie in `test/unknown` or the like."""
        classes: dict[str, set[str]] = defaultdict(set)
        for place, parts in self.below.items():
            classes[self.split[place]].update(parts[:1])
        for place, parts in self.below.items():
            own = classes[self.split[place]]
            if parts and len(own) == 1 and not (self.split_folders and own <= classes["train"]):
                filler = re.fullmatch("un(known|label+ed)|images|imgs|all", parts[0], re.I)
                if filler or _split_of(parts[0]) not in ("", "train"):
                    self.below[place] = ()

    def require_one_reading(self) -> None:
        """Stop where the folders that would be classes may as well be splits or batches."""
        parents = defaultdict(set)
        for parts in self.below.values():
            if parts[1:]:
                parents[parts[1]].add(parts[0])
        shared = sorted(name for name in parents if len(parents[name]) > 1)
        in_train = [name for name in parents if "train" in map(_split_of, parents[name])]
        tops = sorted({parts[0] for parts in self.below.values() if parts})
        recurring = len(shared) > max(1, len(parents) / 2)
        if recurring or len(in_train) == len(parents) > 1:
            raise UserError(
                f"{self.folder} can be read in two ways: the classes are {listed(tops)}, or else "
                f"the folders in them, {listed(sorted(parents))}.\n"
                "  For the first, add --data.drop=subfolder, or --data.group=subfolder if those "
                "are people or objects.\n  For the second, add --data.target=subfolder, or name "
                f"the splits: {_NAME_THEM}"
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


def _split_of(name: str) -> str:
    """The split in a name such as `val`, `seg_train`, `trainingSet` or `test2017`, if any."""
    for split, spellings in _SPLIT_WORDS.items():
        pattern = f"({spellings})(set|data|images|imgs|split)?"
        if any(re.fullmatch(pattern, word) for word in words(name)):
            return split
    return ""
