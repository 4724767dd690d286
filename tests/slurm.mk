.PHONY: test-slurm
test-slurm: $(READY) ## requeue a job on a two-node SLURM on loopback (needs root)
	$(BIN)/pytest --quiet tests/runs/slurm_cluster.py
