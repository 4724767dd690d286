"""`make test-gpu`: what only real GPUs can show, as a table for the manual."""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch

from benchmarks import fashion_data
from heldout.runs.store.folder import Run
from tests.runs.samples import FLAGS, OWN, assert_same_run, finish, start, write_table
from tests.runs.two_processes import EXACT

TABLE = ["table", *FLAGS]
IMAGES = ["images", "--data.source=digits"]
MUON = [*IMAGES, "--model.width=8", "--trainer.max_epochs=2", "--trainer.precision=64-true"]
SFT = ["sft", "--data.source=pairs.jsonl", "--data.pretrained=tiny-random", "--optimizer.lr=0.01"]
STOP = {"class_path": f"{OWN}.At", "init_args": {"step": 12, "send": "SIGTERM"}}


def python(*words, code=0):
    # A rehearsal may fork, which is much faster. CUDA does not survive that.
    ended, output = finish(start("-m", *words, cold=torch.cuda.is_available()), 3600)
    assert ended == code, output.strip()[-400:]
    return output


def train(name, *words, code=0):
    python("heldout", "train", *words, "--out", name, code=code)
    return Run.open(name)


def recipe(name, least, *words):
    run = train(name, *words)
    metric = run.summary["metric"]
    score = run.summary["val"][metric]
    assert score >= least, f"{metric} is {score:.3f}"
    failed = [why for why in run.summary["not_checked"].values() if "failed" in why]
    assert not failed, failed[0]
    return f"validation {metric} {score:.3f}"


def fine_tunes(*overlays):
    summary = train("sft", *SFT, *overlays).summary
    before, after = summary["trivial"]["loss"], summary["val"]["loss"]
    assert after < before / 2, f"the loss went from {before:.3f} to {after:.3f}"
    return f"validation loss {before:.2f} to {after:.2f}"


def verbs():
    python("heldout", "final", train("verbs", *TABLE))
    python("heldout", "predict", "verbs", "rows.csv", "--out=predictions.csv")
    python("heldout", "evaluate", "verbs", write_table("new.csv", seed=1))
    python("heldout", "study", *TABLE, "--vary=model.dropout=0.3", "--seeds=2")
    return "ran"


def equals_one_device(overlay):
    exact = [*TABLE, *(f"--{key}={value}" for key, value in EXACT.items())]
    assert_same_run(train(overlay, *exact, overlay), train(f"{overlay}-one", *exact), 1e-9)
    return "weights agree to 1e-9"


def resumes(*words):
    stopped = train("stopped", *words, f"--trainer.callbacks+={json.dumps(STOP)}", code=143)
    python("heldout", "resume", stopped)
    assert_same_run(stopped, train("unbroken", *words), 1e-5)
    return "weights agree to 1e-5"


def corpus(accelerator):
    return python("benchmarks.faults", f"--accelerator={accelerator}").splitlines()[-1]


def benchmark(accelerator):
    if not fashion_data.DEBIAN.is_dir():
        return "skipped: it needs Debian's package dataset-fashion-mnist"
    output = python("benchmarks.speed", "dense", "--rounds=1", f"--accelerator={accelerator}")
    rows = (line.rsplit(maxsplit=6) for line in output.splitlines() if line.startswith("  "))
    return "; ".join(f"{row[0].strip()} {row[1]} s" for row in rows)


def checks(accelerator, several):
    """Each check by name. It returns what it found, or raises AssertionError."""
    normed = [*TABLE, f"--model={OWN}.Normed"]
    found = {
        "`digits`": partial(recipe, "run", 0.95, "digits"),
        "`table`": partial(recipe, "run", 0.85, *TABLE),
        "`images`": partial(recipe, "run", 0.9, *IMAGES),
        "`text`": partial(recipe, "run", 0.9, "text", "--data.source=texts.csv"),
        "`sft`": fine_tunes,
        "`compile=reduce-overhead`": partial(
            recipe, "run", 0.95, "digits", "--compile=reduce-overhead"
        ),
        "`final`, `predict`, `evaluate`, `study`": verbs,
        "Resuming": partial(resumes, *normed),
        "Resuming under Muon": partial(resumes, *MUON),
    }
    for name in ("ddp", "fsdp") if several else ():
        found[f"`images {name}`"] = partial(recipe, "run", 0.9, *IMAGES, name)
        found[f"`sft {name}`"] = partial(fine_tunes, name)
        found[f"`{name}` against one device"] = partial(equals_one_device, name)
        found[f"Resuming `{name}`"] = partial(resumes, *normed, name)
    found["The guards' corpus"] = partial(corpus, accelerator)
    found["A dense epoch"] = partial(benchmark, accelerator)
    return found


def in_a_new_project(check):
    """So that no check meets another's split or ledger."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(WANDB_MODE="offline", HELDOUT_LEDGER=f"{folder}/ledger.jsonl")
        Path("pyproject.toml").touch()
        write_table(rows=405)
        moods = list(enumerate(["wonderful", "dreadful"] * 200))
        texts = [(f"order {n * 7919} was {mood} on day {n}", mood) for n, mood in moods]
        Path("texts.csv").write_text("\n".join(["text,label", *map(",".join, texts)]))
        pairs = [{"prompt": text, "completion": f"It was {mood}."} for text, mood in texts]
        Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        return check()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words in the names of the checks to run")
    parser.add_argument("--rehearse", action="store_true", help="run on CPU processes")
    options = parser.parse_args()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not (gpus or options.rehearse):
        sys.exit("There is no usable GPU. To try the checks themselves, add ARGS=--rehearse.")
    where = f"{gpus} × {torch.cuda.get_device_name()}" if gpus else "CPU (a rehearsal)"
    print(f"{where}, torch {torch.__version__}")
    if gpus == 1:
        print("ddp and fsdp are left out: they need a second GPU.")
    print("\n| Check | Result | Seconds |\n|---|---|---|")
    failures = 0
    for name, check in checks("cuda" if gpus else "cpu", several=gpus != 1).items():
        if options.only and not any(word in name for word in options.only):
            continue
        began = time.monotonic()
        try:
            result = in_a_new_project(check)
        except AssertionError as error:
            result, failures = "FAILED: " + " ".join(str(error).split()), failures + 1
        print(f"| {name} | {result} | {time.monotonic() - began:.0f} |", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
