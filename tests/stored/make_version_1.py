"""Write version_1.tar.xz: a small project as release 0.1.0 (commit c31aeef) stored it.

Run it with that release installed, in an empty folder. Never run it with a later one.
"""

import os
import signal
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import transformers
from heldout.runs.signals import Interrupted
from lightning.pytorch import Callback
from PIL import Image

import heldout
from heldout import recipe
from heldout.runs.train import train

random = np.random.default_rng(0)


class Stop(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 17:
            os.kill(os.getpid(), signal.SIGTERM)


def table(rows, reach=1.0):
    x = random.normal(size=(rows, 2)) * reach
    plan = random.choice(["Basic", "Plus", "01", "1"], rows)
    signal = x @ [1.0, -1.0] + (plan == "Plus") + random.normal(scale=0.5, size=rows)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(rows) * reach, "D")
    return pd.DataFrame(
        {
            "number": np.arange(rows),
            "age": (40 + 10 * x[:, 0]).round(3),
            "spend": np.where(random.random(rows) < 0.1, np.nan, (100 + 20 * x[:, 1]).round(2)),
            "plan": plan,
            "day": days.strftime("%Y-%m-%d"),
            "churn": np.where(signal > 1, "fraud", "legit"),
            "price": (500 + 100 * signal).round(2),
        }
    )


def sources():
    table(300).to_csv("customers.csv", index=False)
    new = table(40, reach=3.0)
    new.loc[:3, "plan"] = ["plus", "Gold", None, "001"]
    new.to_csv("new.csv", index=False)
    for number in range(60):
        pixels = random.integers(0, 128, (8, 8), np.uint8)
        pixels[:, :4] += np.uint8(100 * (number % 2))
        folder = Path("pictures", ["dark", "light"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    things = ["card", "app", "bank", "fee", "loan", "rate", "pin", "cash"]
    moods = random.choice(["good", "bad"], 120)
    texts = [" ".join([mood, *random.choice(things, 4)]) for mood in moods]
    pd.DataFrame({"text": texts, "label": moods}).to_csv("texts.csv", index=False)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *things]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    transformers.BertModel(config).save_pretrained("tiny")
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, model_max_length=16).save_pretrained("tiny")


def main():
    Path("pyproject.toml").touch()
    sources()
    brief = {"trainer.max_epochs": 3, "trainer.precision": "32-true"}
    small = brief | {"data.source": "customers.csv", "model.width": 12, "optimizer.lr": 0.02}
    churn = small | {"data.target": "churn", "data.drop": "price"}
    price = small | {"data.target": "price", "data.drop": "churn", "data.time": "day"}
    pictures = brief | {
        "data.source": "pictures",
        "model.width": 4,
        "model.depth": 1,
        "data.batch_size": 8,
    }
    texts = brief | {"data.source": "texts.csv", "data.pretrained": "tiny"}
    for name, task, keys, new in [
        ("churn", "table", churn, "new.csv"),
        ("price", "table", price | {"model.depth": 0}, "new.csv"),
        ("pictures", "images", pictures, "pictures"),
        ("texts", "text", texts, "texts.csv"),
    ]:
        run = heldout.train(task, out=f"runs/{name}", **keys)
        heldout.predict(run, new, f"predictions/{name}.csv")
    heldout.final("runs/churn")
    heldout.final("runs/pictures")
    with suppress(Interrupted):
        train(recipe.load(["table"], churn), "runs/stopped", callbacks=[Stop()])
    heldout.study("table", vary="model.dropout=0.3", seeds=2, out="runs/study", **churn)

    def stored(entry):
        left_out = entry.name.endswith((".html", ".lock")) or Path(entry.name).name == "wandb"
        return None if left_out else entry

    with tarfile.open(Path(__file__).with_name("version_1.tar.xz"), "w:xz") as archive:
        archive.add(".", "project", filter=stored)


if __name__ == "__main__":
    main()
