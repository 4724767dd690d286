"""heldout as users get it: installed outside the checkout, from git or from a wheel."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.project.generating import borrowing_venv, commit, dependency, generate, run


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize("task", ["table", "images", "text"])
def test_a_new_project_trains_tests_and_lints(repository, task, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("MYPY_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "mypy"))
    project = generate(repository, "--no-input", f"task={task}")
    borrowing_venv(project / ".venv")
    run("make", "train", "lint", cwd=project)
    run("make", "test", "ARGS=--numprocesses=0", cwd=project)
    (folder,) = (project / "runs").iterdir()
    assert summary(folder)["val"]["balanced_accuracy"] > 0.9


def test_moving_the_pin_upgrades(repository):
    source = Path(shutil.copytree(repository, "heldout.git")).absolute()
    project = generate(source.as_uri(), "--no-input")
    python = borrowing_venv(project / ".venv") / "python"
    (source / "template/heldout/later.py").touch()
    old, new = dependency(project).rpartition("@")[2], commit(source)

    run("make", "install", cwd=project)
    assert "heldout.later" in run(python, "-c", "import heldout.later", check=False).stderr
    pyproject = project / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().replace(old, new))
    run("make", "install", cwd=project)
    run(python, "-c", "import heldout.later")


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_heldout_trains(repository, form):
    tools = borrowing_venv(Path("venv").absolute())
    source = f"git+{repository.as_uri()}"
    if form == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository)
        (source,) = Path().glob("heldout-*.whl")
    run(tools / "pip", "install", "--no-deps", source)
    (site,) = Path("venv").glob("lib/python*/site-packages")
    assert (site / "heldout/recipes/digits.yaml").is_file()
    assert not list(site.rglob("*cookiecutter*"))

    run(tools / "heldout", "train", "digits", "--trainer.max_epochs=1", "--out=run")
    assert summary(Path("run"))["status"] == "finished"
    loaded = run(tools / "python", "-c", "import sys, heldout_callbacks; print(*sys.modules)")
    assert not {"heldout", "wandb", "datasets", "sklearn"} & set(loaded.stdout.split())
