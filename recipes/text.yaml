# heldout train text --data.source=tickets.csv --data.target=category
# Fits a head on a pretrained encoder, then fine-tunes both. Needs the `text` extra.
data:
  modality: text
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  batch_size: 32
model:
  class_path: heldout.models.text.PretrainedText
optimizer: {lr: 0.0001, weight_decay: 0.01, warmup: 0.1, schedule: linear}
# Fine-tuning makes a model overconfident, so the loss would pass over a more accurate one.
stopping: {monitor: metric, patience: 3}
trainer: {max_epochs: 2, precision: auto}
search:  # for `heldout tune`
  - optimizer.lr=log:1e-5:5e-4
  - optimizer.weight_decay=log:1e-3:0.3
