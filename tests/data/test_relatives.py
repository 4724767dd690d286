"""Images and texts are known by what they show, and their families stay in one split."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from benchmarks.planted import shapes
from heldout.config.data import DataSettings
from heldout.data.prepare import prepare
from heldout.data.split.appearance import Pictures
from heldout.data.split.near_duplicates import find_families
from tests.data.tables import SIDES, checks, prepared


def scenes(count, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 255, (count, 6, 6, 3), np.uint8)
    return [Image.fromarray(each).resize((32, 32), Image.Resampling.BICUBIC) for each in coarse]


def saved(folder, images, families=None, path="{label}/{number:03}.png"):
    """The prepared folder, and the families in each split. A family has one label."""
    files = {}
    for number, image in enumerate(images):
        family = number if families is None else families[number]
        file = Path(folder, path.format(label="ab"[family % 2], number=number, family=family))
        file.parent.mkdir(parents=True, exist_ok=True)
        image.save(file)
        files[str(file.absolute())] = family
    data = prepare(DataSettings(folder, "images"), Path.cwd())
    family = np.array([files[each["path"]] for each in data.rows.table["image"].to_pylist()])
    return data, {split: set(family[data.index(split)]) for split in SIDES}


def parted(families):
    return families["train"] & (families["val"] | families["test"])


def sentences(count, seed=0):
    words = np.random.default_rng(seed).integers(0, 200, (count, 7))
    texts = [" ".join(f"Word{number}," for number in row) for row in words]
    return pd.DataFrame({"text": texts, "y": np.where(words[:, 0] % 2, "odd", "even")})


def texts(frame, name="data.csv", **keys):
    data = prepared(frame, name, modality="text", **keys)
    return data, {split: set(frame.index[data.index(split)]) for split in SIDES}


def test_images_are_known_after_resizing_and_encoding_and_others_are_not():
    first, before = saved("first", scenes(80))
    assert "relatives-together" not in checks(first)
    larger = [image.resize((50, 44)) for image in scenes(80)][:9:-1]
    second, after = saved("second", larger, range(79, 9, -1), "{label}/{number:03}.jpg")
    assert after == {split: rows - set(range(10)) for split, rows in before.items()}
    assert set(second.row_ids("test")) <= set(first.row_ids("test"))
    assert not set(saved("other", scenes(80, 1))[0].row_ids("test")) & set(first.row_ids("test"))


def noisy(image, number):
    noise = np.random.default_rng(number).normal(0, 12, (32, 32, 3))
    return Image.fromarray((np.roll(image, number // 3, 1) + noise).clip(0, 255).astype(np.uint8))


FAMILIES = {
    "mirrored": lambda image: [image, ImageOps.mirror(image), image.resize((20, 20))],
    "frames": lambda image: [noisy(image, number) for number in range(10)],
    "repeated": lambda image: [image] * 12,
}


@pytest.mark.parametrize("made", FAMILIES.values(), ids=FAMILIES)
def test_pictures_made_from_one_stay_together(made):
    pairs = [(copy, number) for number, image in enumerate(scenes(40)) for copy in made(image)]
    data, families = saved("pictures", *zip(*pairs, strict=True))
    assert not parted(families)
    assert "relatives-together" in checks(data)


def test_a_patients_folder_stays_together():
    data, families = saved(
        "scans", scenes(90), np.arange(90) // 3, "{label}/p{family}/{number}.png"
    )
    assert not parted(families)
    assert "relatives-together" in checks(data)


def test_mirrored_copies_are_found_in_a_large_set_that_has_closer_copies_too():
    mirrored = [each for image in scenes(260) for each in (image, ImageOps.mirror(image))]
    twice = np.stack(mirrored).repeat(2, axis=0)
    pictures = Pictures([twice + np.random.default_rng(0).normal(0, 8, twice.shape)], [])
    likely = find_families(pictures, pictures.signatures(), np.zeros(1040, int))[1].reshape(-1, 4)
    assert (likely == likely[:, :1]).all()
    assert len(set(likely[:, 0])) > 200


def test_distinct_pictures_of_a_few_kinds_are_not_made_into_a_few_families():
    frame = shapes(np.random.default_rng(0))
    pictures = Pictures([np.stack(frame.image)[..., None]], [])
    likely = find_families(pictures, pictures.signatures(), frame.y.to_numpy())[1]
    assert len(set(likely)) > len(frame) / 2


def test_look_alikes_do_not_chain_all_patients_into_one_family():
    images = scenes(120)
    images[2:-3:3] = [noisy(image, 0) for image in images[3::3]]
    families = saved("scans", images, np.arange(120) // 3, "{label}/p{family}/{number}.png")[1]
    assert not parted(families)
    assert [len(families[split]) for split in SIDES] == pytest.approx([28, 6, 6], abs=3)


def test_names_tie_frames_that_have_drifted_too_far_to_be_near_copies():
    walks = [zip(scenes(4, seed), scenes(4, seed)[1:], strict=False) for seed in range(20)]
    frames = [Image.blend(a, b, part) for walk in walks for a, b in walk for part in (0, 0.5)]
    path = "{label}/video{family}_{number}.png"
    assert not parted(saved("frames", frames, np.arange(120) // 6, path)[1])


def test_texts_are_known_after_cleaning_and_others_are_not():
    first, before = texts(sentences(200))
    cleaned = sentences(200).sample(frac=1, random_state=0)
    cleaned["text"] = "subject " + cleaned.text.str.lower().str.replace(",", "")
    assert texts(cleaned, "clean.csv")[1] == before
    other = texts(sentences(200, 1), "other.csv")[0]
    assert not set(other.row_ids("test")) & set(first.row_ids("test"))


def test_another_text_column_of_the_same_rows_keeps_the_split():
    frame = sentences(200).assign(review=sentences(200, 1).text)
    assert texts(frame, input="text")[1] == texts(frame, input="review")[1]


@pytest.mark.parametrize("prefixes", [["", "RE: ", "Fwd: RE: "], [""] * 12])
def test_texts_made_from_one_stay_together(prefixes):
    frame = sentences(40)
    data, families = texts(pd.concat([frame.assign(text=each + frame.text) for each in prefixes]))
    assert not parted(families)
    assert "relatives-together" in checks(data)


@pytest.mark.parametrize("filler", ["", "no comment"])
def test_empty_and_stock_texts_are_split_like_any_rows(filler):
    frame = sentences(300)
    frame.loc[:99, "text"] = filler
    counts = [len(rows & set(range(100))) for rows in texts(frame)[1].values()]
    assert counts == pytest.approx([70, 15, 15], abs=9)


@pytest.mark.parametrize(
    ("prefix", "check"), [("", "validation-in-training"), ("RE: ", "near-copies")]
)
def test_a_given_split_is_checked(prefix, check):
    frame = sentences(100).assign(part="train")
    replies = frame[:30].assign(text=prefix + frame.text, part="val")
    data, _ = texts(pd.concat([frame, replies]), split="part", test_share=0)
    (finding,) = [each for each in data.findings if each.severity != "note"]
    assert (finding.check, finding.where) == (check, "val")
    assert "as one source" in finding.fix
