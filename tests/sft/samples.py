"""A few conversations, a quick way to fine-tune on them, and their loss by plain transformers."""

import itertools
import json
from pathlib import Path

import torch
import transformers

from heldout import recipe
from heldout.models.random_lm import save_random_model
from heldout.runs.train import train

THINGS = ["cat", "dog", "hen", "fox", "owl", "bee", "ant", "cow"]
PLACES = ["barn", "field", "wood", "house", "yard"]
KEYS = {
    "data.source": "pairs.jsonl",
    "data.pretrained": "tiny",
    "optimizer.lr": 0.01,
    "trainer.max_epochs": 2,
}
# In float64, on batches whose rows do not divide evenly among processes or accumulated batches.
EXACT = {"trainer.precision": "64-true", "data.batch_size": 15, "trainer.max_epochs": 1}


def pairs():
    """Two responses to each of 40 prompts, of very different lengths."""
    rows = []
    for number, (thing, place) in enumerate(itertools.product(THINGS, PLACES)):
        prompt = f"{thing} {place} {number}?"
        rows.append({"prompt": prompt, "completion": f"The {thing} is in the {place}."})
        rows.append({"prompt": prompt, "completion": f"A {thing}" + ", far" * (number % 9) + "."})
    return rows


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_project(**options):
    write_lines("pairs.jsonl", pairs())
    texts = [f"{row['prompt']} {row['completion']} user assistant" for row in pairs()]
    save_random_model("tiny", texts, **{"layers": 1} | options)


def fit(out, keys=None, overlays=(), quiet=True, **options):
    chosen = recipe.load(["sft", *overlays], KEYS | (keys or {}))
    return train(chosen, out, quiet=quiet, **options)


def rows_in(run, split):
    return [pairs()[row["row"]] for row in run.splits.to_pylist() if row["split"] == split]


@torch.no_grad()
def plain_loss(folder, rows):
    """The mean over the responses' tokens, a row at a time, by transformers' own loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total = count = 0
    for row in rows:
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        response = [*tokenizer(row["completion"])["input_ids"], tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + response])
        total += model(torch.tensor([prompt + response]), labels=labels).loss.item() * len(response)
        count += len(response)
    return total / count
