# heldout train fashion
# Fashion-MNIST (Zalando Research, MIT licence), with its official test set.
data:
  source: zalando-datasets/fashion_mnist
  modality: images
  target: label
  val_share: 0.1
  batch_size: 128
  flip: true
optimizer:
  name: muon
  lr: 0.008
  momentum: 0.8
  weight_decay: 0.1
  warmup: 0.02
  schedule: linear
  label_smoothing: 0.1
# Most of the gain comes as the learning rate falls, so the schedule runs to its end.
stopping: {monitor: val/accuracy, patience: null}
trainer: {max_epochs: 6, precision: auto}
search:  # for `heldout tune`
  - optimizer.lr=log:3e-4:2e-2
  - optimizer.weight_decay=log:1e-3:1
model:
  class_path: heldout.models.cnn.CNN
  init_args: {dropout: 0.1}
