# heldout train fashion_quick
# Two epochs of a lean network: too few to overfit, so there is no dropout or augmentation.
base: fashion
data: {augment: false, flip: false}
model: {lean: true, dropout: 0.0}
optimizer: {lr: 0.01}
trainer: {max_epochs: 2}
