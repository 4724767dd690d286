"""A small supervised fine-tune of distilgpt2, as plain Lightning classes.

CLASSES="--module=benchmarks.fine_tune.Tuned --datamodule=benchmarks.fine_tune.Pairs"
heldout diagnose $CLASSES --datamodule.path=pairs.csv --trainer.max_epochs=5
heldout study $CLASSES --datamodule.path=pairs.csv --trainer.max_epochs=5 --vary module.dropout=0.3
"""

import lightning as L
import pandas as pd
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


class Tuned(L.LightningModule):
    """Only the last block learns, and only the answer's tokens are scored."""

    def __init__(self, dropout: float = 0.1, lr: float = 5e-4):
        super().__init__()
        self.lr, self.model = lr, AutoModelForCausalLM.from_pretrained(MODEL, resid_pdrop=dropout)
        self.model.train().requires_grad_(False).transformer.h[-1].requires_grad_(True)

    def loss(self, batch):
        hidden = self.model.transformer(batch["input_ids"]).last_hidden_state[:, :-1]
        scored = (labels := batch["labels"][:, 1:]) >= 0
        return F.cross_entropy(self.model.lm_head(hidden[scored]), labels[scored])

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.transformer.h[-1].parameters(), self.lr, weight_decay=0)


class Pairs(L.LightningDataModule):
    """A few short rows of a CSV file whose first two columns are a prompt and its answer."""

    def __init__(self, path: str, rows: int = 40):
        super().__init__()
        frame, encode = pd.read_csv(path).iloc[:, :2], AutoTokenizer.from_pretrained(MODEL).encode
        frame = frame[frame.iloc[:, 0].str.len() < 36].sample(rows + 24, random_state=0)
        pairs = [(encode(f"{a}\n"), encode(b.replace("_", " "))) for a, b in frame.to_numpy()]
        self.train_rows, self.val_rows = pairs[:rows], pairs[rows:]

    def train_dataloader(self):
        return DataLoader(self.train_rows, 8, shuffle=True, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(self.val_rows, 8, collate_fn=collate)


def collate(pairs):
    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, value)

    inputs, labels = zip(*((a + b, [-100] * len(a) + b) for a, b in pairs), strict=True)
    return {"input_ids": padded(inputs, 0), "labels": padded(labels, -100)}
