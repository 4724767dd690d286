"""Write version_2.tar.xz: a small project as release 0.2.0 (commit c07e693) stored it.

Run it with that release installed, in an empty folder. Never run it with a later one.
"""

import json
import os
import signal
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from heldout.runs.signals import Interrupted
from lightning.pytorch import Callback
from make_version_1 import sources, table

import heldout

BRIEF = {"trainer.max_epochs": 3, "trainer.precision": "32-true"}
SMALL = BRIEF | {"data.source": "customers.csv", "model.width": 12, "optimizer.lr": 0.02}
CHURN = SMALL | {"data.target": "churn", "data.drop": "price"}
PRICE = SMALL | {"data.target": "price", "data.drop": "churn"}
VISITS = CHURN | {"data.source": "visits.csv", "data.group": "patient", "data.id": "visit"}
SALES = PRICE | {"data.source": "sales.csv", "data.time": "day", "model.depth": 0}
EDITED = CHURN | {"data.source": "edited.csv"}
PICTURES = BRIEF | {
    "data.source": "pictures",
    "model.width": 4,
    "model.depth": 1,
    "data.batch_size": 8,
}
TEXTS = BRIEF | {"data.source": "texts.csv", "data.pretrained": "tiny"}


class Stop(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def more_sources():
    visits = table(320).rename(columns={"number": "visit"})
    visits["patient"] = [f"P{number:03}" for number in np.arange(320) % 80]
    visits.to_csv("visits.csv", index=False)
    table(300).to_csv("sales.csv", index=False)
    table(260).to_csv("edited.csv", index=False)


def edit():
    """Filter, append, rename and shuffle, after the file's test set has been scored."""
    rows = pd.read_csv("edited.csv", dtype={"plan": str})
    added = table(30).assign(number=np.arange(260, 290))
    rows = pd.concat([rows[rows["age"] > 27], added]).rename(columns={"spend": "spent"})
    rows.sample(frac=1, random_state=0).to_csv("edited.csv", index=False)


def main():
    Path("pyproject.toml").touch()
    sources()
    more_sources()
    for name, task, keys, new in [
        ("churn", "table", CHURN, "new.csv"),
        ("visits", "table", VISITS, "visits.csv"),
        ("sales", "table", SALES, "new.csv"),
        ("pictures", "images", PICTURES, "pictures"),
        ("texts", "text", TEXTS, "texts.csv"),
    ]:
        run = heldout.train(task, out=f"runs/{name}", **keys)
        heldout.predict(run, new, f"predictions/{name}.csv")
    for name in ("churn", "visits", "sales", "pictures"):
        heldout.final(f"runs/{name}")

    heldout.final(heldout.train("table", out="runs/before-edit", **EDITED))
    edit()
    heldout.train("table", out="runs/after-edit", **EDITED)

    for name, task, keys, step in [
        ("stopped", "table", CHURN, 17),
        ("stopped-muon", "images", PICTURES, 8),
    ]:
        with suppress(Interrupted):
            heldout.train(task, out=f"runs/{name}", **keys, **{"trainer.callbacks": [Stop(step)]})

    heldout.train("table", out="runs/continued", init_from="runs/churn", **CHURN)
    heldout.predict(heldout.refit("runs/churn", "runs/refit"), "new.csv", "predictions/refit.csv")
    evaluated = heldout.evaluate("runs/churn", "new.csv", "runs/evaluation")
    Path("predictions/evaluation.json").write_text(json.dumps(evaluated.to_json()))
    options = {"seeds": 2, "workers": 1}
    heldout.study("table", vary="model.dropout=0.3", out="runs/study", **options, **CHURN)
    search = {"search": "optimizer.lr=log:1e-3:0.1", "trials": 3, "folds": 1}
    heldout.tune("table", out="runs/search", **search, **options, **CHURN)
    heldout.diagnose("table", out="runs/diagnosis", **CHURN)

    def stored(entry):
        left_out = entry.name.endswith((".html", ".lock")) or Path(entry.name).name == "wandb"
        return None if left_out else entry

    with tarfile.open(Path(__file__).with_name("version_2.tar.xz"), "w:xz") as archive:
        archive.add(".", "project", filter=stored)


if __name__ == "__main__":
    main()
