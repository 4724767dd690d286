PYTHON ?= python3
RECIPE ?= digits
EXTRAS ?= dev,text,sft
BENCH ?= $(BIN)/python -m benchmarks.speed
TORCH_INDEX ?= https://download.pytorch.org/whl
BIN := .venv/bin
READY := .venv/installed
PINS := $(addprefix --constraint ,$(wildcard constraints.txt))

.PHONY: help install train resume final refit evaluate audit study tune diagnose compare test lint bench

help: ## list the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | awk -F':.*## ' '{printf "%-12s %s\n", $$1, $$2}'

install: $(READY) ## build .venv, as the other targets do when needed: [TORCH_BUILD=cpu|cu126]

ifdef TORCH_BUILD
.PHONY: $(READY)
endif

$(READY): pyproject.toml $(wildcard constraints.txt)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@# pip would take another commit of the same version for installed already.
	@# heldout-callbacks is a part of heldout, and the two would share files.
	@rm -f $@
	@$(BIN)/pip uninstall -qq --yes heldout heldout-callbacks
ifdef TORCH_BUILD
	@$(BIN)/pip uninstall -qq --yes torch
	@# That index has few versions of torch's dependencies, so the next step brings those.
	$(BIN)/pip install --quiet $(PINS) --no-deps --index-url $(TORCH_INDEX)/$(TORCH_BUILD) torch
endif
	$(BIN)/pip install --quiet $(PINS) --editable ".[$(EXTRAS)]"
	@touch $@

# The shell reads these from the environment, so quotes and $ in them stay text.
export HELDOUT_RUN := $(value RUN)
export HELDOUT_REASON := $(value REASON)
export HELDOUT_INPUT := $(value INPUT)
unexport RUN REASON INPUT

train: $(READY) ## train: RECIPE="table ddp" ARGS="--seed=1"
	@$(BIN)/heldout train $(RECIPE) $(ARGS)

resume: $(READY) ## continue a stopped run: RUN=runs/...
	@$(BIN)/heldout resume "$$HELDOUT_RUN"

final: $(READY) ## the one look at the test set: RUN=runs/... [REASON="..."]
	@$(BIN)/heldout final "$$HELDOUT_RUN" $${HELDOUT_REASON:+--reason="$$HELDOUT_REASON"}

refit: $(READY) ## train a chosen run on its training and validation rows: RUN=runs/...
	@$(BIN)/heldout refit "$$HELDOUT_RUN" $(ARGS)

evaluate: $(READY) ## score new data, and explain a drop: RUN=runs/... INPUT=new.csv
	@$(BIN)/heldout evaluate $${HELDOUT_RUN:+"$$HELDOUT_RUN"} $${HELDOUT_INPUT:+"$$HELDOUT_INPUT"} $(ARGS)

audit: $(READY) ## check the data and the split, without training
	@$(BIN)/heldout audit $(RECIPE) $(ARGS)

study: $(READY) ## one factor at a time: ARGS="--vary model.dropout=0,0.3"
	@$(BIN)/heldout study $(RECIPE) $(ARGS)

tune: $(READY) ## search, then test the winner: ARGS="--search optimizer.lr=log:1e-4:0.1"
	@$(BIN)/heldout tune $(RECIPE) $(ARGS)

diagnose: $(READY) ## why is it poor on new data?
	@$(BIN)/heldout diagnose $(RECIPE) $(ARGS)

compare: $(READY) ## compare runs: RUN="runs/a runs/b"
	@$(BIN)/heldout compare $$HELDOUT_RUN $(ARGS)

test: $(READY) ## run the tests
	$(BIN)/pytest --quiet --numprocesses=2 --dist=loadgroup $(ARGS)

lint: $(READY) ## ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY) ## measure speed
	$(BENCH) $(ARGS)

-include $(wildcard tests/*.mk)
