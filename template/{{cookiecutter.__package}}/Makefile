{{ heldout_file(
    "Makefile",
    RECIPE="baseline",
    EXTRAS="dev",
    BENCH="$(BIN)/heldout train $(RECIPE) --trainer.max_epochs=3 --trainer.profiler=simple",
) -}}
