"""A plain training loop with switches, and the way to run one as `heldout check` would."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from heldout_callbacks import journal, startup
from heldout_callbacks.__main__ import read_journal
from tests.guards.programs import BATCH, LR, regularised, splits


def watch(program):
    """The findings of a program by id, with their severities, and what was not checked."""
    torch.manual_seed(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, {journal.FOLDER: folder, journal.ALLOW: "[]"}),
    ):
        with startup.watch_loops():
            program()
        findings, not_checked, ran = read_journal(Path(folder), [])
    assert ran and not [why for why in not_checked.values() if "failed" in why], not_checked
    return {finding.check: finding.severity for finding in reversed(findings)}, not_checked


def alarms_of(program):
    return {check for check, severity in watch(program)[0].items() if severity != "note"}


def loaders():
    train, val, test = splits()
    return DataLoader(train, BATCH, shuffle=True), DataLoader(val, BATCH), DataLoader(test, BATCH)


def loss_of(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def usual_step(net, optimizer, batch, index):
    optimizer.zero_grad()
    loss_of(net, batch).backward()
    optimizer.step()


@torch.no_grad()
def evaluate(net, loader):
    net.eval()
    return sum(float(loss_of(net, batch)) for batch in loader)


def loop(net=None, data=None, step=usual_step, score=evaluate, wake=True, epochs=2, schedule=None):
    """`schedule` takes the optimizer, and returns a scheduler and when it is stepped."""
    net = regularised() if net is None else net
    train, val, *_ = data or loaders()
    optimizer = torch.optim.Adam(net.parameters(), LR, fused=True)  # few operations to trace
    scheduler, interval = schedule(optimizer) if schedule else (None, None)
    for _ in range(epochs):
        if wake:
            net.train()
        for index, batch in enumerate(train):
            step(net, optimizer, batch, index)
            if interval == "step":
                scheduler.step()
        if interval == "epoch":
            scheduler.step()
        score(net, val)
    return net
