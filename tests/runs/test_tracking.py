"""The real W&B client: offline, or against a server on loopback that is down."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from heldout.runs.store.folder import Run
from tests.runs.samples import FLAGS, finish, fit, start, write_table


def leet(*words):
    command = [Path(sys.executable).with_name("wandb"), "leet", *words]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_an_offline_run_holds_the_recipe_the_curves_and_the_best_scores(project):
    write_table(labels=("private-label", "other-label"))
    run = fit("first", {"optimizer.lr": 0.1, "trainer.max_epochs": 30, "stopping.patience": 3})
    (folder,) = (project / "wandb").glob("offline-run-*")
    read, summary = json.loads(leet("summary", folder)), run.summary
    assert read["config"]["model"]["width"] == 16
    assert read["config"]["optimizer"]["lr"] == 0.1
    assert read["summary"]["val/loss"] == summary["val"]["loss"] != run.history[-1]["val/loss"]
    assert read["summary"]["train/auroc"] == summary["train"]["auroc"]
    curve = leet("history", folder, "--keys", "val/loss")
    assert all(str(row["val/loss"])[:8] in curve for row in run.history)
    records = leet("inspect", "--json", folder)
    assert '"first"' in records
    assert '"table"' in records
    assert "private-label" not in records

    fit("second", {"trainer.max_epochs": 1})
    assert len(list((project / "wandb").glob("offline-run-*"))) == 2


def test_disabled_is_obeyed(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert fit("run", {"trainer.max_epochs": 1}).summary["wandb"] == {}
    assert not list(project.glob("wandb/*run*"))


@pytest.fixture
def outage():
    class Down(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path)
            self.send_error(503)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.mark.parametrize("key", ["", "k" * 40], ids=["not logged in", "logged in"])
def test_with_no_mode_set_only_a_login_goes_online_and_an_outage_costs_nothing(
    project, monkeypatch, outage, key
):
    write_table()
    monkeypatch.delenv("WANDB_MODE")
    url, requests = outage
    environment = {"WANDB_BASE_URL": url, "WANDB_API_KEY": key, "WANDB_INIT_TIMEOUT": "2"}
    words = ["-m", "heldout", "train", "table", *FLAGS, "--out=run"]
    code, output = finish(start(*words, HOME=str(project), **environment))
    assert code == 0, output
    assert Run.open("run").summary["status"] == "finished"
    assert list(project.glob("wandb/offline-run-*"))
    assert bool(requests) == ("W&B is offline" in output) == bool(key)
