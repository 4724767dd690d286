test-gpu: $(READY) ## recipes, several devices, resuming, guards and speed on this machine's GPUs
	$(BIN)/python -m tests.devices.on_gpu $(ARGS)
