"""The real W&B client, against a stand-in server on loopback."""

import json
import sys

import pytest

from tests.analysis.wandb_server import serving
from tests.runs.samples import FLAGS, finish, start, write_table


@pytest.fixture
def server():
    with serving() as store:
        yield store


def heldout(server, project, *words, key="k" * 40, module="heldout"):
    """In a process of its own, as the client reads its settings once."""
    places = ("HOME", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "TMPDIR")
    settings = dict.fromkeys(places, str(project)) | {"NETRC": str(project / "netrc")}
    settings |= {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": key, "WANDB_MODE": "online"}
    return finish(start("-m", module, *words, WANDB_ERROR_REPORTING="false", **settings))


def compared(server, project, *words):
    code, output = heldout(server, project, "compare", "--wandb", "team/project", "--json", *words)
    assert code == 0, output
    return json.loads(output.splitlines()[-1])


def order(name, lr):
    return {"type": "run", "run_id": name, "program": "", "args": {"optimizer.lr": {"value": lr}}}


def test_a_sweep_fills_its_own_runs_and_an_offline_run_keeps_both_its_parts(server, project):
    write_table()
    server.sweep = [order("opened", 0.01), order("not-opened", 0.03)]
    code, output = heldout(server, project, module="tests.analysis.wandb_user")
    assert code == 0, output
    resumed = json.loads((project / "stopped/summary.json").read_text())["wandb"]["id"]
    assert list(server.runs) == ["opened", "not-opened", resumed]
    for name in server.runs:
        rows = map(json.loads, server.histories[name])
        assert [row["epoch"] for row in rows if "val/loss" in row] == [0, 1, 2, 3]
        assert json.loads(server.runs[name]["summaryMetrics"])["val/auroc"] > 0.8
    assert json.loads(server.runs["opened"]["summaryMetrics"])["mine"] == 1


def test_a_study_is_one_group_with_a_job_type_an_arm_and_reads_back_page_by_page(server, project):
    write_table()
    flags = [*FLAGS, "--vary=model.width=4", "--seeds=2", "--workers=1", "--out=s"]
    server.command = [sys.executable, "-m", "heldout", "study", "table", *flags, "${args}"]
    server.sweep = [order("named-by-the-agent", 0.01)]
    code, output = heldout(server, project, "agent", "--count=1", "team/project/s", module="wandb")
    assert code == 0, output
    runs = list(server.runs.values())
    assert runs[-1]["name"] == "named-by-the-agent"
    assert json.loads(runs[0]["config"])["optimizer"]["value"]["lr"] == 0.01
    assert [run["jobType"] for run in runs] == [*["baseline"] * 2, *["model.width=4"] * 2, "study"]
    (group,) = {run["group"] for run in runs}
    assert json.loads(runs[2]["config"])["model"]["value"]["width"] == 4
    (table,) = (json.loads(body) for path, body in server.uploads.items() if "media/table" in path)
    assert [row[0] for row in table["data"]] == ["baseline", "model.width=4"]
    assert any(b"Difference from the baseline" in body for body in server.uploads.values())

    result = compared(server, project, group)
    assert server.cursors == [None, "2", "4"]
    assert (result["metric"], result["settings"]) == ("auroc", ["model.width", "seed"])
    assert result["comparable"]
    assert result["notes"] == []
    local = json.loads((project / "s/model.width=4/seed-1/summary.json").read_text())
    assert len(result["runs"]) == 4
    for split in ("train", "val", "gap"):
        assert result["runs"][3][split] == pytest.approx(local[split])
    assert (project / result["page"]).read_text().count("<svg") == 2


def test_runs_of_other_programs_are_read_as_far_as_they_go(server, project):
    def add(name, lr, **summary):
        config = json.dumps({"optimizer": {"value": {"lr": lr}}, "_wandb": {"value": {"t": name}}})
        server.add(name, displayName="<twin>", config=config, summaryMetrics=json.dumps(summary))

    add("a", 0.1, val_loss={"min": 0.5}, train_loss=0.1, test_loss=0.6)
    add("b", 0.2, val_loss=0.4)
    add("c", 0.3, val_loss="NaN")
    result = compared(server, project)
    assert (result["settings"], result["best"]) == (["optimizer.lr"], "<twin> (b)")
    assert [run["comparable"] for run in result["runs"]] == [True, True, False]
    assert (result["runs"][0]["train"], result["runs"][0]["looks"]) == ({}, None)
    assert any("nothing shows whether the validation rows" in note for note in result["notes"])
    assert "<twin>" not in (project / result["page"]).read_text()


def test_a_test_score_shows_the_looks_of_later_runs_too(server, project):
    for looks in (1, 2):
        summary = {"val/r2": 0.5, "test/r2": 0.4, "val_fingerprint": "f", "looks": looks}
        server.add(f"look-{looks}", summaryMetrics=json.dumps(summary))
    assert [run["looks"] for run in compared(server, project, "look-1")["runs"]] == [2]


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("team/missing", "k" * 40, "cannot read team/missing"),
        ("team/project", "", "wandb login"),
    ],
)
def test_what_cannot_be_read_is_a_short_error(server, project, name, key, message):
    code, output = heldout(server, project, "compare", "--wandb", name, key=key)
    assert code == 2
    assert message in output
    assert len(output.splitlines()) <= 4
