"""Problems with a known cause, and healthy controls. Each is drawn anew from a seed."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn import datasets

NETWORKS = "benchmarks.networks"
PROBLEMS = {}  # by name: the cause or None, and a function from a generator to rows and keys


def plant(cause, name, rows, **keys):
    """`rows` takes a numpy generator. In a key, __ stands for a dot."""
    PROBLEMS[f"{cause or 'healthy'}/{name}"] = cause, rows, keys


def build(name, rows, keys, seed, folder):
    """Write the problem's data, and return its recipe's name and keys."""
    frame = rows(np.random.default_rng([seed, *name.encode()]))
    keys = {key.replace("__", "."): value for key, value in keys.items()} | {"seed": seed}
    if "image" in frame:
        for number, row in enumerate(frame.to_dict("records")):
            path = Path(folder, "images", row.get("part", ""), str(row["y"]), f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(row["image"].clip(0, 255).astype(np.uint8)).save(path)
        small = {"model.width": 8, "model.depth": 2} if "model" not in keys else {}
        keys = {"trainer.max_epochs": 12, **small, **keys}
        return "images", {"data.source": str(Path(folder, "images")), **keys}
    frame.to_csv(Path(folder, "rows.csv"), index=False)
    keys |= {"data.source": str(Path(folder, "rows.csv")), "data.target": "y"}
    keys |= {"data.split": "part"} if "part" in frame else {}
    if "text" in frame:
        words = {"data.pretrained": None, "model": network("Words")}
        return "text", {**words, "optimizer.lr": 0.003, "trainer.max_epochs": 40, **keys}
    return "table", keys


# Data sets


def table(x, y, **columns):
    return pd.DataFrame(x.round(4)).add_prefix("x").assign(y=y, **columns)


def linear(random, rows=1500, columns=8, useful=6, noise=0.3, positive=0.5):
    x = random.normal(size=(rows, columns))
    weights = random.choice([-1, 1], useful) * random.uniform(0.7, 1.3, useful)
    score = x[:, :useful] @ weights / np.linalg.norm(weights) + noise * random.normal(size=rows)
    return table(x, (score > np.quantile(score, 1 - positive)).astype(int))


def xor(random, rows=1500):
    x = random.normal(size=(rows, 4))
    return table(x, (x[:, 0] * x[:, 1] > 0).astype(int))


def blobs(random, rows=1500, classes=5, columns=8, apart=1.5):
    y = random.integers(classes, size=rows)
    centres = apart * random.normal(size=(classes, columns))
    return table(centres[y] + random.normal(size=(rows, columns)), [f"c{n}" for n in y])


def curved(random, rows=1500, columns=5, noise=0.3):
    x = random.normal(size=(rows, columns))
    y = 2 * x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] + noise * random.normal(size=rows)
    return table(x, y.round(4))


def embedded(load):
    def rows(random, count=None):
        x, y = load(return_X_y=True)
        chosen = random.permutation(len(y))[: count or int(0.9 * len(y))]
        return table(x[chosen], y[chosen])

    return rows


digits, cancer = embedded(datasets.load_digits), embedded(datasets.load_breast_cancer)


def shapes(random, rows=450, contrast=130, noise=20):
    """A bar that lies, a bar that stands, or a square, anywhere in a noisy picture."""
    y = random.integers(3, size=rows)
    images = random.normal(70, noise, (rows, 12, 12))
    for image, kind in zip(images, y, strict=True):
        high, wide = [(2, 7), (7, 2), (4, 4)][kind]
        top, left = random.integers(13 - high), random.integers(13 - wide)
        image[top : top + high, left : left + wide] += contrast
    return pd.DataFrame({"image": list(images), "y": y})


def messages(random, rows=800, telling=3):
    y = random.integers(4, size=rows)
    words = ["".join(random.choice(list("abcdefghiklmnoprstu"), 5)) for _ in range(232)]
    chosen = np.c_[
        random.integers(32, 232, (rows, 7)),
        8 * y[:, None] + random.integers(8, size=(rows, telling)),
    ]
    texts = [" ".join(words[n] for n in random.permutation(row)) for row in chosen]
    return pd.DataFrame({"text": texts, "y": [f"topic{n}" for n in y]})


def patients(random, count=150, visits=10):
    """Each has a look of their own, and one label that the look only partly tells."""
    people = linear(random, count, noise=1.0).assign(patient=[f"p{n}" for n in range(count)])
    frame = people.loc[people.index.repeat(visits)].reset_index(drop=True)
    features = frame.columns[:8]
    frame[features] += random.normal(0, 0.1, (len(frame), 8)).round(4)
    return frame


# What is done to them


def relabelled(frame, random, share, where=True):
    """That share of the rows take the target of some other row."""
    chosen = (random.random(len(frame)) < share) & where
    return frame.assign(y=np.where(chosen, random.permutation(frame.y.to_numpy()), frame.y))


def parted(frame, random):
    return frame.assign(
        part=random.choice(["train", "val", "test"], len(frame), p=[0.65, 0.25, 0.1])
    )


def tagged(frame, random, column="site", shares=(0.45, 0.35, 0.2)):
    return frame.assign(**{column: random.choice(list("abc"), len(frame), p=shares)})


def dated(frame):
    return frame.assign(day=np.arange(len(frame)) // 5)


def altered(frame, where, **changes):
    frame = frame.copy()
    for column, change in changes.items():
        new = change(frame)
        frame[column] = [
            b if w else a for w, a, b in zip(where(frame), frame[column], new, strict=True)
        ]
    return frame


def unseen(frame):
    return frame.part != "train"


def copied(frame, random):
    """Half of the validation rows are training rows again."""
    frame = parted(frame, random)
    again = frame[frame.part == "train"].sample(int((frame.part == "val").sum()), random_state=0)
    return pd.concat([frame, again.assign(part="val")], ignore_index=True)


def uncovered(random):
    """Site c follows a rule of its own, and training has hardly any of it."""
    frame = altered(tagged(parted(linear(random, 2000), random), random), in_c, y=flipped)
    return frame[unseen(frame) | ~in_c(frame) | (random.random(len(frame)) < 0.02)]


def in_c(frame):
    return frame.site == "c"


def flipped(frame):
    return 1 - frame.y


def spurious(random):
    """In training a colour nearly gives the label. Elsewhere it says nothing."""
    frame = parted(linear(random, noise=1.0), random)
    frame["colour"] = (2 * frame.y - 1 + random.normal(0, 0.7, len(frame))).round(4)
    return altered(frame, unseen, colour=lambda f: random.permutation(f.colour.to_numpy()))


def confused(random):
    """One class of six was recorded with inputs that belong to the others."""
    frame = blobs(random, 1800, classes=5, apart=2)
    return frame.assign(y=np.where(random.random(len(frame)) < 0.12, "other", frame.y))


def network(name):
    return f"{NETWORKS}.{name}"


plant(None, "linear", linear)
plant(None, "xor", xor)
plant(None, "blobs", blobs)
plant(None, "cancer", cancer)
plant(None, "regression", curved)
plant(None, "noisy-regression", lambda r: curved(r, 2500, noise=2))
plant(None, "noisy-labels", lambda r: relabelled(linear(r, 2500), r, 0.3))
plant(None, "weak-signal", lambda r: linear(r, 3000, noise=2))
plant(None, "imbalanced", lambda r: linear(r, 3000, positive=0.06))
plant(None, "groups", lambda r: patients(r, 1000, 2), data__group="patient")
plant(None, "time", lambda r: dated(curved(r)), data__time="day")
plant(None, "given-split", lambda r: parted(linear(r), r))
plant(None, "subgroups", lambda r: tagged(linear(r), r), data__subgroups="site")
plant(None, "own-network", blobs, model=network("Sound"))
plant(None, "linear-model", linear, model__depth=0)
plant(None, "images", shapes)
plant(None, "text", messages)

plant("optimization", "rate-tiny", linear, optimizer__lr=1e-6)
plant("optimization", "rate-low", curved, optimizer__lr=2e-5)
plant("optimization", "rate-high", blobs, optimizer__lr=1.0)
plant("optimization", "rate-huge", curved, optimizer__lr=30)
plant("optimization", "images-rate", shapes, optimizer__lr=1e-6)
plant("optimization", "detached", xor, model=network("Detached"))
plant("optimization", "unregistered", blobs, model=network("Unregistered"))
plant("optimization", "frozen", linear, model=network("Frozen"))
plant("optimization", "dead", cancer, model=network("Dead"))
plant("optimization", "zeros", curved, model=network("Zeros"))
plant("optimization", "huge-weights", linear, model=network("Huge"))
plant("optimization", "deep-sigmoid", blobs, model=network("DeepSigmoid"))
plant("optimization", "squashed", blobs, model=network("Squashed"))
plant("optimization", "scrambled", linear, model=network("Scrambled"))

plant("underfitting", "linear-on-xor", xor, model__depth=0)
plant("underfitting", "linear-on-curve", curved, model__depth=0)
plant("underfitting", "narrow", lambda r: digits(r, 1200), model__width=2)
plant("underfitting", "dropout", xor, model__dropout=0.95, model__width=32)
plant("underfitting", "decay", curved, optimizer__weight_decay=100)
plant("underfitting", "one-epoch", xor, trainer__max_epochs=1, model__width=32)
plant("underfitting", "no-activation", xor, model=network("NoActivation"))
plant("underfitting", "bottleneck", blobs, model=network("Bottleneck"))
plant("underfitting", "images-one-epoch", shapes, trainer__max_epochs=1)

BARE = {"model__dropout": 0, "optimizer__weight_decay": 0, "trainer__max_epochs": 60}
plant("overfitting", "many-columns", lambda r: linear(r, 400, 100), **BARE)
plant("overfitting", "noisy-and-few", lambda r: relabelled(linear(r, 400, 40), r, 0.3), **BARE)
plant(
    "overfitting",
    "wide",
    lambda r: relabelled(linear(r, 500, 20), r, 0.4),
    model__width=512,
    **BARE,
)
plant("overfitting", "regression", lambda r: curved(r, 400, 30), **BARE)
plant("overfitting", "fraction", lambda r: digits(r), data__fraction=0.04)
plant("overfitting", "default-recipe", lambda r: blobs(r, 300, columns=80, apart=0.25))
plant("overfitting", "images", lambda r: shapes(r, 400, 70, 30), model=network("Sound"))

plant("leakage", "copies", lambda r: copied(linear(r, 1200, noise=1), r))
plant("leakage", "patients", patients)
plant("leakage", "label-column", lambda r: linear(r, noise=1).eval("outcome = 3 * y + 1"))
plant("leakage", "target-rescaled", lambda r: curved(r, noise=1).eval("billed = 1.2 * y + 5"))
plant("leakage", "images", lambda r: copied(shapes(r, 350), r))

plant(
    "shift", "new-rule", lambda r: altered(parted(linear(r), r), unseen, y=lambda f: (f.x7 > 0) * 1)
)
plant("shift", "new-units", lambda r: altered(parted(curved(r), r), unseen, x0=lambda f: f.x0 + 2))
plant("shift", "spurious", spurious)
plant(
    "shift",
    "drift",
    lambda r: altered(dated(linear(r)), lambda f: f.day > 215, y=flipped),
    data__time="day",
)
plant(
    "shift", "night", lambda r: altered(parted(shapes(r), r), unseen, image=lambda f: 200 - f.image)
)

SITES = {"data__subgroups": "site"}
plant(
    "subgroup",
    "random-labels",
    lambda r: relabelled(f := tagged(linear(r), r), r, 1, in_c(f)),
    **SITES,
)
plant(
    "subgroup",
    "noisy-labels",
    lambda r: relabelled(f := tagged(blobs(r), r), r, 0.5, in_c(f)),
    **SITES,
)
plant(
    "subgroup",
    "regression",
    lambda r: relabelled(f := tagged(curved(r), r), r, 1, in_c(f)),
    **SITES,
)
plant("subgroup", "uncovered", uncovered, **SITES)
plant("subgroup", "undeclared", lambda r: relabelled(f := tagged(linear(r), r), r, 1, in_c(f)))
plant("subgroup", "class", confused)

plant("no_signal", "binary", lambda r: relabelled(linear(r), r, 1))
plant("no_signal", "regression", lambda r: relabelled(curved(r, 600), r, 1))
plant("no_signal", "digits", lambda r: relabelled(digits(r, 600), r, 1))
plant("no_signal", "images", lambda r: relabelled(shapes(r, 300), r, 1))
plant("no_signal", "text", lambda r: relabelled(messages(r, 500), r, 1))
