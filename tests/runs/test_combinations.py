"""Every shipped task, optimizer and strategy, pairwise: train, stop, resume, final and predict."""

import itertools
from contextlib import chdir
from pathlib import Path

import pytest

import heldout
from heldout import recipe
from heldout.runs.final import final
from heldout.runs.store.folder import Run
from tests.runs.combinations import (
    CASES,
    COMPARED,
    OPTIMIZERS,
    STRATEGIES,
    TASKS,
    train_both,
    write_sources,
)
from tests.runs.samples import assert_same_run
from tests.runs.two_processes import in_two_processes

pytestmark = pytest.mark.xdist_group("combinations")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("combinations")
    with chdir(folder):
        write_sources()
        Path("two-pairs.jsonl").write_text('{"prompt": "a b"}\n{"prompt": "c"}')
        for code, output in in_two_processes(
            "-m", "tests.runs.combinations", WANDB_MODE="disabled"
        ):
            assert code == 0, output
    return folder


def test_the_cases_cover_each_pair_of_all_that_is_shipped():
    trees = {path.stem: recipe.parse(path) for path in recipe.shipped_folder().glob("*.yaml")}
    assert {name for name, tree in trees.items() if "model" in tree} == set(TASKS)
    factors = (TASKS, OPTIMIZERS, STRATEGIES)
    for first, second in itertools.combinations(range(3), 2):
        pairs = set(itertools.product(factors[first], factors[second]))
        assert {(case[first], case[second]) for case in CASES} == pairs


@pytest.mark.parametrize(("task", "optimizer", "strategy"), CASES)
def test_train_stop_resume_final_and_predict(task, optimizer, strategy, sources, monkeypatch):
    monkeypatch.chdir(sources / task)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("heldout.runs.store.summaries.write_report", lambda run: None)
    if strategy == "one":
        train_both(task, optimizer, strategy)
    run = Run.open(optimizer)
    assert [row["step"] for row in run.history if row["step"]] == [2, 4]
    if task in COMPARED or strategy == "one":
        assert_same_run(run, Run.open(f"{optimizer}-unbroken"))
    assert run.summary["status"] == "finished"
    assert "best-not-reproduced" not in {finding["check"] for finding in run.summary["findings"]}
    summary = final(run, quiet=True).summary
    low, high = summary["intervals"]["test"]["loss"]
    assert low < summary["test"]["loss"] < high
    if task == "sft":  # it generates, which takes longer than all the rest
        assert len(heldout.predict(run, "../two-pairs.jsonl")) == 2
    else:
        assert len(heldout.predict(run, TASKS[task]["data.source"])) == sum(
            summary["rows"].values()
        )
