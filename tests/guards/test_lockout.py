import logging
import subprocess

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from heldout_callbacks import GuardError, TestLockout, ledger
from tests.guards import feeds

ROWS = TensorDataset(torch.arange(200.0).view(100, 2), torch.zeros(100, 1))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)
        self.scored = 0

    def training_step(self, batch):
        return self.net(batch[0]).mean()

    def test_step(self, batch):
        assert ledger.read(ledger.ledger_path()) or self.trainer.fast_dev_run, "scored unrecorded"
        self.scored += len(batch[0])
        self.log("test_loss", self.net(batch[0]).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def trainer(lockout, **options):
    return feeds.trainer([lockout], max_epochs=1, enable_checkpointing=True, **options)


def look(model, rows=None, **options):
    lockout = TestLockout(unlock=True, **options)
    trainer(lockout).test(model, DataLoader(ROWS, 10) if rows is None else rows, verbose=False)
    return lockout


def test_the_lock_is_announced_and_a_refusal_names_the_checkpoint(caplog):
    class Data(pl.LightningDataModule):
        def test_dataloader(self):
            raise AssertionError("the test rows were asked for")

    run, model = trainer(TestLockout()), Model()
    with caplog.at_level(logging.INFO):
        run.fit(model, DataLoader(ROWS, 50))
    assert "The test set is locked" in caplog.text
    with pytest.raises(GuardError, match=r"unlock_test=True") as refusal:
        run.test(model, datamodule=Data())
    assert run.checkpoint_callback.best_model_path in str(refusal.value)
    assert not ledger.ledger_path().exists()


def test_a_look_is_entered_with_its_commit_and_then_its_scores():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    lockout = look(Model())
    entry, scores = ledger.read(ledger.ledger_path())
    assert entry["commit"] == subprocess.getoutput("git rev-parse HEAD")
    assert entry["test_set"] == lockout.test_set
    assert entry["test_set"]["rows"] == 100
    assert scores["weights"] == entry["weights"]
    assert list(scores["scores"]) == ["test_loss"]


def test_other_weights_need_a_reason_and_then_every_score_counts_the_looks():
    first, second = Model(), Model()
    assert look(first).looks == look(first, DataLoader(ROWS, 7, shuffle=True)).looks == 1
    assert [e["event"] for e in ledger.read(ledger.ledger_path())].count("look") == 1
    for rows in (DataLoader(ROWS, 3, shuffle=True), DataLoader(Subset(ROWS, range(80, 100)))):
        with pytest.raises(GuardError, match="test-set-reused"):
            look(second, rows, reason=" ")
    assert second.scored == 0
    assert look(second, reason="fixed a bug").looks == 2
    again = look(first)
    assert "2 looks" in again.findings[0].message
    assert ledger.count_looks(again.test_set) == 2


def test_a_waived_look_still_counts():
    look(Model())
    assert look(Model(), allow=["test-set-reused"]).looks == 2


def test_each_fold_is_a_test_set_of_its_own():
    for fold in torch.arange(100).chunk(3):
        assert look(Model(), DataLoader(Subset(ROWS, fold.tolist()), 10)).looks == 1


def test_a_stream_is_not_used_up_and_is_known_again():
    def stream(start=0):
        yield from DataLoader(Subset(ROWS, range(start, 100)), 10)

    model = Model()
    assert look(model, stream(20)).test_set["rows"] == model.scored == 80
    for start in (0, 50):  # by its end, and by its first batch
        with pytest.raises(GuardError, match="test-set-reused"):
            look(Model(), stream(start))


def test_reading_ahead_leaves_the_random_state_alone():
    generator = torch.Generator().manual_seed(0)
    states = []
    for lockout in (pl.Callback(), TestLockout(unlock=True)):
        ledger.enter_look(
            ledger.ledger_path(), {"rows": 0, "smallest": "", "repeats": []}, "", None
        )
        torch.manual_seed(0)
        rows = DataLoader(ROWS, 10, shuffle=True, generator=generator.manual_seed(0))
        trainer(lockout).test(Model(), rows, verbose=False)
        states.append(torch.cat([torch.get_rng_state(), generator.get_state()]))
    assert torch.equal(*states)


def test_a_data_module_can_name_its_rows_and_the_way_to_go_on():
    class Rescaled(pl.LightningDataModule):
        unlock_hint = "run `heldout final RUN`"

        def test_row_ids(self):
            return np.arange(100, dtype=np.uint64)

        def test_dataloader(self):
            return DataLoader(TensorDataset(torch.randn(100, 2)), 10)

    with pytest.raises(GuardError, match="heldout final RUN"):
        trainer(TestLockout()).test(Model(), Rescaled())
    look(Model(), Rescaled())
    with pytest.raises(GuardError, match=r"heldout final RUN.*--reason"):
        look(Model(), Rescaled())


def test_a_smoke_test_does_not_spend_the_look():
    trainer(TestLockout(unlock=True), fast_dev_run=True).test(Model(), DataLoader(ROWS, 10))
    assert look(Model()).looks == 1


def test_nothing_is_scored_when_the_ledger_cannot_be_written(project):
    model = Model()
    with pytest.raises(GuardError, match="ledger-unusable"):
        look(model, ledger=project / "pyproject.toml/ledger.jsonl")
    assert model.scored == 0


def test_one_loader_for_every_split_is_locked():
    class Masked(Model):
        def validation_step(self, batch):
            pass

    run, model, graph = trainer(TestLockout()), Masked(), DataLoader(ROWS, 100)
    run.fit(model, graph, graph)
    with pytest.raises(GuardError, match="test-locked"):
        run.test(model, graph)


def test_randomly_augmented_rows_are_the_same_test_set():
    def noisy(rows):
        return [torch.stack([x for x, _ in rows]) + torch.rand(1) + np.random.random()]

    look(Model(), DataLoader(ROWS, 10, collate_fn=noisy))
    with pytest.raises(GuardError, match="test-set-reused"):
        look(Model(), DataLoader(ROWS, 10, collate_fn=noisy))
