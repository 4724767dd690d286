test-gpu: $(READY) ## recipes, several devices, resuming, guards and speed on this machine's GPUs
	$(BIN)/python -m tests.devices.on_gpu $(ARGS)

bench: $(if $(ARGS),,bench-search)

bench-search: $(READY) ## time a study and a search beside the usual programs
	$(BIN)/python -m benchmarks.search $(ARGS)
