# heldout train images --data.source=photos/
# A folder of class folders, a table of file names, or a data set with an image column.
data:
  modality: images
  batch_size: 32
model:
  class_path: heldout.models.cnn.CNN
optimizer: {lr: 0.002, weight_decay: 0.05, warmup: 0.15}
stopping: {patience: 15}
trainer: {max_epochs: 30, precision: auto}
