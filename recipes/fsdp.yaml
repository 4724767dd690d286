# make train RECIPE="fashion fsdp"
# The model and its optimizer sharded over the GPUs (FSDP2). Without a GPU, two CPU processes.
trainer: {strategy: fsdp, devices: auto, precision: auto}
