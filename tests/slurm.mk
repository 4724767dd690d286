.PHONY: test-slurm
test-slurm: $(READY) ## requeue a run and cancel a search's job on a two-node SLURM on loopback (needs root)
	$(BIN)/pytest --quiet tests/runs/slurm_cluster.py
