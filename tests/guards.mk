OLDEST := .venv/oldest-lightning

.PHONY: test-oldest
test-oldest: $(READY) ## the guards' tests on the oldest Lightning that they support
	@# Only Lightning is replaced: the folder goes first on the path, before the installed one.
	test -d $(OLDEST) || $(BIN)/pip install --quiet --no-deps --target $(OLDEST) lightning==2.2.0 pytorch-lightning==2.2.0
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/pytest --quiet --numprocesses=2 tests/guards $(ARGS)
