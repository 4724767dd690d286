"""The `sft` recipe against TRL's SFTTrainer and a bare loop, as whole processes in float32.

    python benchmarks/sft_speed.py PAIRS.csv PROMPT RESPONSE [--rows 96] [--only NAME...]

It needs `trl`, which heldout does not depend on. Each contender trains on the same rows, with its
own defaults unless its name says otherwise, and saves a model. This script then scores that model
with plain transformers, outside the timing. The model must have no chat template.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HELDOUT = ["-m", "heldout", "train", "sft", "--trainer.precision=32-true", "--out=run"]
HELDOUT += ["--data.source={train: train.jsonl, val: val.jsonl, test: test.jsonl}"]
TRL_SETTINGS = ["--trainer.max_epochs=3", "--optimizer.lr=2e-5", "--optimizer.warmup=0"]
CONTENDERS = {
    "trl": [__file__, "--worker=trl"],
    "trl-no-checkpointing": [__file__, "--worker=trl-no-checkpointing"],
    "bare-loop": [__file__, "--worker=bare-loop"],
    "heldout": HELDOUT,
    "heldout-trl-settings": HELDOUT + TRL_SETTINGS,
}


def read(split: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in Path(f"{split}.jsonl").read_text().splitlines()]


def batch_of(rows: list[dict[str, str]], tokenizer):
    """Padded ids and labels, with the prompts and the padding left unscored."""
    tokenizer.pad_token = tokenizer.eos_token
    texts = [row["prompt"] + row["completion"] + tokenizer.eos_token for row in rows]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for labels, row in zip(batch["labels"], rows, strict=True):
        labels[: len(tokenizer(row["prompt"])["input_ids"])] = -100
    return batch


def train_with_trl(name: str, checkpointing: bool) -> None:
    import datasets
    import torch
    import trl

    settings = trl.SFTConfig(
        "trl",
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=checkpointing,
    )
    rows = datasets.Dataset.from_list(read("train"))
    trainer = trl.SFTTrainer(name, args=settings, train_dataset=rows)
    trainer.train()
    trainer.save_model("model")


def train_in_bare_loop(name: str) -> None:
    """TRL's batch size, rate, schedule and epochs, with nothing around them."""
    import torch
    import transformers

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.train().to(device)
    rows = read("train")
    steps = [part for _ in range(3) for part in torch.randperm(len(rows)).split(8)]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(steps))
    for step in steps:
        model(**batch_of([rows[row] for row in step], tokenizer).to(device)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained("model")


def validation_loss(name: str) -> float:
    import torch
    import transformers

    if Path("run").exists():
        from heldout.runs.export import export

        export("run", "model")
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    batch = batch_of(read("val"), transformers.AutoTokenizer.from_pretrained(name))
    with torch.no_grad():
        return float(model(**batch).loss)


def write_splits(source: str, prompt: str, response: str, rows: int) -> None:
    """One response to each prompt, and a third as many rows for validation as for training."""
    import pandas as pd

    pairs = pd.read_csv(source).sample(frac=1, random_state=0).drop_duplicates(prompt)
    pairs = pd.DataFrame({"prompt": pairs[prompt] + "\n", "completion": pairs[response]})
    held = rows // 3
    parts = {"train": pairs[:rows], "val": pairs[rows : rows + held], "test": pairs[-held:]}
    for split, part in parts.items():
        part.to_json(f"{split}.jsonl", orient="records", lines=True)
    Path("pyproject.toml").touch()


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare(arguments: argparse.Namespace) -> None:
    source, prompt, response = arguments.data
    source = str(Path(source).resolve())
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            write_splits(source, prompt, response, arguments.rows)
            command = [sys.executable, *CONTENDERS[name], f"--data.pretrained={arguments.model}"]
            wall, cpu = time.perf_counter(), children_cpu_seconds()
            subprocess.run(
                command, check=True, stdout=sys.stderr, env=os.environ | {"WANDB_MODE": "offline"}
            )
            wall, cpu = time.perf_counter() - wall, children_cpu_seconds() - cpu
            loss = validation_loss(arguments.model)
            print(f"{name:22} {wall:6.1f} s {cpu:6.1f} CPU s   loss {loss:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", nargs="*", help="a CSV file, and its two columns")
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--only", nargs="+", default=list(CONTENDERS))
    parser.add_argument("--data.pretrained", dest="model", default="distilbert/distilgpt2")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker == "bare-loop":
        train_in_bare_loop(arguments.model)
    elif arguments.worker:
        train_with_trl(arguments.model, checkpointing=arguments.worker == "trl")
    else:
        compare(arguments)


if __name__ == "__main__":
    main()
