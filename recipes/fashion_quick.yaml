# heldout train fashion_quick
# Three epochs of a narrow network: too few to overfit, so there is no dropout or augmentation.
base: fashion
data: {augment: false, flip: false}
model: {width: 16, dropout: 0.0}
optimizer: {lr: 0.02}
trainer: {max_epochs: 3}
