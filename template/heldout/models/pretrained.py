"""Loading from Hugging Face, which is an optional extra."""

import importlib
from types import ModuleType
from typing import Any

from heldout.errors import UserError


def text_extra(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UserError(
            f"text needs the package {package}, which is part of heldout's `text` extra.\n"
            "  Install it: pip install 'transformers>=5,<6'"
        ) from None


def load(auto_class: str, name: str, **options: Any) -> Any:
    """`transformers.AUTO_CLASS.from_pretrained(name)`, running no code that comes with a model."""
    transformers = text_extra("transformers")
    transformers.logging.disable_progress_bar()
    loader = getattr(transformers, auto_class)
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot load the pretrained model {name!r}: {str(error).splitlines()[0]}\n"
            "  data.pretrained is a Hub id, or a folder written by save_pretrained."
        ) from None
