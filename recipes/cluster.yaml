# heldout study table cluster --cluster.partition=gpu --vary model.width=64,256
# Sends the runs of `study`, `tune` and `diagnose` to SLURM. Give the command on the login node.
cluster: {executor: slurm, jobs: 4, gpus: 1, cpus: 4, minutes: 240}
