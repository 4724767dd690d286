"""The `table` recipe, untuned, against scikit-learn's default boosted trees on the same rows.

    python -m benchmarks.tables                          # tables that scikit-learn embeds or makes
    python -m benchmarks.tables adult.csv:income ...     # your own, as FILE:TARGET

Both learn from a run's training rows and are scored on its test rows. A small table's test score
is mostly luck, so a table is split anew until about 1,000 test rows have been scored.
"""

import argparse
import contextlib
import io
import math
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets, metrics
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import heldout
from heldout.data.prepare import Prepared, prepare

TEST_ROWS, MOST_SPLITS = 1000, 6


def embedded(folder: Path) -> list[tuple[Path, str]]:
    tables = {
        "breast_cancer": datasets.load_breast_cancer(return_X_y=True),
        "diabetes": datasets.load_diabetes(return_X_y=True),
        "wine": datasets.load_wine(return_X_y=True),
        "friedman3": datasets.make_friedman3(2000, noise=0.1, random_state=0),
        "hastie": datasets.make_hastie_10_2(4000, random_state=0),
    }
    for name, (x, y) in tables.items():
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(folder / f"{name}.csv", index=False)
    return [(folder / f"{name}.csv", "y") for name in tables]


def boosted_trees(prepared: Prepared) -> float:
    x = prepared.rows.table.select(prepared.rows.features).to_pandas(strings_to_categorical=True)
    for name in x.select_dtypes("category"):
        if len(x[name].cat.categories) > 255:  # more than it accepts
            x[name] = x[name].cat.codes
    y, train, test = prepared.targets, prepared.index("train"), prepared.index("test")
    if prepared.task.kind == "regression":
        model = HistGradientBoostingRegressor(random_state=0)
    else:
        model = HistGradientBoostingClassifier(random_state=0)
    model.fit(x.iloc[train], y[train])
    if prepared.task.kind == "binary":
        return metrics.roc_auc_score(y[test], model.predict_proba(x.iloc[test])[:, 1])
    return model.score(x.iloc[test], y[test])  # R² or accuracy


def both_scores(frame: pd.DataFrame, target: str, split: int) -> tuple[str, float, float]:
    """In a project of its own. The split is a hash of the rows, so a constant column redraws it."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(WANDB_MODE="disabled", HELDOUT_LEDGER=f"{folder}/ledger.jsonl")
        Path("pyproject.toml").touch()
        (frame.assign(redraw=split) if split else frame).to_csv("table.csv", index=False)
        data = {"source": "table.csv", "target": target, "drop": ["redraw"] if split else []}
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run = heldout.final(heldout.train("table", data=data, seed=split))
        prepared = prepare(run.recipe.data, Path(folder))
        metric = prepared.task.metric
        return metric, run.summary["test"][metric], boosted_trees(prepared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="FILE:TARGET")
    given = [table.rsplit(":", 1) for table in parser.parse_args().tables]
    print("| Table | Rows | Splits | Score | `table` | Boosted trees | Difference |")
    print("|---|--:|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for path, target in given or embedded(Path(folder)):
            frame = pd.read_csv(path, dtype=str, keep_default_na=False)
            splits = min(MOST_SPLITS, math.ceil(TEST_ROWS / (0.15 * len(frame))))
            results = [both_scores(frame, target, split) for split in range(splits)]
            ours, theirs = np.mean([scores for _, *scores in results], axis=0)
            cells = [Path(path).stem, f"{len(frame):,}", str(splits), results[0][0]]
            cells += [f"{ours:.3f}", f"{theirs:.3f}", f"{ours - theirs:+.3f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
