# heldout train table --data.source=FILE --data.target=COLUMN
data:
  modality: table
  batch_size: 0  # chosen from the number of rows
model:
  class_path: heldout.models.mlp.MLP
  init_args: {width: 128, depth: 2, dropout: 0.1}
optimizer: {lr: 0.003, weight_decay: 0.1}
trainer: {max_epochs: 25, precision: auto}
search:  # for `heldout tune`
  - optimizer.lr=log:3e-4:3e-2
  - optimizer.weight_decay=log:1e-3:3
  - model.dropout=0:0.5
  - model.width=64,128,256
  - model.depth=1,2,3
