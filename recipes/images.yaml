# heldout train images --data.source=photos/
# A folder of class folders, a table of file names, or a data set with an image column.
data:
  modality: images
  batch_size: 32
optimizer: {name: muon, lr: 0.004, momentum: 0.8, weight_decay: 0.1, warmup: 0.1, schedule: linear}
stopping: {patience: 15}
trainer: {max_epochs: 15, precision: auto}
search:  # for `heldout tune`
  - optimizer.lr=log:3e-4:2e-2
  - optimizer.weight_decay=log:1e-3:1
# Last, because with data.pretrained the recipe `backbone` is laid over this file from here.
model:
  class_path: heldout.models.cnn.CNN
