"""Loading models and tokenizers with transformers, which is an optional extra."""

import importlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from heldout.errors import UserError

USUAL_IMAGE_SIDE = 224  # ImageNet's, for a backbone that names no size


def extra(package: str) -> ModuleType:
    """An optional package, or a UserError that says how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError:
        name, wanted = ("sft", "peft") if package == "peft" else ("text", "'transformers>=5,<6'")
        raise UserError(
            f"this model needs {package}, from heldout's `{name}` extra.\n"
            f"  Install it: pip install {wanted}"
        ) from None


def load(auto_class: str, name: str, **options: Any) -> Any:
    """`transformers.AUTO_CLASS.from_pretrained(name)`, running no code that comes with a model."""
    loader = getattr(extra("transformers"), auto_class)
    if auto_class.startswith("AutoModel"):
        # Else it may fetch compiled layers from the Hub, and give other numbers than it does when
        # it is rebuilt from a checkpoint.
        options["use_kernels"] = False
    with _loading(name):
        return loader.from_pretrained(name, trust_remote_code=False, **options)


def pin(name: str) -> tuple[str, str | None]:
    """Return (absolute path, None) for a folder, or (Hub id, commit), to reload the same model."""
    folder = Path(name)
    if folder.is_dir():
        return str(folder.resolve()), None
    with _loading(name):
        # The cache keeps a model's files in a folder that is named for their commit.
        return name, Path(extra("transformers").utils.cached_file(name, "config.json")).parent.name


@lru_cache(maxsize=1)
def stored_tokenizer(files: tuple[tuple[str, str], ...]) -> Any:
    """Rebuild a tokenizer from the (file name, text) pairs that its `save_pretrained` wrote."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files:
            Path(folder, Path(name).name).write_text(text, "utf-8")
        return load("AutoTokenizer", folder)


def image_preprocessing(name: str) -> tuple[tuple[int, int], list[float], list[float]]:
    """A backbone's input (height, width), and its per-channel mean and std on a 0 to 255 scale."""
    with _loading(name):  # read the JSON, since loading the image processor needs torchvision
        path = extra("transformers").utils.cached_file(name, "preprocessor_config.json")
        own = json.loads(Path(path or Path(name, "preprocessor_config.json")).read_text())
    size = own.get("size", USUAL_IMAGE_SIDE)
    if own.get("do_center_crop", True) and own.get("crop_size"):
        size = own["crop_size"]
    sides: Any = size if isinstance(size, dict) else {"shortest_edge": size}
    side = sides.get("shortest_edge", USUAL_IMAGE_SIDE)
    unit = own.get("rescale_factor", 1 / 255) if own.get("do_rescale", True) else 1
    values = own.get("image_mean", 0.5), own.get("image_std", 0.5)
    values = values if own.get("do_normalize", True) else (0, 1)
    mean, scale = ((np.broadcast_to(value, 3) / unit).tolist() for value in values)
    return (sides.get("height", side), sides.get("width", side)), mean, scale


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' progress bars and warnings, such as that of unused head weights."""
    logging = extra("transformers").logging
    before, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    with quietly():
        try:
            yield
        except (OSError, ValueError, ImportError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"cannot load the pretrained model {name!r}: {reason}\n"
                "  data.pretrained is a transformers model for this kind of data: a Hub id, or a "
                "folder written by save_pretrained."
            ) from None
