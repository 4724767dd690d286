"""The encoder class of each modality."""

import pkgutil

from heldout.data.encode.base import Encoder

# By name, so that a table never pays for importing Pillow or a tokenizer.
ENCODERS = {
    "table": "heldout.data.encode.table.TableEncoder",
    "images": "heldout.data.encode.images.ImageEncoder",
    "text": "heldout.data.encode.text.TextEncoder",
    "sft": "heldout.data.encode.chat.ChatEncoder",
}


def encoder_class(modality: str) -> type[Encoder]:
    return pkgutil.resolve_name(ENCODERS[modality])
