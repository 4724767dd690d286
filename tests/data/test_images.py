import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import ExifTags, Image

import heldout
from heldout.config.data import DataSettings
from heldout.data.encoders.images import ImageEncoder
from heldout.data.io.image_files import image_hashes, read_folder, stored_images
from heldout.data.prepare import prepare
from heldout.data.rows import Rows
from heldout.errors import UserError
from heldout.models.cnn import CNN


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def save(name, image, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(name, **options)


def folder_of(names):
    for seed, name in enumerate(names):
        save(f"data/{name}", noise(8, 8, seed=seed))
    return Path("data")


def left_and_right(count):
    """A bright half on a noisy ground. Mirroring an image would change its class."""
    for seed in range(count):
        pixels, side = noise(12, 12, 3, seed=seed) // 2, ("left", "right")[seed % 2]
        pixels[:, slice(6) if side == "left" else slice(6, None)] += 100
        save(f"data/{side}/test_{seed}.png", pixels)


def stored(arrays):
    return Rows(pa.table({"image": stored_images(arrays)}), ["image"], pa.table({}))


def fit(rows, train=None, **settings):
    train = np.arange(len(rows.table)) if train is None else train
    return ImageEncoder.fit(rows, train, DataSettings(modality="images", **settings))


def encoded(rows, encoder):
    return encoder.inputs(rows, np.arange(len(rows.table))).take(torch.arange(len(rows.table)))


def decoded(folder="data", **settings):
    """The folder's images in the units of 0 to 255."""
    rows = read_folder(Path(folder))
    encoder = fit(rows, **settings)
    mean, scale = torch.tensor([encoder.mean, encoder.scale])[..., None, None]
    return (encoded(rows, encoder) * scale + mean).numpy()


@pytest.mark.parametrize(
    ("names", "labels", "given"),
    [
        ("a/1.png a/test_1.png b/train.PNG", "a a b", None),
        ("car/1.png test/1.png train/1.png", "car test train", None),
        ("a/x/1.png b/y/1.png", "a b", None),
        ("zip/a/1.png zip/b/1.png", "a b", None),
        ("test/a/1.png train/b/1.png valid/a/1.png", "a b a", "test train val"),
        ("Testing/a/1.png seg_train/seg_train/b/1.png", "a b", "test train"),
        ("a/test/1.png a/train/1.png b/train/1.png", "a a b", "test train train"),
        ("test/1.png train/a/1.png", "None a", "test train"),
    ],
)
def test_folders_give_labels_and_splits(names, labels, given):
    rows = read_folder(folder_of(names.split()))
    assert list(map(str, rows.table["label"].to_pylist())) == labels.split()
    assert rows.given is None if given is None else rows.given.tolist() == given.split()


def test_clutter_is_skipped_and_links_are_followed_once():
    folder = folder_of(["a/1.png", "a/._1.png", ".cache/1.png", "__MACOSX/a/1.png"])
    save("elsewhere/1.png", noise(8, 8))
    (folder / "a/notes.txt").touch()
    (folder / "b").symlink_to(Path("elsewhere").absolute())
    (folder / "a/loop").symlink_to(folder.absolute())
    assert read_folder(folder).table["label"].to_pylist() == ["a", "b"]


def test_what_would_be_dropped_is_refused():
    folder = folder_of(["train/a/1.png", "test/a/1.png", "extra/a/1.png"])
    with pytest.raises(UserError, match="'extra'"):
        read_folder(folder)
    (folder / "train/a/2.heic").touch()
    with pytest.raises(UserError, match=r"2\.heic"):
        read_folder(folder)


def test_all_corrupt_images_are_named_even_outside_training():
    folder = folder_of(["a/1.png", "a/cut.jpg", "b/empty.png"])
    (folder / "a/cut.jpg").write_bytes((folder / "a/cut.jpg").read_bytes()[:-40])
    (folder / "b/empty.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"(?s)2 of 3 .*cut\.jpg.*empty\.png"):
        fit(read_folder(folder), np.array([0]))


def test_limits(monkeypatch):
    rows = read_folder(folder_of(["a/1.png"]))
    with pytest.raises(UserError, match="image_size"):
        fit(rows, image_size=5000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(UserError, match=r"1\.png.*exceeds limit"):
        fit(rows)


def test_an_unwritable_cache_is_explained(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "pyproject.toml"))
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        fit(stored(noise(1, 4, 4)))


def test_sizes_and_modes_are_brought_to_one_form():
    for width, mode in zip([20, 30, 40, 50, 60], ["CMYK", "L", "P", "RGB", "RGBA"], strict=True):
        save(f"data/{mode}.tif", Image.new("RGB", (width, 20), (51, 51, 51)).convert(mode))
    assert decoded().shape == (5, 3, 20, 40)
    assert decoded(image_size=10) == pytest.approx(np.full((5, 3, 5, 10), 51), abs=0.01)


def test_large_photographs_are_scaled_down():
    save("data/1.jpg", noise(600, 800, 3))
    assert decoded().shape == (1, 3, 72, 96)


def test_sixteen_bits_are_neither_clipped_nor_rounded():
    values = np.array([[0, 3], [300, 4000]], np.uint16)
    save("data/1.png", values)
    assert decoded()[0, 0] * 257 == pytest.approx(values, abs=0.01)


def test_black_on_transparent_stays_visible():
    save("data/1.png", np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8))
    assert decoded()[0, 0, 0] == pytest.approx([0, 128], abs=0.01)


def test_exif_rotation_is_applied():
    upright, exif = noise(6, 10), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save("data/1.png", np.rot90(upright), exif=exif)
    assert decoded()[0, 0] == pytest.approx(upright, abs=0.01)


def test_an_image_is_known_by_its_contents_so_an_edit_is_seen():
    folder = folder_of(["1.png"])
    shutil.copy(folder / "1.png", folder / "2.png")
    assert len(set(image_hashes(read_folder(folder).table["image"]))) == 1
    assert decoded()[1, 0] == pytest.approx(noise(8, 8), abs=0.01)
    save("data/2.png", np.full((8, 8), 7, np.uint8))
    assert decoded()[1, 0] == pytest.approx(7, abs=0.01)


def test_only_training_images_are_fitted():
    images, train = list(noise(10, 6, 5)), np.arange(4)
    encoder = fit(stored(images), train)
    assert encoder.mean == pytest.approx([np.mean(images[:4])])
    assert encoder.scale == pytest.approx([np.std(images[:4])])
    assert fit(stored([*images[:4], *noise(6, 30, 30, 3)]), train) == encoder
    assert ImageEncoder.from_state(encoder.state()) == encoder


def test_rows_read_from_disk_equal_resident_ones():
    rows, index = stored(noise(300, 4, 5, 3)), np.arange(299, 0, -2)
    resident, mapped = (fit(rows, memory_mb=mb).inputs(rows, index) for mb in (1, 0))
    assert resident.resident.dtype == torch.uint8
    assert mapped.resident is None
    positions = torch.randperm(len(index))
    assert torch.equal(resident.take(positions), mapped.take(positions))
    assert torch.equal(mapped.take(positions), encoded(rows, fit(rows))[index[positions]])


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_moves_each_image_and_mirrors_only_if_asked(flip):
    rows = stored(noise(1, 10, 12, 3).repeat(300, axis=0))
    encoder = fit(rows, flip=flip, translate=0.1)
    x = encoded(rows, encoder)
    padded = torch.nn.functional.pad(x[0], (1, 1, 1, 1), "replicate")
    expected = [padded[:, i : i + 10, j : j + 12] for i in range(3) for j in range(3)]
    expected += [image.flip(2) for image in expected if flip]
    once, again = (encoder.augment(x, torch.Generator().manual_seed(0)) for _ in range(2))
    assert torch.equal(once.unique(dim=0), torch.stack(expected).unique(dim=0))
    assert torch.equal(once, again)
    assert once.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 5, 200), (3, 97, 64)])
def test_the_network_takes_any_size_and_sees_every_corner(shape):
    x = torch.randn(4, *shape, requires_grad=True)
    outputs = CNN(shape, 5, width=4)(x)
    assert outputs.shape == (4, 5)
    outputs.square().sum().backward()
    assert x.grad.abs().sum((0, 1))[[0, 0, -1, -1], [0, -1, 0, -1]].all()


def test_a_table_of_file_names_brings_groups(project):
    folder = folder_of([f"{i}.png" for i in range(60)])
    lines = [f"{i}.png,{'ab'[i % 2]},{i // 3}" for i in range(60)]
    (folder / "labels.csv").write_text("\n".join(["file,label,patient", *lines]))
    data = prepare(DataSettings("data/labels.csv", "images", group="patient"), project)
    assert not set(data.index("train") // 3) & set(data.index("val") // 3)
    assert data.tensors("train")[0].take(torch.arange(2)).shape == (2, 1, 8, 8)
    (folder / "7.png").unlink()
    with pytest.raises(UserError, match=r"7\.png"):
        prepare(DataSettings("data/labels.csv", "images"), project)


def test_the_recipe_learns_a_folder_and_labels_new_images():
    left_and_right(80)
    run = heldout.train("images", data={"source": "data"}, trainer={"max_epochs": 6})
    assert sum(run.summary["rows"].values()) == 80
    for side, number in (("left", 0), ("right", 1)):
        with Image.open(f"data/{side}/test_{number}.png") as image:
            save(f"new/{side}.jpg", image.convert("L").resize((50, 40)))
    heldout.predict(run, "new", "out.csv")
    lines = csv.DictReader(Path("out.csv").read_text().splitlines())
    predicted = {Path(line["image"]).stem: line["prediction"] for line in lines}
    assert predicted == {"left": "left", "right": "right"}


def test_the_fashion_recipe_keeps_a_saved_data_sets_test_split():
    import datasets

    def part(count):
        images = stored_images(noise(count, 28, 28, seed=count)).to_pylist()
        kinds = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(3))
        return datasets.Dataset.from_dict({"image": images, "label": np.arange(count) % 3}, kinds)

    datasets.DatasetDict(train=part(60), test=part(9)).save_to_disk("saved")
    run = heldout.train("fashion", data={"source": "saved"}, trainer={"max_epochs": 1})
    assert [run.summary["rows"][split] for split in ("train", "val", "test")] == [54, 6, 9]
