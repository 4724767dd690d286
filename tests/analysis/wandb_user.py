"""A user's program: a sweep, then an offline run that is stopped, resumed and uploaded."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import wandb

import heldout
from heldout.runs.fit.signals import Interrupted
from tests.runs.own import At
from tests.runs.samples import KEYS, fit


def trial():
    if os.environ["WANDB_RUN_ID"] == "not-opened":  # as under `wandb agent`
        heldout.train("table", **KEYS)
        return
    with wandb.init() as run:
        heldout.train("table", **KEYS | dict(run.config))
        run.summary["mine"] = 1


wandb.agent("team/project/sweep", trial, count=2)
wandb.teardown()
online = dict(os.environ)
os.environ["WANDB_MODE"] = "offline"
with suppress(Interrupted):
    fit("stopped", callbacks=[At(20, "SIGTERM")])
heldout.resume("stopped")
for folder in sorted(Path("wandb").glob("offline-run-*")):
    subprocess.run([sys.executable, "-m", "wandb", "sync", folder], env=online, check=True)
