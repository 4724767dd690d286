# heldout train sft --data.source=pairs.jsonl
# Fine-tunes a causal language model on the responses to prompts. Needs the `sft` extra.
data:
  modality: sft
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  max_tokens: 1024
  batch_size: 8
model:
  class_path: heldout.models.causal_lm.CausalLM
# This rate suits a small model. One of billions of parameters needs about a tenth of it.
optimizer: {lr: 0.0001, weight_decay: 0.01, warmup: 0.05, schedule: linear}
matched_rows: 512  # scoring a row costs a third of training on it
stopping: {patience: 2}
trainer: {max_epochs: 2, precision: auto, gradient_clip_val: 1.0}
search:  # for `heldout tune`
  - optimizer.lr=log:1e-5:1e-3
  - optimizer.weight_decay=log:1e-3:1
