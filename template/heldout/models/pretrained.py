"""What the pretrained networks share, and loading from Hugging Face, which is an optional extra."""

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from heldout.data.transfer import sharded_like
from heldout.errors import UserError

# Adam moves each weight by about the learning rate, which is small for fine-tuning. Multiplying
# the new head's output lets it learn that much faster than the encoder, in one parameter group.
HEAD_GAIN = 10


class Pretrained(nn.Module):
    """A pretrained `encoder` and a linear head. A subclass gives `features`, and calls `add_head`.

    Args:
        pretrained: A Hub id or a `save_pretrained` folder.
        config: Given when a run is loaded: the weights then come from its checkpoint.
    """

    def __init__(self, pretrained: str | None, config: dict[str, Any] | None) -> None:
        super().__init__()
        if pretrained is None:
            raise UserError("this network needs an encoder.\n  Name one: --data.pretrained=ID")
        if config is None:
            self.encoder = load("AutoModel", pretrained, dtype=torch.float32)
        else:
            transformers = extra("transformers")
            settings = transformers.AutoConfig.for_model(**config)
            self.encoder = transformers.AutoModel.from_config(settings, trust_remote_code=False)
        if getattr(self.encoder.config, "is_encoder_decoder", False):
            raise UserError(f"{pretrained} also has a decoder.\n  Choose an encoder alone.")
        self.head_is_new = True

    def features(self, inputs: Tensor) -> Tensor:
        """One vector for each row."""
        raise NotImplementedError

    def add_head(self, width: int, outputs: int, dropout: float) -> None:
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(width, outputs)
        with torch.no_grad():
            self.head.weight /= HEAD_GAIN
            self.head.bias.zero_()
        self.train()  # Hugging Face loads in eval mode, and Lightning's `fit` would leave it so

    def forward(self, inputs: Tensor, features: bool = False) -> Tensor:
        pooled = self.features(inputs)
        return pooled if features else self.head(self.dropout(pooled)) * HEAD_GAIN

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps its pretrained statistics, with which the head was fitted."""
        super().train(mode)
        for layer in self.encoder.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        return self

    @torch.no_grad()
    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        for part in self.modules():
            getattr(part, "reshard", lambda: None)()  # FSDP would discard a gathered weight
        for own, value in ((self.head.weight, weight), (self.head.bias, bias)):
            own.copy_(sharded_like(own, value.to(own.device) / HEAD_GAIN))
        self.head_is_new = False

    def configure_callbacks(self) -> list[Any]:
        from heldout.models.head_first import HeadFirst  # predicting needs no Lightning

        return [HeadFirst()]

    def fitted_arguments(self) -> dict[str, Any]:
        return {"config": json.loads(self.encoder.config.to_json_string(use_diff=False))}

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self.head_is_new = False  # a run that resumes, or starts from another
        super()._load_from_state_dict(*arguments)


def extra(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UserError(
            f"text and pretrained models need {package}, from heldout's `text` extra.\n"
            "  Install it: pip install 'transformers>=5,<6'"
        ) from None


def load(auto_class: str, name: str, **options: Any) -> Any:
    """`transformers.AUTO_CLASS.from_pretrained(name)`, running no code that comes with a model."""
    loader = getattr(extra("transformers"), auto_class)
    with _loading(name):
        return loader.from_pretrained(name, trust_remote_code=False, **options)


def image_preprocessing(name: str) -> tuple[tuple[int, int], list[float], list[float]]:
    """A backbone's own height and width, and its channels' mean and scale in units of 0 to 255."""
    with _loading(name):  # its image processor would need torchvision
        path = extra("transformers").utils.cached_file(name, "preprocessor_config.json")
        own = json.loads(Path(path or Path(name, "preprocessor_config.json")).read_text())
    size = (own.get("do_center_crop", True) and own.get("crop_size")) or own.get("size", 224)
    sides: Any = size if isinstance(size, dict) else {"shortest_edge": size}
    height, width = (sides.get(key, sides.get("shortest_edge", 224)) for key in ("height", "width"))
    unit = own.get("rescale_factor", 1 / 255) if own.get("do_rescale", True) else 1
    values = own.get("image_mean", 0.5), own.get("image_std", 0.5)
    values = values if own.get("do_normalize", True) else (0, 1)
    mean, scale = ((np.broadcast_to(value, 3) / unit).tolist() for value in values)
    return (height, width), mean, scale


@contextmanager
def _loading(name: str) -> Iterator[None]:
    logging = extra("transformers").logging
    logging.disable_progress_bar()
    before = logging.get_verbosity()
    logging.set_verbosity_error()  # else it prints a table of the old head's unused weights
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"cannot load the pretrained model {name!r}: {str(error).strip().splitlines()[0]}\n"
            "  data.pretrained is a transformers model for this kind of data: a Hub id, or a "
            "folder written by save_pretrained."
        ) from None
    finally:
        logging.set_verbosity(before)
