"""`Guards` as a whole: it changes nothing, says each thing once, and survives its own faults."""

import copy
import logging
import pickle
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim import AdamW
from torch.utils.data import DataLoader, default_collate

from heldout_callbacks import (
    GuardError,
    Guards,
    GuardWarning,
    ModeCheck,
    ValidationEarlyStopping,
    WeightDecayGroups,
)
from heldout_callbacks import TestLockout as Lockout
from tests.guards.programs import (
    BATCH,
    LR,
    WIDTH,
    Classifier,
    Data,
    Jittered,
    Layer,
    alarms,
    fit,
    fit_and_test,
    keep_best,
    mlp,
    ndim_groups,
    regularised,
    splits,
)


def leaky():
    return Layer(lambda layer, x: F.dropout(x, 0.3))


def careless():
    """It draws three warnings: two for its mode, and one for a decay on its biases."""

    def optimizer(module):
        return AdamW([{"params": group["params"]} for group in ndim_groups(module)], LR)

    return Classifier(regularised().eval(), optimizer)


def outcome(program, callbacks):
    torch.manual_seed(0)
    trainer = program(callbacks)
    state = {**trainer.lightning_module.state_dict(), **trainer.callback_metrics}
    return state | {"random": torch.get_rng_state()}


def with_workers(guards):
    class Module(Data):
        def train_dataloader(self):
            return DataLoader(Jittered(self.train_set), BATCH, shuffle=True, num_workers=2)

    return fit_and_test(guards, data=Module(*splits()))


def padded_transformer(guards):
    """The fused path leaves zeros at padded places, and the plain one does not."""

    def forward(layer, x):
        padding = torch.arange(4) > torch.arange(len(x))[:, None] % 4
        return layer.encoder(x.view(len(x), 4, -1), src_key_padding_mask=padding).flatten(1)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    return fit(guards, Classifier(mlp(Layer(forward, encoder=encoder))))


def weighted_l1(guards):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            return F.l1_loss(logits, batch[0][:, :2], weight=batch[0][:, 2:4].abs())

    return fit(guards, Model())


def mixed_precision(guards):
    return fit(guards, precision="bf16-mixed", accumulate_grad_batches=2, gradient_clip_val=1)


@pytest.mark.parametrize(
    "program", [with_workers, padded_transformer, weighted_l1, mixed_precision]
)
def test_guards_change_nothing(program):
    guards = Guards(unlock_test=True)
    torch.testing.assert_close(outcome(program, [guards]), outcome(program, []), rtol=0, atol=0)
    assert not guards.findings
    assert not [why for why in guards.not_checked.values() if "failed" in why]


@pytest.mark.parametrize("whole", [True, False])
def test_compiled_model_is_checked_and_not_compiled_more_often(whole):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def program(guards, *middle, **options):
        torch.compiler.reset()
        graphs.clear()
        model = Classifier(mlp(nn.Dropout(0.2), *middle))
        model.record = torch.compiler.disable(model.record)  # dynamo cannot trace self.log
        if whole:
            model = torch.compile(model, backend=backend)
        else:
            model.net = torch.compile(model.net, backend=backend)
        return fit(guards, model, max_epochs=1, **options)

    plain, count = outcome(program, []), len(graphs)
    guards = Guards()
    torch.testing.assert_close(outcome(program, [guards]), plain, rtol=0, atol=0)
    assert len(graphs) == count > 0
    assert not guards.findings and "modes-in-compiled-code" in guards.not_checked
    (found,) = alarms(lambda guards: program(guards, leaky()))
    assert (found.check, found.where) == ("dropout-in-eval", "net.2")


def test_flags_of_a_compiled_model_are_still_read():
    def program(guards):
        fit(
            guards,
            Classifier(torch.compile(mlp(nn.Dropout(0.2)).eval(), backend="eager")),
            max_epochs=1,
        )

    assert [finding.check for finding in alarms(program)] == ["dropout-off-in-training"]


def test_a_finding_names_the_module_the_line_and_the_waiver():
    with pytest.raises(GuardError) as refusal:
        fit([Guards()], Classifier(mlp(leaky())))
    line = leaky.__code__.co_firstlineno + 1
    assert str(refusal.value) == (
        "error [dropout-in-eval] net.1: dropout (p=0.3) ran during validation, so the scores are "
        "noisy and too poor.\n  fix: pass training=self.training "
        f"(<lambda>, test_bundle.py:{line}), "
        'or waive it with allow=["dropout-in-eval:net.1"]'
    )
    assert not torch.overrides.has_torch_function((torch.ones(1),)) and sys.getprofile() is None


@pytest.mark.parametrize(
    ("allow", "left"),
    [
        ([], ["net"]),
        (["dropout-in-eval"], []),
        (["dropout-in-eval:net"], []),
        (["dropout-in-eval:net.1"], ["net.2"]),
        (["dropout-in-eval:ne", "exempt-decayed"], ["net"]),
    ],
)
def test_waivers_cover_a_check_or_a_module(allow, left):
    def program(guards):
        fit(guards, Classifier(mlp(leaky(), leaky())), max_epochs=1)

    assert [finding.where for finding in alarms(program, Guards(allow=allow))] == left


@pytest.mark.parametrize("first", [True, False])
def test_nothing_is_said_twice_beside_the_single_callbacks(first):
    def program(guards):
        fit_and_test(guards, careless(), val_check_interval=0.25)

    guards = Guards()
    single = [
        ModeCheck(),
        WeightDecayGroups(),
        Lockout(unlock=True),
        ValidationEarlyStopping(patience=3),
    ]
    found = alarms(program, *([guards, *single] if first else [*single, guards]))
    assert sorted(finding.check for finding in found) == [
        "batchnorm-off-in-training",
        "dropout-off-in-training",
        "exempt-decayed",
        "patience-within-epoch",
    ]
    assert guards.findings == found and guards.decay_groups and guards.looks == 1


def test_two_bundles_act_as_one():
    found = alarms(lambda guards: fit(guards, careless()), Guards(), Guards())
    assert len(found) == len({finding.check for finding in found}) == 3


def test_a_check_that_fails_is_listed_and_the_run_goes_on(monkeypatch):
    def broken(*args):
        raise KeyError("surprise")

    monkeypatch.setattr("heldout_callbacks.modes.check.judge_evaluation", broken)
    monkeypatch.setattr("heldout_callbacks.selection.check.logged", broken)
    monkeypatch.setattr("heldout_callbacks.decay.check.faults", broken)
    guards = Guards()
    assert fit([guards]).current_epoch == 2
    failed = {check for check, why in guards.not_checked.items() if "surprise" in why}
    assert failed == {"ModeCheck", "SelectionCheck", "WeightDecayGroups"}


def test_warnings_turned_into_errors_are_not_swallowed():
    with warnings.catch_warnings(), pytest.raises(GuardWarning):
        warnings.simplefilter("error", GuardWarning)
        fit([Guards()], careless())


def test_an_exception_in_a_watched_step_leaves_nothing_behind():
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            raise OSError

    with pytest.raises(OSError):
        fit([Guards()], Model())
    assert not torch.overrides.has_torch_function((torch.ones(1),)) and sys.getprofile() is None


def test_a_skipped_step_leaves_nothing_behind():
    class Model(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if self.current_epoch == 1 else None

    fit([Guards()], Model())
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_run_resumed_in_mid_epoch_is_checked_from_its_first_step():
    data = Data(*splits())
    saver = ModelCheckpoint("steps", "{step}", every_n_train_steps=2, save_top_k=-1)
    fit([Guards()], careless(), data, [saver], max_steps=2)

    def program(guards):
        fit(guards, careless(), data, ckpt_path="steps/step=2.ckpt", max_epochs=1)

    assert len(alarms(program)) == 3


def test_guards_can_be_copied_and_reused():
    guards = Guards()
    fit([guards])
    for again in (pickle.loads(pickle.dumps(guards)), copy.deepcopy(guards), guards):
        assert len(alarms(lambda callbacks: fit(callbacks, careless()), again)) == 3


def test_a_copy_of_the_model_can_be_taken_in_a_watched_step():
    class Copies(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            self.twin = copy.deepcopy(pl_module)

    assert alarms(lambda guards: fit(guards, callbacks=[Copies()], max_epochs=1)) == []


@dataclass
class Example:
    x: torch.Tensor
    y: torch.Tensor
    text: list[str]


def test_dataclass_batches_with_strings_and_no_datamodule():
    class Model(Classifier):
        def step(self, batch, stage):
            return super().step((batch.x, batch.y), stage)

    def collate(rows):
        x, y = default_collate(rows)
        return Example(x, y, [f"row {float(row[0])}" for row in x])

    def program(guards):
        loaders = [DataLoader(rows, BATCH, collate_fn=collate) for rows in splits()[:2]]
        model = Model(mlp(nn.BatchNorm1d(WIDTH, track_running_stats=False)))
        pl.Trainer(max_epochs=1, callbacks=guards, logger=False).fit(model, *loaders)

    assert [finding.check for finding in alarms(program)] == ["batch-statistics-in-eval"]


def test_the_older_package_name_works():
    import pytorch_lightning as older

    class Model(older.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = regularised()

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx))

        def configure_optimizers(self):
            return AdamW(self.parameters(), LR)

    def program(guards):
        wrong = older.callbacks.EarlyStopping("val_loss", mode="max")
        trainer = older.Trainer(max_epochs=2, callbacks=[*guards, wrong], logger=False)
        trainer.fit(Model(), *(DataLoader(rows, BATCH) for rows in splits()[:2]))

    found = alarms(program, Guards(), ValidationEarlyStopping())
    assert {finding.check for finding in found} == {"monitor-wrong-direction"}


def test_the_original_lists_what_a_safely_loaded_copy_finds():
    guards = Guards(allow=["exempt-decayed"], ledger=Path("ledger.jsonl"))
    fit([guards], max_epochs=1)
    torch.save({"callbacks": [guards]}, "saved.pt")
    found = alarms(lambda g: fit(g, careless()), *torch.load("saved.pt")["callbacks"])
    assert len(found) == 2 and guards.findings == found


def test_each_fit_ends_with_one_line(caplog):
    guards, data = Guards(), Data(*splits())
    with caplog.at_level(logging.INFO):
        fit([Guards(), guards], careless(), data, max_epochs=1)
        fit([guards], data=data, callbacks=[keep_best(None)], limit_val_batches=0, max_epochs=1)
    lines = [r.getMessage() for r in caplog.records if r.getMessage().startswith("Guards:")]
    first, second = dict.fromkeys(lines)
    assert "found 3 warnings (" in first and "Not checked: near-copies (" in first
    assert second.endswith("found nothing. Not checked: validation (the fit ran no validation).")
    assert int(first.split()[1]) > int(second.split()[1]) > 0


def test_under_fabric_it_says_that_nothing_is_checked(caplog):
    guards = Guards()
    fabric = Fabric(accelerator="cpu", callbacks=[guards])
    with caplog.at_level(logging.INFO):
        fabric.setup(mlp())
        fabric.call("on_train_batch_end", loss=1.0)
    assert "nothing is checked under Fabric" in caplog.text and list(guards.not_checked) == [
        "Fabric"
    ]
