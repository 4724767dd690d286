"""heldout as users get it: installed outside the checkout, from git or from a wheel."""

import json
import shutil
import sys
from pathlib import Path

from tests.project.generating import ROOT, borrowing_venv, commit, dependency, generate, run
from tests.runs.samples import finish, start


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_a_new_project_installs_follows_its_pin_trains_and_lints(repository, monkeypatch):
    if (ROOT / ".mypy_cache").exists():  # reading torch anew takes mypy most of a minute
        shutil.copytree(ROOT / ".mypy_cache", "mypy")
    monkeypatch.setenv("MYPY_CACHE_DIR", str(Path("mypy").absolute()))
    source = Path(shutil.copytree(repository, "heldout.git")).absolute()
    project = generate(source.as_uri(), "--no-input")
    borrowing_venv(project / ".venv")
    (site,) = project.glob(".venv/lib/python*/site-packages")
    (source / "template/heldout/later.py").touch()
    old, new = dependency(project).rpartition("@")[2], commit(source)

    run("make", "install", cwd=project)
    assert (site / "heldout/recipes/digits.yaml").is_file()
    assert not (site / "heldout/later.py").exists()

    pyproject = project / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().replace(old, new))
    run("make", "train", "lint", "ARGS=--trainer.max_epochs=3", cwd=project)
    assert (site / "heldout/later.py").exists()
    (folder,) = (project / "runs").iterdir()
    assert summary(folder)["val"]["balanced_accuracy"] > 0.9


def test_a_wheel_holds_all_that_a_run_needs(repository):
    tools = borrowing_venv(Path("venv").absolute())
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository)
    run(tools / "pip", "install", "--no-deps", *Path().glob("heldout-*.whl"))
    (site,) = Path("venv").absolute().glob("lib/python*/site-packages")
    assert not list(site.rglob("*cookiecutter*"))
    assert "usage: heldout" in run(tools / "heldout", "--help").stdout
    loaded = run(tools / "python", "-c", "import sys, heldout_callbacks; print(*sys.modules)")
    assert not {"heldout", "wandb", "datasets", "sklearn"} & set(loaded.stdout.split())

    Path("train.py").write_text(
        "import heldout\n"
        "heldout.train('digits', trainer={'max_epochs': 1}, out='run')\n"
        "print(heldout.__file__)"
    )
    code, output = finish(start("train.py", PYTHONPATH=str(site)))
    assert code == 0, output
    assert str(site) in output
    assert summary(Path("run"))["status"] == "finished"
    assert Path("run/report.html").exists()
