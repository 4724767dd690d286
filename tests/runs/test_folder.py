"""Run folders that are damaged, half begun, copied, or someone else's."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

import heldout
from heldout import UserError
from heldout.runs.fit.signals import Interrupted
from heldout.runs.store.folder import Run
from tests.runs.own import At
from tests.runs.samples import FLAGS, assert_same_run, finish, fit, start, write_table
from tests.runs.two_processes import in_two_processes

BRIEF = {"trainer.max_epochs": 1}
PLANTED = """
import pathlib
from heldout.models.mlp import MLP as Net
pathlib.Path("imported").touch()
"""


def rewrite(run, change):
    """As someone would who made the folder to be opened by another."""
    tree = yaml.safe_load((run.path / "recipe.yaml").read_text())
    change(tree)
    (run.path / "recipe.yaml").write_text(yaml.safe_dump(tree))
    for path in (run.best, run.last):
        saved = torch.load(path, weights_only=True)
        saved["heldout"] |= {"recipe": tree, "root": str(run.path.resolve())}
        torch.save(saved, path)
    run.write_summary(run.summary | {"root": str(run.path.resolve())})


def stopped(keys=None):
    with pytest.raises(Interrupted):
        fit("run", keys, callbacks=[At(12, "SIGTERM")])
    return Run.open("run")


@pytest.mark.parametrize("name", ["planted.Net", "run.planted.Net"])
def test_no_code_is_imported_from_a_run_folder(name, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    run = fit("run", BRIEF)
    (run.path / "planted.py").write_text(PLANTED)
    (run.path / "pyproject.toml").touch()
    rewrite(run, lambda tree: tree["model"].update(class_path=name))
    for verb in (heldout.final, heldout.load, lambda run: heldout.predict(run, "rows.csv")):
        with pytest.raises(UserError, match=r"cannot import|inside the run folder"):
            verb(run)
    assert not Path("imported").exists()


def test_only_classes_of_the_expected_kind_are_built():
    run = fit("run", BRIEF)
    nested = {"class_path": "logging.FileHandler", "init_args": {"filename": "built"}}
    model = {
        "class_path": "heldout.models.text.PretrainedText",
        "init_args": {"config": {"a": nested}},
    }
    rewrite(run, lambda tree: tree.update(model=model))
    with pytest.raises(UserError, match="does not take a FileHandler"):
        heldout.load(run)
    assert not Path("built").exists()


def test_a_resumed_run_writes_nothing_outside_the_project(tmp_path_factory):
    outside, run = tmp_path_factory.mktemp("outside"), stopped()
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": str(outside)}}
    rewrite(run, lambda tree: tree["trainer"].update(logger=logger))
    with pytest.warns(UserWarning, match="outside this project"):
        assert heldout.resume(run).summary["status"] == "finished"
    assert not list(outside.iterdir())


def test_a_copied_project_uses_its_own_ledger(project, monkeypatch):
    monkeypatch.delenv("HELDOUT_LEDGER")
    Path("old").mkdir(), Path("old/pyproject.toml").touch()
    monkeypatch.chdir("old")
    fit("runs/a", BRIEF)
    monkeypatch.chdir(shutil.copytree(".", project / "new", ignore=shutil.ignore_patterns("wandb")))
    heldout.final("runs/a")
    assert [path.parent.name for path in project.glob("*/test-ledger.jsonl")] == ["new"]


def test_zeros_in_a_checkpoint_are_detected():
    run = fit("run", BRIEF | {"model.width": 128})
    data = bytearray(run.best.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 2048] = bytes(2048)
    run.best.write_bytes(data)
    with pytest.raises(UserError, match="damaged"):
        heldout.predict(run, "rows.csv")


def test_a_damaged_or_missing_file_is_named_and_costs_no_look():
    run = fit("run", BRIEF)
    for name in ("splits.parquet", "recipe.yaml", "metrics.csv", "summary.json"):
        path = run.path / name
        whole = path.read_bytes()
        for damaged in (b"\0\xff" * 20, b"", None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(UserError, match=name):
                heldout.final(run)
        path.write_bytes(whole)
    assert not Path("test-ledger.jsonl").exists()


def test_a_run_killed_before_its_first_summary_resumes():
    unbroken = fit("unbroken")
    Path("run").mkdir(), Path("run/.lock").touch()
    shutil.copy("unbroken/recipe.yaml", "run")
    with pytest.raises(UserError, match="heldout resume run"):
        fit("run")
    assert_same_run(heldout.resume("run"), unbroken)


def test_the_command_resumes_with_classes_from_the_project():
    write_table()
    Path("mine.py").write_text("from tests.runs.own import At, Normed")
    own = {"class_path": "mine.At", "init_args": {"step": 12, "send": "SIGTERM"}}
    keys = {"model": "mine.Normed", "trainer.callbacks": [own]}
    with pytest.raises(Interrupted):
        fit("run", keys)
    script = "from heldout.cli import main; main()"
    code, output = finish(start("-P", "-c", script, "resume", "run"))  # -P: as the command does
    assert code == 0, output


def test_a_script_trains_on_two_processes_and_then_takes_its_look():
    write_table()
    keys = dict(flag[2:].split("=") for flag in FLAGS)
    call = f"heldout.final(heldout.train('table', 'ddp', out='run', **{keys}))"
    Path("script.py").write_text(f"import heldout\nprint('looks', {call}.summary['looks'])")
    for code, output in in_two_processes("script.py"):
        assert code == 0, output
        assert output.count("looks 1") == 1
    assert Path("test-ledger.jsonl").read_text().count('"look"') == 1
