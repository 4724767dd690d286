"""`heldout check`, on scripts that know nothing of the guards."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest

from heldout_callbacks import ledger
from heldout_callbacks.__main__ import NOTHING_CHECKED, main

SCRIPT = """
import sys
sys.modules["lightning"] = None  # only the older package is installed
import pytorch_lightning as pl
import torch
import torch._dynamo  # once, and not in each process that makes an optimizer
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        noisy = self.training or self.global_rank == self.trainer.world_size - 1
        return F.mse_loss(self.net(F.dropout(batch[0], 0.5, noisy)), batch[1])

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

torch.manual_seed(0)
rows = [TensorDataset(torch.randn(64, 4), torch.randn(64, 1)) for _ in range(3)]
train, val, test = (DataLoader(part, 8) for part in rows)
callbacks = [pl.Callback()]  # Lightning adds to it in place
for _ in range(2):
    model = Model()
    trainer = pl.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
        enable_progress_bar=False, callbacks=callbacks, devices=2, strategy="ddp_fork"
    )
    trainer.fit(model, train, val)
    trainer.test(model, test, verbose=False)
print("reached its end", sys.argv[1:])
"""
LOOP = """
import importlib.util, sys
assert importlib.util.find_spec("torch")
import torch
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for x in torch.randn(12, 8, 4):
    net(x).square().mean().backward()
    optimizer.step()
print("Lightning was imported:", "lightning" in sys.modules)
"""


def checks():
    report = json.loads(Path("report.json").read_text())
    return {f["check"] for f in report["findings"] if f["severity"] != "note"}


def test_a_module_whose_second_process_alone_has_the_fault(capfd):
    """Its findings are collected after it has ended, and each of its looks is entered."""
    Path("fit.py").write_text(SCRIPT)
    assert main(["--report", "report.json", "-m", "fit", "--report", "theirs", "-m"]) == 1
    printed = capfd.readouterr().out
    assert "reached its end ['--report', 'theirs', '-m']" in printed
    assert "--allow dropout-in-eval" in printed and "checks ran and found 2 errors" in printed
    assert checks() == {"dropout-in-eval", "test-set-reused"}
    assert [entry["event"] for entry in ledger.read(ledger.ledger_path())].count("look") == 2


def test_the_status_is_the_scripts_own_and_silence_is_explained(capfd):
    Path("fails.py").write_text("raise SystemExit(7)")
    assert main(["fails.py"]) == 7
    Path("idle.py").write_text("print('no training')")
    assert main(["idle.py"]) == NOTHING_CHECKED
    assert capfd.readouterr().out.count("no torch optimizer trained a model") == 2


def test_a_plain_loop_is_checked_and_the_users_own_sitecustomize_still_runs(capfd, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('their sitecustomize')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path("site").resolve()), *sys.path]))
    Path("loop.py").write_text(LOOP)
    assert main(["--report", "report.json", "loop.py"]) == 0
    assert checks() == {"gradients-not-cleared"}
    printed = capfd.readouterr().out
    assert "their sitecustomize" in printed and "Lightning was imported: False" in printed


def test_a_missing_script_is_a_short_message(capsys):
    with pytest.raises(SystemExit) as refusal:
        main(["absent.py"])
    assert refusal.value.code == 2 and "no script 'absent.py'" in capsys.readouterr().err


def test_the_command_imports_no_torch_and_other_trainers_get_no_guards():
    code = "import sys, heldout_callbacks.__main__; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "Guards" not in str(pl.Trainer(logger=False).callbacks)
