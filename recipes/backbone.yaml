# heldout train images --data.source=photos/ --data.pretrained=facebook/dinov2-small
# What `images` becomes with data.pretrained: a head on frozen features, then gentle fine-tuning.
data:
  modality: images
  pretrained: facebook/dinov2-small
  batch_size: 32
model:
  class_path: heldout.models.backbone.PretrainedImages
optimizer:
  name: adamw
  lr: 0.00001
  momentum: 0.9
  weight_decay: 0.01
  warmup: 0.2
  schedule: linear
  label_smoothing: 0.0
stopping: {patience: 2}
trainer: {max_epochs: 4, precision: auto}
search:  # for `heldout tune`
  - optimizer.lr=log:1e-6:3e-4
