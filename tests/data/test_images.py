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
from heldout.data.encode.images import ImageEncoder
from heldout.data.prepare import prepare
from heldout.data.read.image_files import image_hashes, stored_images
from heldout.data.read.rows import Rows
from heldout.data.transfer import send
from heldout.errors import UserError
from heldout.models.cnn import CNN
from tests.data.tables import trained


def read_folder(folder, every_row=False, **settings):
    return ImageEncoder.read(str(folder.absolute()), DataSettings(**settings), every_row)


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
        ("eval/a/1.png train/b/1.png", "a b", "test train"),
        ("eval/a/1.png holdout/a/1.png train/b/1.png", "a a b", "val test train"),
        ("testSet/a/1.png trainingSet/trainingSet/b/1.png", "a b", "test train"),
        ("train2017/img/a/1.png val2017/img/b/1.png", "a b", "train val"),
        ("test/test/1.png train/a/1.png train/b/1.png", "None a b", "test train train"),
        ("test/unknown/1.png train/a/1.png", "None a", "test train"),
        (
            "test/train/1.png train/car/1.png train/train/1.png",
            "train car train",
            "test train train",
        ),
    ],
)
def test_folders_give_labels_and_splits(names, labels, given):
    rows = read_folder(folder_of(names.split()))
    assert list(map(str, rows.table["label"].to_pylist())) == labels.split()
    assert rows.given is None if given is None else rows.given.tolist() == given.split()


def test_what_was_taken_as_classes_and_splits_is_said():
    (note,) = read_folder(folder_of(["eval/a/1.png", "train/a/1.png", "train/b/1.png"])).findings
    assert note.message == "Classes: a, b. Splits: eval/ is test, train/ is train."


@pytest.mark.parametrize(
    "names",
    [
        "2023/a/1.png 2023/b/1.png 2024/a/1.png 2024/b/1.png",
        "train/a/1.png train/b/1.png new/1.png",
    ],
)
def test_a_layout_with_two_readings_is_refused_until_one_is_chosen(names):
    folder = folder_of(names.split())
    with pytest.raises(UserError, match=r"(?s)two ways.*data\.target=subfolder"):
        read_folder(folder, target="label")
    assert "a, b" not in read_folder(folder, drop=["subfolder"]).findings[0].message
    assert read_folder(folder, target="subfolder").findings[0].message == "Classes: a, b."
    assert len(read_folder(folder, every_row=True).table) == len(names.split())


def test_a_labelled_test_folder_is_read_beside_a_listed_train_folder():
    folder = folder_of(["train/1.png", "train/2.png", "train/3.png", "test/a/1.png"])
    (folder / "train/metadata.csv").write_text("file_name,kind\n2.png,b\n1.png,a\n")
    rows = read_folder(folder, target="kind")
    assert rows.table["kind"].to_pylist() == ["b", "a", "a"]
    assert rows.given.tolist() == ["train", "train", "test"]
    assert "1 of 4 images are not listed" in rows.findings[-1].message


def test_every_image_is_predicted_whatever_a_listing_leaves_out():
    folder = folder_of(["1.png", "2.png", "more/3.png"])
    (folder / "metadata.csv").write_text("file_name,label\n./2.png,b\n")
    images = read_folder(folder, every_row=True).table["file_name"].to_pylist()
    assert [Path(image["path"]).name for image in images] == ["2.png", "1.png", "3.png"]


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
    assert decoded()[0, 0] * 4095 / 255 == pytest.approx(values, abs=0.01)


@pytest.mark.parametrize(
    ("white", "kind"), [(1, np.float32), (4095, np.uint16), (65535, np.uint16)]
)
@pytest.mark.parametrize("deep", [0, 1, 3, 4])
def test_a_picture_is_the_same_at_any_depth_whichever_depths_trained(white, kind, deep):
    picture = noise(8, 8)
    for number in range(5):
        exported = np.dstack([picture] * 3)
        save(
            f"data/{number}.tif",
            (picture / 255 * white).astype(kind) if number < deep else exported,
        )
    save("data/5.tif", (picture / 255 * white).astype(kind))
    rows = read_folder(Path("data"))
    encoder = fit(rows, np.arange(4))
    x = encoded(rows, encoder)
    assert (x - x[0]).abs().max() < 0.03
    unfamiliar = [finding.check for finding in encoder.check_new(rows)]
    assert unfamiliar == ["unfamiliar-images"] * (deep in (0, 4))


def test_a_first_release_encoder_scales_sixteen_bits_as_it_did():
    save("data/1.png", values := np.array([[0, 3], [300, 4000]], np.uint16))
    state = {"form": {"height": 2, "width": 2, "mode": "F"}, "mean": [0.0], "scale": [1.0]}
    encoder = ImageEncoder.from_state(state | {"flip": False, "translate": 0, "memory_mb": 1})
    rows = read_folder(Path("data"))
    assert np.array_equal(encoded(rows, encoder)[0, 0], values.astype(np.float32) / 257)
    assert not encoder.check_new(rows)


def test_new_images_on_another_scale_are_reported():
    encoder = fit(stored(noise(20, 8, 8)))
    assert not encoder.check_new(stored(noise(20, 8, 8, seed=1)))
    assert (
        "100% of the images are far darker"
        in encoder.check_new(stored(noise(5, 8, 8) // 16))[0].message
    )


def test_apple_gpus_get_neither_channels_last_nor_a_copy_that_does_not_wait(monkeypatch):
    class Source:
        def to(self, device, non_blocking):
            return non_blocking

    assert [send(Source(), torch.device(kind)) for kind in ("mps", "cuda")] == [False, True]
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    rows = stored(noise(4, 8, 8, 3))
    x = encoded(rows, fit(rows))
    assert x.is_contiguous()
    assert fit(rows).augment(x, torch.Generator()).is_contiguous()
    net, layouts = CNN((3, 8, 8), 2, width=4), []
    for layer in (m for m in net.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        layer.register_forward_pre_hook(lambda _, given: layouts.append(given[0].is_contiguous()))
    net(x.to(memory_format=torch.channels_last))
    assert layouts == [True] * 6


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


@pytest.mark.parametrize(("flip", "augment"), [(True, True), (True, False), (False, True)])
def test_a_network_trained_on_mirrors_gives_an_image_and_its_mirror_one_answer(flip, augment):
    folder = folder_of([f"{'ab'[i % 2]}/{i}.png" for i in range(20)])
    settings = DataSettings(str(folder), "images", flip=flip, augment=augment)
    arguments = prepare(settings, Path.cwd()).encoder.arguments
    net, x = CNN(outputs=5, dropout=0, **arguments), torch.randn(4, *arguments["input_shape"])
    assert not torch.allclose(net(x), net(x.flip(3)))
    assert torch.allclose(net.eval()(x), net(x.flip(3))) == (flip and augment)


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
    run = trained("fashion", {"data.source": "saved", "trainer.max_epochs": 1, "model.width": 4})
    assert [run.summary["rows"][split] for split in ("train", "val", "test")] == [54, 6, 9]


def test_images_that_were_saved_without_paths_have_no_names():
    cells = [
        {"bytes": each["bytes"], "path": None} for each in stored_images(noise(2, 4, 4)).to_pylist()
    ]
    table = ImageEncoder.select(pa.table({"image": cells}), ["image"], DataSettings())[0]
    assert ImageEncoder.row_names(Rows(table, ["image"], pa.table({}))) == {}


@pytest.mark.parametrize("beside", ["Examples/0.png", "preview.png"])
@pytest.mark.parametrize("inner", [["a", "b"], ["train/a", "train/b", "test/a", "test/b"]])
def test_a_data_set_in_a_wrapper_folder_is_offered(beside, inner):
    folder = folder_of([*(f"Dataset/{name}/0.png" for name in inner), beside])
    with pytest.raises(UserError, match=r"two ways(?s:.*)--data\.source=\S+/data/Dataset\n"):
        read_folder(folder)
    assert set(read_folder(folder / "Dataset").table["label"].to_pylist()) == {"a", "b"}


@pytest.mark.parametrize("spelling", ["p{}", "p{}.png"])
def test_a_table_that_names_images_without_folder_or_extension_is_told_what_to_write(spelling):
    folder = folder_of(f"train/p{n}.png" for n in range(6))
    lines = [f"{n % 2},{spelling.format(n)}\n" for n in range(6)]
    (folder / "train.csv").write_text("".join(["label,id\n", *lines]))
    with pytest.raises(UserError, match="relative to the table's own folder, and with its ext"):
        prepare(DataSettings("data/train.csv", "images"), Path.cwd())


def test_a_hub_data_set_may_keep_its_images_in_a_zip(monkeypatch):
    import datasets

    folder = folder_of(["a.png", "b.png"])
    archive = shutil.make_archive("train", "zip", folder)
    paths = [{"bytes": None, "path": f"zip://{name}.png::{archive}"} for name in "ab"]
    features = datasets.Features({"image": datasets.Image()})
    table = pa.table({"image": paths}, features.arrow_schema)
    monkeypatch.setattr("datasets.load_dataset", lambda *_: datasets.Dataset(table))
    images = ImageEncoder.read("owner/set", DataSettings()).table["image"]
    assert np.array_equal(image_hashes(images), image_hashes(read_folder(folder).table["image"]))
