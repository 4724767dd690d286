# make train RECIPE="fashion ddp"
# A copy of the model on each GPU of this machine. Without a GPU, two CPU processes.
trainer: {strategy: ddp, devices: auto, precision: auto}
