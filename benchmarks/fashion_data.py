"""Save Fashion-MNIST's IDX files in the form that the Hugging Face Hub serves it.

    python -m benchmarks.fashion_data /tmp/fashion
    heldout train fashion --data.source=/tmp/fashion

For machines that cannot reach the Hub. Fashion-MNIST is by Zalando Research (MIT licence).
"""

import argparse
import gzip
from pathlib import Path

import datasets
import numpy as np

from heldout.data.read.image_files import stored_images

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist
CLASSES = "T - shirt / top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def read_idx(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The images, uint8 (n, 28, 28), and labels of the part called `train` or `t10k`."""
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return (
        np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28),
        np.frombuffer(labels, np.uint8, offset=8),
    )


def save(out: Path, idx: Path = DEBIAN) -> None:
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=CLASSES.split(","))
    )
    splits = datasets.DatasetDict()
    for split, part in (("train", "train"), ("test", "t10k")):
        images, labels = read_idx(idx, part)
        columns = {"image": stored_images(images).to_pylist(), "label": labels}
        splits[split] = datasets.Dataset.from_dict(columns, features)
    splits.save_to_disk(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Save Fashion-MNIST as a datasets folder.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--idx", type=Path, default=DEBIAN, help="the folder of the IDX files")
    arguments = parser.parse_args()
    save(arguments.out, arguments.idx)
