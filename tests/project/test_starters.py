"""Each task's new project trains on its sample, and passes the tests that it comes with."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.project.generating import generate, run
from tests.runs.samples import finish, start


def enter(repository, task, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(generate(repository, "--no-input", f"task={task}"))


def its_tests():
    return finish(start("-m", "pytest", "--quiet", "-p", "no:cacheprovider"))


@pytest.mark.parametrize(
    ("task", "has_learned"),
    [
        ("table", lambda run: run["val"]["balanced_accuracy"] > 0.9),
        ("images", lambda run: run["val"]["balanced_accuracy"] > 0.9),
        ("text", lambda run: run["val"]["balanced_accuracy"] > 0.9),
        ("sft", lambda run: run["val"]["loss"] < run["trivial"]["loss"] / 2),
        ("custom", lambda run: run["val"]["f1"] > 0.6),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_starter_learns_and_passes_its_tests(repository, task, has_learned, monkeypatch):
    enter(repository, task, monkeypatch)
    fewer_epochs = ["--trainer.max_epochs=4"] if task in ("table", "images") else []
    code, output = finish(start("-m", "heldout", "train", "baseline", "--out=run", *fewer_epochs))
    assert code == 0, output
    assert has_learned(json.loads(Path("run/summary.json").read_text()))
    code, output = its_tests()
    assert code == 0, output
    assert "3 passed" in output
    run(sys.executable, "-m", "ruff", "check", ".")
    run(sys.executable, "-m", "ruff", "format", "--check", ".")


def test_the_tests_follow_the_recipe_to_own_classes(repository, monkeypatch):
    enter(repository, "table", monkeypatch)
    shutil.copy(Path(__file__).parents[1] / "runs/own.py", "my_project/own.py")
    Path("recipes/baseline.yaml").write_text(
        "module: my_project.own.Autoencoder\nmodule.code: 6\ndatamodule: my_project.own.Clouds\n"
    )
    code, output = its_tests()
    assert code == 0, output


def test_the_tests_fail_on_a_split_that_parts_a_group(repository, monkeypatch):
    enter(repository, "custom", monkeypatch)
    data = Path("my_project/data.py")
    leaky = data.read_text().replace("not in test_people | val_people", "not in val_people")
    data.write_text(leaky)
    code, output = its_tests()
    assert code == 1
    assert "train and test share 12 groups" in output
