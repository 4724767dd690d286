"""The names that people give their splits, in file names, folder names and split columns."""

from heldout.data.read.names import words

SPLITS = ("train", "val", "test")
EVAL = "eval"  # which some people call their validation set, and others their test set
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout", "hold", "held"], "test"),
    **dict.fromkeys(["eval", "evaluate", "evaluation"], EVAL),
}
_ENDINGS = ("", "set", "data", "images", "imgs", "split")  # as in `trainset`


def split_of(name: str) -> str:
    """The one split that a name such as `adult_train.csv` or `testset2017` stands for, or ""."""
    stems = {word.removesuffix(ending) for word in words(name) for ending in _ENDINGS}
    found = {SPLIT_NAMES[stem] for stem in stems if stem in SPLIT_NAMES}
    if len(found) > 1:
        found.discard(EVAL)
    if found == {"train", "val"}:  # `train_val` is all but the test set
        return "train"
    return found.pop() if len(found) == 1 else ""


def settle_eval(splits: dict[str, str]) -> dict[str, str]:
    """Replace the split "eval" with "val" if there is a "test" and no "val", else with "test".

    Where it may be the test set, it has to be locked as one.
    """
    found = set(splits.values())
    meant = "val" if "test" in found and "val" not in found else "test"
    return {name: meant if split == EVAL else split for name, split in splits.items()}
