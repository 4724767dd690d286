# heldout train digits
# scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI), with no download.
data:
  source: digits
  batch_size: 64
model:
  class_path: heldout.models.mlp.MLP
  init_args: {width: 256, depth: 2, dropout: 0.2}
optimizer: {lr: 0.003, weight_decay: 0.05}
trainer: {max_epochs: 30}
