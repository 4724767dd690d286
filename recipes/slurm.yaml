# heldout sbatch > train.sbatch
# sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --time=4:00:00 train.sbatch fashion
# The script adds this overlay. The numbers of nodes and devices are the job's.
trainer: {strategy: ddp, num_nodes: auto, devices: auto, precision: auto}
