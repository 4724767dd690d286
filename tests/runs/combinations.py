"""Each shipped task with each optimizer and each strategy, pairwise, on tiny data and networks."""

import json
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from heldout import recipe
from heldout.models.random_lm import save_random_model
from heldout.runs.fit import processes
from heldout.runs.fit.signals import Interrupted
from heldout.runs.train import resume, train
from tests.runs.own import At
from tests.runs.samples import write_table

OPTIMIZERS, STRATEGIES = ("adamw", "muon", "sgd"), ("one", "ddp", "fsdp")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *"abcdefghij"]
TABLE = {"data.source": "../rows.csv", "data.target": "y", "model.width": 8}
PICTURES = {"data.source": "../pictures", "data.target": None}
CNN = PICTURES | {"model.width": 2, "model.depth": 1}
# What each recipe is trained on. A new recipe that is missing here fails a test.
TASKS = {
    "digits": TABLE,
    "table": TABLE,
    "images": CNN,
    "fashion": CNN,
    "fashion_quick": CNN,
    "backbone": PICTURES | {"data.pretrained": "../resnet"},
    "text": {"data.source": "../texts.jsonl", "data.pretrained": "../bert"},
    "sft": {"data.source": "../pairs.jsonl", "data.pretrained": "../llama"},
}
# A Latin square: each task meets each optimizer and each strategy, and those meet each other.
CASES = [
    (task, optimizer, STRATEGIES[(row + column) % len(STRATEGIES)])
    for row, task in enumerate(TASKS)
    for column, optimizer in enumerate(OPTIMIZERS)
]
COMPARED = ("images", "sft")  # with an unbroken run under ddp and fsdp too, which takes long
ROWS, STOP = 48, 3  # an epoch has two steps, so the stop comes within the second


def write_sources():
    """The data and the pretrained networks, in the present folder."""
    random = np.random.default_rng(0)
    write_table(rows=ROWS)
    texts, pairs = [], []
    for number in range(ROWS):
        label = ("good", "bad")[number % 2]
        Path("pictures", label).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(200, size=(8, 8, 3)) + 20 * (number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(f"pictures/{label}/{number}.png")
        words = " ".join(random.choice(WORDS[7:], 5 + number % 4))
        texts.append({"text": f"{words} {label}", "label": label})
        pairs.append({"prompt": words, "completion": " ".join([label] * (1 + number % 3))})
    for name, rows in (("texts", texts), ("pairs", pairs)):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(resnet).save_pretrained("resnet")
    Path("resnet/preprocessor_config.json").write_text('{"size": {"height": 16, "width": 16}}')
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    bert = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    transformers.BertModel(bert).save_pretrained("bert")
    transformers.BertTokenizer({w: n for n, w in enumerate(WORDS)}).save_pretrained("bert")
    save_random_model("llama", width=16, layers=1)
    for task in TASKS:  # each is a project of its own, with its own split and ledger
        Path(task).mkdir()
        Path(task, "pyproject.toml").touch()


def train_both(task, optimizer, strategy):
    """In the task's project: the run `OPTIMIZER`, stopped and resumed, and any unbroken twin."""
    keys = TASKS[task] | {"optimizer.name": optimizer}
    keys |= {"data.batch_size": 20, "trainer.max_epochs": 2, "trainer.precision": "32-true"}
    chosen = recipe.load([task] if strategy == "one" else [task, strategy], keys)
    if task in COMPARED or strategy == "one":
        train(chosen, f"{optimizer}-unbroken", quiet=True, guards=False)
    with suppress(Interrupted):
        train(chosen, optimizer, quiet=True, callbacks=[At(STOP, "SIGTERM")])
        raise AssertionError("the run was not stopped")
    resume(optimizer, quiet=True)


def main():
    """Run it in each of two processes."""
    processes.POLL_SECONDS = 0  # stop at the very step
    for task, optimizer, strategy in CASES:
        if strategy != "one":
            print(task, optimizer, strategy, flush=True)
            with chdir(task):
                train_both(task, optimizer, strategy)


if __name__ == "__main__":
    main()
