# On each node, from a folder that they all share:
#   torchrun --nnodes=2 --node-rank=RANK --nproc-per-node=gpu --master-addr=FIRST_NODE \
#       -m heldout train fashion multinode
# The numbers of nodes and devices are torchrun's. Add fsdp after it to shard.
trainer: {strategy: ddp, num_nodes: auto, devices: auto, precision: auto}
