import json
import shutil
from pathlib import Path

import pytest

import heldout
from heldout import UserError, cli
from heldout.runs.store.folder import Run
from tests.analysis.study_parts import HERE, small_study
from tests.runs.samples import OWN, finish, fit, fit_own, start, write_table

QUICK = {"trainer.max_epochs": 2}


@pytest.fixture(autouse=True)
def _no_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")


def test_only_what_differs_is_shown_and_two_factors_are_pointed_out(project, capsys):
    runs = [
        fit("plain", QUICK),
        fit("<slow>", QUICK | {"optimizer.lr": 1e-5, "seed": 1}),
        fit("both", QUICK | {"optimizer.lr": 1e-5, "model.width": 4}),
    ]
    cli.main(["compare", *map(str, runs), "--json"])
    out, said = capsys.readouterr()
    result = json.loads(out)
    assert result["settings"] == ["model.width", "optimizer.lr", "seed"]
    assert (result["comparable"], result["best"]) == (True, "plain")
    for entry, run in zip(result["runs"], runs, strict=True):
        assert all(entry[key] == run.summary[key] for key in ("train", "val", "gap", "cost"))
    (note,) = result["notes"]
    assert note.startswith("both: more than one factor changed")
    assert note in said
    assert "weight_decay" not in said
    page = (project / result["page"]).read_text()
    assert page.index("plain has the best") < page.index("<svg")
    assert "&lt;slow&gt;" in page
    assert "<slow>" not in page


def test_other_rows_or_another_metric_are_not_comparable():
    write_table("other.csv", seed=1)
    runs = [
        fit("plain", QUICK),
        fit("rows", QUICK | {"data.source": "other.csv"}),
        fit("target", QUICK | {"data.target": "a"}),
    ]
    result = heldout.compare(*runs)
    assert [run["comparable"] for run in result.runs] == [True, False, False]
    assert result.best is None
    assert "other validation rows" in result.notes[0]
    assert "another metric (r2, not auroc)" in result.notes[1]


def test_another_network_is_one_factor():
    runs = fit("mlp", QUICK), fit("own", QUICK | {"model": f"{OWN}.Normed"})
    (_, own), notes = (result := heldout.compare(*runs)).runs, result.notes
    assert (own["factors"], notes) == (["model.class_path"], [])


def test_a_test_score_comes_with_the_looks_so_far_and_without_torch(project):
    first, later = fit("first", QUICK), fit("elsewhere/later", QUICK | {"seed": 1})
    heldout.final(first)
    heldout.final(later, reason="a second look")
    shutil.copytree("elsewhere/later", "moved")
    script = (
        "import sys, heldout; heldout.compare(*sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    code, output = finish(start("-c", script, "first", "moved", cold=True))
    assert code == 0, output
    assert "first: This test set has had 2 looks" in output
    assert "first: This test set has had 2 looks" in (project / "runs/compare.html").read_text()


def test_a_study_stands_for_its_runs_failed_ones_too():
    study = small_study([{"optimizer.lr": 1e38}, {"data.fraction": 0.5}], seeds=1)
    result = heldout.compare(study.folder, out="pages/study.html")
    assert [(run["name"], run["comparable"]) for run in result.runs] == [
        ("baseline/seed-0", True),
        ("data.fraction=0.5/seed-0", True),
        ("optimizer.lr=1e+38/seed-0", False),
    ]


def test_a_folder_of_many_runs_gives_one_sorted_table_and_one_note(project, capsys):
    run = fit("template", QUICK)
    recipe, summary = (run.path / "recipe.yaml").read_text(), run.summary
    for n in range(60):
        folder = shutil.copytree(run, f"many/{n}", ignore=shutil.ignore_patterns("*.ckpt"))
        changed = recipe.replace("lr: 0.02", f"lr: {(n + 1) / 700}").replace("h: 16", f"h: {n % 3}")
        Path(folder, "recipe.yaml").write_text(changed)
        Run(Path(folder)).write_summary(summary | {"val": {"auroc": 0.9 - abs(n - 40) / 100}})
    result, said = heldout.compare("many"), capsys.readouterr().out.splitlines()
    assert (len(result.runs), result.best["name"], len(result.notes)) == (60, "40", 1)
    assert said[1].split()[:2] == ["40", "0.9000"]
    assert " 0.0586 " in said[1]
    assert len(said) < 30
    assert result.page.read_text().count("<svg") == 4  # two of curves, and one for each key


def test_own_classes_rank_by_the_monitored_score_on_rows_known_to_be_the_same():
    keys = QUICK | {"datamodule": f"{HERE}.FixedClouds"}
    runs = fit_own("narrow", keys), fit_own("wide", keys | {"module.code": 6})
    result = heldout.compare(*runs, fit_own("drawn", QUICK))
    assert [run["comparable"] for run in result.runs] == [True, True, False]
    assert not any("nothing shows" in note for note in result.notes)
    beside = heldout.compare(fit("f1", QUICK | {"stopping.monitor": "val/f1"}), runs[0])
    assert (beside.metric, beside.higher_is_better) == ("f1", True)
    assert [run["settings"]["optimizer.lr"] for run in beside.runs] == [0.02, None]


def test_the_page_replaces_an_earlier_comparison_and_no_other_file():
    run = fit("run", QUICK)
    assert heldout.compare(run, out="page.html").page == heldout.compare(run, out="page.html").page
    for file in (run.path / "report.html", Path("rows.csv")):
        file.write_text("<title>Mine</title>")
        with pytest.raises(UserError, match="is not a comparison"):
            heldout.compare(run, out=file)
        assert file.read_text() == "<title>Mine</title>"


def test_what_is_no_run_is_refused():
    with pytest.raises(UserError, match="not a run folder"):
        heldout.compare("nowhere")
    with pytest.raises(UserError, match="ENTITY/PROJECT"):
        heldout.compare(wandb="project")
    with pytest.raises(UserError, match="no runs to compare"):
        heldout.compare()
