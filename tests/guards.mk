OLDEST := .venv/oldest-lightning

.PHONY: test-oldest
test-oldest: $(READY) ## the guards' tests on the oldest Lightning that they support
	@# The folder goes first on the path. Lightning 2.2 imports pkg_resources, from an older setuptools.
	test -d $(OLDEST) || $(BIN)/pip install --quiet --no-deps --target $(OLDEST) lightning==2.2.0 pytorch-lightning==2.2.0 "setuptools<80"
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/pytest --quiet --numprocesses=2 tests/guards $(ARGS)
