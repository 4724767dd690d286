"""One class for each modality: how its sources are read, and how its rows become tensors."""

import pkgutil

from heldout.data.encoders.base import Encoder

# By name, so that a table never pays for importing Pillow or a tokenizer.
ENCODERS = {
    "table": "heldout.data.encoders.table.TableEncoder",
    "images": "heldout.data.encoders.images.ImageEncoder",
    "text": "heldout.data.encoders.text.TextEncoder",
}


def encoder_class(modality: str) -> type[Encoder]:
    return pkgutil.resolve_name(ENCODERS[modality])
