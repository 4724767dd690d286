"""A causal language model, fine-tuned with LoRA."""

import pydoc_data.topics

import torch
from torch.utils.data import DataLoader

from benchmarks.libraries.cases import QUIET, program


@program(
    "peft",
    left_in_eval_mode="dropout-off-in-training",
    warm_up_stepped_by_epoch="schedule-mismatch",
    chunks_overlap="windows-overlap",
)
def lora(callbacks, fault):
    import lightning.pytorch as pl
    import peft
    import transformers

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            config = transformers.GPT2Config(
                vocab_size=128, n_positions=32, n_embd=32, n_layer=2, n_head=2
            )
            transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
            base = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
            adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1)
            self.lm = peft.get_peft_model(base, adapters).train(fault != "left_in_eval_mode")

        def training_step(self, batch):
            return self.lm(**batch).loss

        def validation_step(self, batch):
            self.log("val_loss", self.lm(**batch).loss)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
            steps = self.trainer.estimated_stepping_batches
            schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 5, steps)
            interval = "epoch" if fault == "warm_up_stepped_by_epoch" else "step"
            return [optimizer], [{"scheduler": schedule, "interval": interval}]

    text = " ".join(pydoc_data.topics.topics["specialnames"].split()).encode("ascii", "ignore")
    chunks = torch.tensor(list(text)).unfold(0, 32, 8 if fault == "chunks_overlap" else 32)[:400]
    rows = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
        for ids in chunks[torch.randperm(400)]
    ]
    model, keep = Model(), pl.callbacks.ModelCheckpoint(monitor="val_loss")
    trainer = pl.Trainer(max_epochs=2, callbacks=[keep, *callbacks], **QUIET)
    trainer.fit(model, DataLoader(rows[:320], 32, shuffle=True), DataLoader(rows[320:], 32))
    return model
