"""`make test-gpu`: what only real GPUs can show, as a table for docs/multi-gpu.md."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from heldout.runs.store.folder import Run
from tests.runs.samples import FLAGS, OWN, assert_same_run, finish, start, write_table
from tests.runs.two_processes import EXACT

TABLE = ["table", *FLAGS]
STOP = {"class_path": f"{OWN}.At", "init_args": {"step": 12, "send": "SIGTERM"}}


def python(*words, code=0):
    ended, output = finish(start("-m", *words, cold=True), 3600)
    assert ended == code, output.strip()[-400:]
    return output


def train(name, *words, code=0):
    python("heldout", "train", *words, "--out", name, code=code)
    return Run.open(name)


def recipe(name, least, *words):
    run = train(name, *words)
    score = run.summary["val"][metric := run.summary["metric"]]
    assert score >= least, f"{metric} is {score:.3f}"
    failed = [why for why in run.summary["not_checked"].values() if "failed" in why]
    assert not failed, failed[0]
    return f"validation {metric} {score:.3f}"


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


def resumes(*overlays):
    name, words = "-".join(["stopped", *overlays]), [*TABLE, *overlays, f"--model={OWN}.Normed"]
    stopped = train(name, *words, f"--trainer.callbacks+={json.dumps(STOP)}", code=143)
    python("heldout", "resume", name)
    assert_same_run(stopped, train(f"{name}-unbroken", *words), 1e-5)
    return "weights agree to 1e-5"


def benchmark(accelerator):
    output = python("benchmarks.speed", "dense", "--rounds=1", f"--accelerator={accelerator}")
    rows = (line.rsplit(maxsplit=6) for line in output.splitlines() if line.startswith("  "))
    return "; ".join(f"{row[0].strip()} {row[1]} s" for row in rows)


def checks(accelerator, several):
    images = ["images", "--data.source=digits"]
    text = ["text", "--data.source=texts.csv"]
    yield "`digits`", lambda: recipe("digits", 0.95, "digits")
    yield "`table`", lambda: recipe("table", 0.85, *TABLE)
    yield "`images`", lambda: recipe("images", 0.9, *images)
    yield "`text`", lambda: recipe("text", 0.9, *text)
    compiled = ["digits", "--compile=reduce-overhead"]
    yield "`compile=reduce-overhead`", lambda: recipe("compiled", 0.95, *compiled)
    yield "`final`, `predict`, `evaluate`, `study`", verbs
    yield "Resuming", resumes
    for name in ("ddp", "fsdp") if several else ():
        yield f"`images {name}`", lambda name=name: recipe(f"images-{name}", 0.9, *images, name)
        yield f"`{name}` against one device", lambda name=name: equals_one_device(name)
        yield f"Resuming `{name}`", lambda name=name: resumes(name)
    corpus = ["benchmarks.faults", f"--accelerator={accelerator}"]
    yield "The guards' corpus", lambda: python(*corpus).splitlines()[-1]
    yield "A dense epoch", lambda: benchmark(accelerator)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words in the names of the checks to run")
    parser.add_argument("--rehearse", action="store_true", help="run on CPU processes")
    options = parser.parse_args()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not (gpus or options.rehearse):
        sys.exit("There is no usable GPU. To try the checks themselves, add ARGS=--rehearse.")
    where = f"{gpus} × {torch.cuda.get_device_name()}" if gpus else "CPU (a rehearsal)"
    print(f"{where}, torch {torch.__version__}" + ": ddp and fsdp need a second GPU" * (gpus == 1))
    print("\n| Check | Result | Seconds |\n|---|---|---|")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(WANDB_MODE="offline", HELDOUT_LEDGER=f"{folder}/ledger.jsonl")
        os.chdir(folder)
        Path("pyproject.toml").touch()
        write_table(rows=405)
        moods = ["wonderful", "dreadful"] * 200
        lines = (f"order {n * 7919} was {mood} on day {n},{mood}" for n, mood in enumerate(moods))
        Path("texts.csv").write_text("\n".join(["text,label", *lines]))
        for name, check in checks("cuda" if gpus else "cpu", several=gpus != 1):
            if options.only and not any(word in name for word in options.only):
                continue
            began = time.monotonic()
            try:
                result = check()
            except AssertionError as error:
                result, failures = "FAILED: " + " ".join(str(error).split()), failures + 1
            print(f"| {name} | {result} | {time.monotonic() - began:.0f} |", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
