"""The real W&B client, against a stand-in server on loopback."""

import json
import re
import shutil
from pathlib import Path

import pytest
import wandb

import heldout
from heldout import UserError
from heldout.runs.store.folder import Run
from tests.analysis.wandb_reader import read_report, read_view
from tests.analysis.wandb_server import serving
from tests.runs.samples import FLAGS, finish, start, write_table

QUICK = [*FLAGS, "--trainer.max_epochs=2"]
PREAMBLE = "import heldout; from tests.runs.samples import KEYS; KEYS['trainer.max_epochs'] = 2\n"


@pytest.fixture
def server(project, monkeypatch):
    """This process and those that it starts are logged in to the stand-in."""
    with serving() as store:
        for place in ("HOME", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
            monkeypatch.setenv(place, str(project))
        settings = {"WANDB_BASE_URL": store.url, "WANDB_API_KEY": "k" * 40, "WANDB_MODE": "online"}
        for name, value in (settings | {"NETRC": str(project / "netrc")}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        wandb.teardown()  # the client keeps its settings until then
        yield store
        wandb.teardown()


def python(*words, **variables):
    code, output = finish(start(*words, **variables))
    assert code == 0, output
    return output


def compared(*names, **options):
    return heldout.compare(*names, wandb="team/project", **options).to_json()


def id_of(run):
    return Run.open(run).summary["wandb"]["id"]


def order(name, lr):
    return {"type": "run", "run_id": name, "program": "", "args": {"optimizer.lr": {"value": lr}}}


def test_the_first_run_saves_a_view_and_runs_are_linked_without_any_data(server, project):
    write_table(labels=("private-label", "other-label"))
    program = """
first = heldout.train("table", out="first", **KEYS)
heldout.train("table", out="warm", init_from="first", **KEYS)
heldout.final(heldout.refit(first, out="refit"))
"""
    output = python("-c", PREAMBLE + program)
    assert "W&B failed" not in output
    assert "W&B did not" not in output
    (url,) = re.findall(r"W&B workspace: (\S+)", output)
    assert output.count(url) == 1
    view, first, warm, refit = read_view(url), *map(id_of, ("first", "warm", "refit"))
    assert ["LinePlot", "val/auroc", "train/auroc"] in view["panels"]
    assert ["LinePlot", "gap/loss"] in view["panels"]
    assert re.match(r"Metric\(.JobType.\) not in \['trial'", view["filters"])
    assert (view["groupby"], server.config(warm)["arm"]) == (["arm"], "warm")
    shown = {key for _, *keys in view["panels"] for key in keys}
    shown |= {column.removeprefix("summary:") for column in view["columns"][1:]}
    assert {"interval/val/auroc_low", "cost/seconds", "findings"} < shown
    assert shown <= server.summary(first).keys()

    matrix = server.table(first, "charts/confusion_matrix_table")
    assert sum(count for *_, count in matrix) == Run.open("first").summary["rows"]["val"]
    assert server.table(first, "charts/precision_recall_table")
    assert server.config(first)["optimizers"]["0"]["name"] == "AdamW"

    (weights,) = (name for run, name in server.made if run == first and "weights" in name)
    split = server.summary(first)["lineage/split"]
    assert set(server.used) == {(first, split), (warm, split), (warm, weights), (refit, weights)}
    assert [run for run, name in server.made if name.startswith("test-look")] == [refit]
    assert not any(name.startswith("model") for name in server.artifacts)
    assert not any(b"private-label" in body for body in server.received)

    (tested,) = [run for run in compared()["runs"] if run.get("test")]
    assert tested["test"].keys() == Run.open("refit").summary["test"].keys()

    # On another machine, with the keys that send more.
    shutil.rmtree("wandb")
    keys = ["--wandb.checkpoint=true", "--wandb.class_names=true", "--out=more"]
    assert "W&B workspace" not in python("-m", "heldout", "train", "table", *QUICK, *keys)
    assert len(server.views) == 1
    assert f"model-{id_of('more')}" in server.artifacts
    assert server.table(id_of("more"), "charts/confusion_matrix_table")[0][0] == "other-label"


def test_a_view_that_is_refused_costs_a_warning_and_is_tried_again(server):
    write_table()
    server.refused = {"UpsertView2"}
    output = python("-m", "heldout", "train", "table", *QUICK, "--out=first")
    assert "W&B did not take the workspace view" in output
    assert server.summary(id_of("first"))["status"] == "finished"
    server.refused = set()
    Path("netrc").write_text(f"machine {server.url[7:]} login user password {'k' * 40}\n")
    assert "W&B workspace" in python("-m", "heldout", "train", "table", *QUICK, WANDB_API_KEY="")


def test_a_sweep_fills_its_own_runs_and_an_offline_run_keeps_both_its_parts(server):
    write_table()
    server.sweep = [order("opened", 0.01), order("not-opened", 0.03)]
    python("-m", "tests.analysis.wandb_user")
    assert list(server.runs) == ["opened", "not-opened", id_of("stopped")]
    for name in server.runs:
        rows = map(json.loads, server.histories[name])
        assert [row["epoch"] for row in rows if "val/loss" in row] == [0, 1, 2, 3]
        assert server.summary(name)["val/auroc"] > 0.8
    assert server.summary("opened")["mine"] == 1


def test_a_study_is_one_group_with_a_report_and_reads_back_page_by_page(server, project):
    write_table()
    words = ["-m", "heldout", "study", "table", *QUICK, "--vary=data.fraction=0.5", "--seeds=2"]
    output = python(*words, "--workers=1", "--out=s", WANDB_RUN_ID="named-by-an-agent")
    runs = list(server.runs.values())
    assert [run["jobType"] for run in runs] == [
        *["baseline"] * 2,
        *["data.fraction=0.5"] * 2,
        "study",
    ]
    assert runs[-1]["name"] == "named-by-an-agent"
    (group,) = {run["group"] for run in runs}
    assert server.config(runs[2]["name"])["data"]["fraction"] == 0.5
    assert len({server.config(run["name"])["arm"] for run in runs[:4]}) == 2

    arms = json.loads(Path("s/study.json").read_text())["result"]["arms"]
    assert [row[2] for row in server.table(runs[-1]["name"], "study/arms")] == [
        arm["mean"] for arm in arms
    ]
    low, _, high = server.table(runs[-1]["name"], "study/differences_table")
    assert [low[0], high[0]] == arms[1]["interval"]
    assert "W&B workspace" in output
    url = re.search(r"W&B:  (\S+)", output)[1]
    report = read_report(url)
    result, by_arm, _ = report["grids"]
    assert report["text"][0] in output
    assert [keys[1] for keys in result["panels"]] == [
        "study/arms",
        "study/differences_table",
        "study/learning_curve_table",
    ]
    assert all(run["name"] in by_arm["filters"] for run in runs[:4])
    assert by_arm["groupby"] == ["config.arm.value"]
    assert ["LinePlot", "val/auroc", "train/auroc"] in by_arm["panels"]
    assert url in python("-m", "heldout", "resume", "s")

    result = compared(group, report=True)
    assert (result["metric"], result["settings"]) == ("auroc", ["data.fraction", "seed"])
    assert (result["comparable"], result["notes"], len(result["runs"])) == (True, [], 4)
    local = Run.open("s/data.fraction=0.5/seed-1").summary
    for split in ("train", "val", "gap"):
        assert result["runs"][3][split] == pytest.approx(local[split])
    assert (project / result["page"]).read_text().count("<svg") == 2
    report = read_report(result["report"])
    assert report["text"][0].startswith(f"{result['best']} has the best")
    assert ["ScatterPlot", "rows/train", "val/auroc"] in report["grids"][1]["panels"]


def test_a_searchs_trials_have_scores_of_their_own_and_are_not_compared(server):
    write_table()
    search = ["--search=optimizer.lr=log:1e-3:0.1", "--trials=2", "--folds=1", "--seeds=1"]
    output = python("-m", "heldout", "tune", "table", *QUICK, *search)
    trials = [id for id, run in server.runs.items() if run["jobType"] == "trial"]
    assert len(trials) == 3
    for id in trials:
        logged = {
            *server.summary(id),
            *(key for row in server.histories[id] for key in json.loads(row)),
        }
        assert "trial/val/auroc" in logged
        assert not any(key.startswith(("val/", "train/", "gap/", "interval/")) for key in logged)
    report = read_report(re.search(r"W&B:  (\S+)", output)[1])
    axes = ["ParallelCoordinatesPlot", "optimizer.lr", "trial/val/auroc"]
    assert report["grids"][-1]["panels"] == [axes]

    server.served.clear()
    result = compared()
    assert (result["runs"][0]["name"], len(result["runs"])) == ("baseline seed-0", 2)
    assert result["comparable"]
    assert not set(server.served) & set(trials)
    result = compared(trials[0], server.runs[trials[0]]["group"])
    assert [run["comparable"] for run in result["runs"]] == [True, True, False]


def test_runs_of_other_programs_are_read_as_far_as_they_go(server, project):
    def add(name, lr, **summary):
        config = json.dumps({"optimizer": {"value": {"lr": lr}}, "_wandb": {"value": {"t": name}}})
        server.add(name, displayName="<twin>", config=config, summaryMetrics=json.dumps(summary))

    add("a", 0.1, val_loss={"min": 0.5}, train_loss=0.1, test_loss=0.6)
    add("b", 0.2, val_loss=0.4)
    add("c", 0.3, val_loss="NaN")
    result = compared()
    assert (result["settings"], result["best"]) == (["optimizer.lr"], "<twin> (b)")
    assert [run["comparable"] for run in result["runs"]] == [True, True, False]
    assert (result["runs"][0]["train"], result["runs"][0]["looks"]) == ({}, None)
    assert any("nothing shows whether the validation rows" in note for note in result["notes"])
    assert "<twin>" not in (project / result["page"]).read_text()


def test_a_test_score_shows_the_looks_of_later_runs_too(server):
    for looks in (1, 2):
        summary = {"val/r2": 0.5, "test/r2": 0.4, "val_fingerprint": "f", "looks": looks}
        server.add(f"look-{looks}", summaryMetrics=json.dumps(summary))
    assert [run["looks"] for run in compared("look-1")["runs"]] == [2]


def test_what_cannot_be_read_is_a_short_error(server, monkeypatch):
    server.add("first")
    with pytest.raises(UserError, match=r"^cannot read team/missing from W&B: .*\n.*$"):
        heldout.compare(wandb="team/missing")
    with pytest.raises(UserError, match="Did you mean 'first'"):
        compared("frist")
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(UserError, match="wandb login"):
        compared()
