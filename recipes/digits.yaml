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
search:  # for `heldout tune`
  - optimizer.lr=log:3e-4:3e-2
  - optimizer.weight_decay=log:1e-3:3
  - model.dropout=0:0.5
  - model.width=64,128,256
  - model.depth=1,2,3
