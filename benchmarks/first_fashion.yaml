# The first release's `fashion` recipe, frozen as a baseline for the speed benchmark.
data:
  source: zalando-datasets/fashion_mnist
  modality: images
  target: label
  val_share: 0.1
  batch_size: 128
  flip: true
model:
  class_path: heldout.models.cnn.CNN
  init_args: {mirror: false}
optimizer: {lr: 0.004, weight_decay: 0.05, warmup: 0.15, label_smoothing: 0.1}
stopping: {monitor: val/accuracy, patience: null}
trainer: {max_epochs: 15, precision: auto}
