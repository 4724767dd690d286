test-gpu: $(READY) ## recipes, several devices, resuming, guards and speed on this machine's GPUs
	$(BIN)/python -m tests.devices.on_gpu $(ARGS)

bench: $(if $(ARGS),,bench-search)

bench-search: $(READY) ## time a study and a search beside the usual programs
	$(BIN)/python -m benchmarks.search $(ARGS)

FLOORS := .venv/floors

.PHONY: docs test-floors
docs: $(READY) ## write the reference pages that come from the code
	$(BIN)/python -m docs.generate

test-floors: ## the tests on the oldest version of each library that pyproject.toml allows
	$(PYTHON) -m venv --clear $(FLOORS)
	$(PYTHON) tests/floors.py > $(FLOORS)/pins.txt
	$(FLOORS)/bin/pip install --quiet --constraint $(FLOORS)/pins.txt --editable ".[$(EXTRAS)]"
	@# That test installs the pins of constraints.txt, with no index to fetch them from.
	$(FLOORS)/bin/pytest --quiet --numprocesses=2 --dist=loadgroup -k "not follows_its_pin" $(ARGS)
