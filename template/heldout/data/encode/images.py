"""Images as a network sees them: one size, standardized, and moved about in training."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F

from heldout.config.data import DataSettings
from heldout.data.encode.base import Encoder
from heldout.data.encode.pixels import ImageForm, ImageHeader, Pixels, headers
from heldout.data.read.image_files import (
    image_column,
    image_hashes,
    image_names,
    read_images,
    with_hashes,
)
from heldout.data.read.names import match
from heldout.data.read.rows import Rows
from heldout.data.split.appearance import Pictures
from heldout.data.split.hashing import sample
from heldout.data.transfer import send
from heldout.errors import UserError
from heldout.migrations.image_encoders import upgraded_images
from heldout.models.hub import image_preprocessing
from heldout_callbacks import Finding

THUMBNAIL = 12  # `describe` shrinks images to this many pixels a side
BRIGHTNESS_MARGIN = 0.25  # the tolerance around training's brightness range, as a share of it
NOTABLE_SHARE = 0.1  # the share of unfamiliar new images above which to warn
SAMPLED = 2000  # images whose size and depth are looked at
DEPTHS = {"L": "8-bit", "RGB": "8-bit", "I": "16-bit", "F": "floating-point"}


@dataclass(frozen=True)
class ImageInputs:
    pixels: Pixels
    index: np.ndarray
    resident: torch.Tensor | None  # the decoded images at `index`, if they fit in memory
    # (width, channels): broadcasting over whole lines is far faster than over three channels
    mean: torch.Tensor
    scale: torch.Tensor

    def __len__(self) -> int:
        return len(self.index)

    def take(self, positions: torch.Tensor) -> torch.Tensor:
        if self.resident is None:
            batch = torch.from_numpy(self.pixels.read(self.index[positions.cpu().numpy()]))
        else:
            batch = self.resident.index_select(0, send(positions, self.resident.device))
        x = batch.to(self.mean.device).float().sub_(self.mean).div_(self.scale)
        return _channels_first(x)

    def to(self, device: torch.device) -> Self:
        resident = None if self.resident is None else self.resident.to(device)
        mean, scale = self.mean.to(device), self.scale.to(device)
        return replace(self, resident=resident, mean=mean, scale=scale)


@dataclass(frozen=True)
class ImageEncoder(Encoder):
    """One size and scale for all images: a pretrained backbone's, or else the training images'."""

    keys = ("input", "image_size", "flip", "translate", "augment", "pretrained")

    form: ImageForm
    mean: list[float]  # by channel
    scale: list[float]
    flip: bool
    translate: float
    memory_mb: float
    pretrained: str | None
    depths: tuple[str, ...]  # the training images' bit depths, as DEPTHS names them
    brightness: tuple[float, float]  # the darkest and the brightest one's mean

    @classmethod
    def read(cls, source: str, settings: DataSettings, every_row: bool = False) -> Rows:
        # New images may be listed under any heading.
        return read_images(
            source, replace(settings, input=None) if every_row else settings, every_row
        )

    @classmethod
    def select(
        cls, table: pa.Table, candidates: list[str], settings: DataSettings
    ) -> tuple[pa.Table, list[str]]:
        table, name = image_column(table, candidates, settings.input, Path())
        return with_hashes(table, name), [name]

    @classmethod
    def reselect(cls, table: pa.Table, features: list[str], settings: DataSettings) -> pa.Table:
        named = match(features, table.column_names).get(features[0])
        table, name = image_column(table, table.column_names, named, Path())
        return with_hashes(table, name).rename_columns({name: features[0]})

    @classmethod
    def row_names(cls, rows: Rows) -> dict[str, pa.Array]:
        name = rows.features[0]
        paths = image_names(rows.table[name])
        return {name: paths} if paths.null_count < len(paths) else {}

    @classmethod
    def contents(cls, rows: Rows) -> pa.Table:
        table, name = rows.table, rows.features[0]
        hashes = pa.array(image_hashes(table[name]))
        return table.set_column(table.column_names.index(name), name, hashes)

    @classmethod
    def appearance(cls, rows: Rows, settings: DataSettings) -> Pictures:
        column, index = rows.table[rows.features[0]], np.arange(len(rows.table))
        # In the form that training will most likely want, so that images are decoded once.
        form = _form(column, list(headers(column, sample(index, SAMPLED))), settings)
        parts = np.array_split(index, 1 + len(index) * form.height * form.width // 2**21)
        batches = map(Pixels(column, form).read, filter(len, parts))
        return Pictures(batches, image_names(column).to_pylist())

    @classmethod
    def fit(cls, rows: Rows, train: np.ndarray, settings: DataSettings) -> Self:
        if not 0 <= settings.translate <= 0.5:
            raise UserError(
                f"data.translate is {settings.translate}. It is a share of a side, from 0 to 0.5."
            )
        column = rows.table[rows.features[0]]
        seen, name = list(headers(column, sample(train, SAMPLED))), settings.pretrained
        form = _form(column, seen, settings)
        mean, scale, brightness = _statistics(Pixels(column, form), train)
        if name:
            _, mean, scale = image_preprocessing(name)
        options = settings.flip and settings.augment, settings.translate, settings.memory_mb
        depths = tuple(sorted({DEPTHS[each.mode] for each in seen}))
        return cls(form, mean, scale, *options, name, depths, brightness)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        state = upgraded_images(state)
        return replace(cls(**state), form=ImageForm(**state["form"]))

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def arguments(self) -> dict[str, Any]:
        height, width, channels = self.form.shape
        backbone = {"pretrained": self.pretrained} if self.pretrained else {}
        mirror = {"mirror": True} if self.flip else {}
        return {"input_shape": (channels, height, width), **backbone, **mirror}

    @property
    def scoring_batch(self) -> int:
        # On a CPU, batches are fastest while their activations still fit in its cache.
        return min(1024, max(8, 2**17 // (self.form.height * self.form.width)))

    def inputs(self, rows: Rows, index: np.ndarray) -> ImageInputs:
        pixels = Pixels(rows.table[rows.features[0]], self.form)
        megabytes = len(index) * np.prod(self.form.shape) * self.form.dtype.itemsize / 2**20
        resident = torch.from_numpy(pixels.read(index)) if megabytes <= self.memory_mb else None
        mean, scale = torch.tensor([[self.mean], [self.scale]]).repeat(1, self.form.width, 1)
        return ImageInputs(pixels, index, resident, mean, scale)

    def augment(self, x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Move and mirror each image in a single gather. Edge pixels fill what is uncovered."""
        count, channels, height, width = x.shape

        def moved(side: int) -> torch.Tensor:
            most = round(side * self.translate)
            steps = torch.randint(-most, most + 1, (count, 1), generator=generator)
            return (torch.arange(side) + steps).clamp_(0, side - 1)

        lines, columns = moved(height), moved(width)
        if self.flip:
            mirrored = torch.rand(count, 1, generator=generator) < 0.5
            columns = torch.where(mirrored, width - 1 - columns, columns)
        lines, columns = send(lines * width, x.device), send(columns, x.device)
        source = (lines[:, :, None] + columns[:, None, :]).view(count, -1, 1)
        pixels = x.permute(0, 2, 3, 1).reshape(count, -1, channels)
        pixels = pixels.gather(1, source.expand_as(pixels))
        return _channels_first(pixels.view(count, height, width, channels))

    def findings(self, rows: Rows, train: np.ndarray) -> list[Finding]:
        message = f"{' and '.join(self.depths)} images were brought to one scale."
        fix = "if they were exported on other scales, export all at one depth"
        note = Finding("mixed-bit-depths", "data", "note", rows.features[0], message, fix)
        return [note] if len(self.depths) > 1 else []

    def check_new(self, rows: Rows) -> list[Finding]:
        name, index = rows.features[0], sample(np.arange(len(rows.table)), SAMPLED)
        column = rows.table[name]
        pixels, (dark, bright) = Pixels(column, self.form), self.brightness
        unknown = np.mean([DEPTHS[each.mode] not in self.depths for each in headers(column, index)])
        levels = np.array([pixels.read(row).mean() for row in index[:, None]])
        margin = BRIGHTNESS_MARGIN * (bright - dark)
        outside = np.mean((levels < dark - margin) | (levels > bright + margin))
        if unknown:
            message = f"{unknown:.0%} of the images have a bit depth that no training image had."
        elif outside > NOTABLE_SHARE:
            message = f"{outside:.0%} of the images are far darker or brighter than in training."
        else:
            return []
        fix = "export them as the training images were"
        return [Finding("unfamiliar-images", "data", "warning", name, message, fix)]

    def metadata(self, rows: Rows, index: np.ndarray) -> dict[str, np.ndarray]:
        sizes = [(each.width, each.height) for each in headers(rows.table[rows.features[0]], index)]
        return {"resolution": np.array(sizes)} if len(sizes) == len(index) else {}

    def describe(self, rows: Rows, index: np.ndarray) -> tuple[np.ndarray, list[str]]:
        parts = np.array_split(index, 1 + len(index) // (4 * self.scoring_batch))
        batches = (self.inputs(rows, part).take(torch.arange(len(part))) for part in parts)
        small = torch.cat([F.adaptive_avg_pool2d(images, THUMBNAIL) for images in batches])
        summary = [small.mean((1, 2, 3)), small.std((1, 2, 3)), small.diff().abs().mean((1, 2, 3))]
        summary.append(small.mean((2, 3)).diff().sum(1))
        pixels = F.adaptive_avg_pool2d(small, 6).flatten(1)
        names = ["brightness", "contrast", "detail", "colour", *["layout"] * pixels.shape[1]]
        return torch.cat([torch.stack(summary, 1), pixels], 1).numpy(), names


def _form(column: pa.ChunkedArray, seen: list[ImageHeader], settings: DataSettings) -> ImageForm:
    """The form of the images that were `seen`, or else the one that the backbone expects."""
    side = settings.image_size
    form = ImageForm.typical(column, seen, side)
    if not settings.pretrained:
        return form
    height, width = image_preprocessing(settings.pretrained)[0]
    return replace(form, height=side or height, width=side or width, mode="RGB")


def _channels_first(x: torch.Tensor) -> torch.Tensor:
    """A channels_last view, or a copy on Apple GPUs, where that gives BatchNorm wrong gradients."""
    x = x.permute(0, 3, 1, 2)
    return x.contiguous() if x.is_mps else x


def _statistics(
    pixels: Pixels, index: np.ndarray
) -> tuple[list[float], list[float], tuple[float, float]]:
    """Each channel's mean and standard deviation, and the darkest and brightest image's mean."""
    height, width, channels = pixels.form.shape
    step = max(1, 2**20 // (height * width * channels))
    sums, squares = np.zeros((2, width * channels))
    levels = []
    for start in range(0, len(index), step):
        lines = pixels.read(index[start : start + step]).reshape(-1, len(sums)).astype(np.float64)
        levels += lines.reshape(-1, height * len(sums)).mean(axis=1).tolist()
        sums += lines.sum(axis=0)
        squares += np.einsum("ij,ij->j", lines, lines)
    mean, square = np.reshape([sums, squares], (2, width, -1)).mean(axis=1) / (len(index) * height)
    variance = square - mean**2
    varies = variance > 1e-12 * square
    scale = np.sqrt(np.where(varies, variance, 1))
    return mean.tolist(), scale.tolist(), (min(levels), max(levels))
