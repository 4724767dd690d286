import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import MeanAbsoluteError

from heldout_callbacks import GuardError, Guards, GuardWarning, ValidationEarlyStopping
from tests.guards.programs import (
    Accumulating,
    Classifier,
    Data,
    Logging,
    TwoLoaders,
    Worsening,
    alarms,
    fit,
    keep_best,
    splits,
)


class Scripted(Classifier):
    """Logs the given score at each epoch, and remembers the weights that earned it."""

    def __init__(self, scores, key="val/loss"):
        super().__init__()
        self.scores, self.key, self.weights = scores, key, {}

    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        self.log(self.key, float(self.scores[self.current_epoch]))
        self.weights[self.current_epoch] = {k: v.clone() for k, v in self.state_dict().items()}


def run(stopper, model, **options):
    latest = ModelCheckpoint("kept", "{epoch}", save_top_k=-1)
    return fit([stopper], model, callbacks=[latest], **{"max_epochs": len(model.scores), **options})


@pytest.mark.parametrize(("patience", "epochs"), [(2, 4), (None, 5), (9, 5)])
def test_ends_at_the_best_weights_whether_or_not_it_stops(patience, epochs):
    stopper, model = ValidationEarlyStopping(patience=patience), Scripted([3, 1, 2, 2, 4])
    assert run(stopper, model).current_epoch == epochs
    assert (stopper.monitor, stopper.best_epoch, stopper.best_score) == ("val/loss", 1, 1)
    torch.testing.assert_close(model.state_dict(), model.weights[1], rtol=0, atol=0)


def test_small_gains_are_kept_but_do_not_renew_patience():
    stopper = ValidationEarlyStopping(patience=2, min_delta=1)
    assert run(stopper, Scripted([9, 8.25, 7.5, 7.25, 7, 0])).current_epoch == 5
    assert stopper.best_epoch == 4


def test_without_restoring_no_weights_are_held():
    stopper, model = ValidationEarlyStopping(restore_best=False), Scripted([1, 2])
    run(stopper, model)
    torch.testing.assert_close(model.state_dict(), model.weights[1])
    assert stopper.state_dict()["weights"] is None and not stopper.improved


@pytest.mark.parametrize(
    ("key", "best"), [("val_acc", 1), ("val/macroF1", 1), ("val_dice_loss", 0), ("val_mIoU", 1)]
)
def test_direction_comes_from_the_name(key, best):
    stopper = ValidationEarlyStopping(key)
    run(stopper, Scripted([0.1, 0.9], key))
    assert stopper.best_epoch == best


def test_a_metric_object_overrules_its_name():
    class Model(Accumulating):
        def on_validation_epoch_end(self):
            self.log("val_accuracy", self.metric)

    model, stopper = Model(), ValidationEarlyStopping("val_accuracy")
    model.metric = MeanAbsoluteError()
    fit([stopper], model, max_epochs=1)
    assert stopper.mode == "min"
    with pytest.raises(GuardError, match="MeanAbsoluteError"):
        fit([ValidationEarlyStopping("val_accuracy", mode="max")], model)


def test_an_unknown_direction_is_not_guessed():
    with pytest.raises(GuardError, match='mode="min" or mode="max"'):
        run(ValidationEarlyStopping("val_neg_loss"), Scripted([1], "val_neg_loss"))


class Smuggling(Logging):
    def training_step(self, batch, batch_idx):
        self.log("val_from_training", loss := self.step(batch, "train"))
        return loss

    def on_validation_epoch_end(self):
        self.trainer.callback_metrics["val_direct_loss"] = torch.tensor(1.0)


@pytest.mark.parametrize("key", ["train_loss", "val_from_training", "val_direct_loss", "val_los"])
def test_refuses_what_validation_did_not_log(key):
    with pytest.raises(GuardError, match=r"only validation logs \(val_acc, val_loss\)") as refusal:
        fit([ValidationEarlyStopping(key)], Smuggling())
    assert refusal.value.finding.check == "monitor-not-validation"


def test_refuses_a_fit_with_no_validation_but_not_a_short_run():
    class Model(Classifier):
        validation_step = None

    with pytest.raises(GuardError, match="it logs none"):
        fit([ValidationEarlyStopping()], Model())
    for options in ({"limit_val_batches": 0}, {"fast_dev_run": True}):
        assert alarms(lambda guards, o=options: fit(guards, **o), ValidationEarlyStopping()) == []


def test_a_score_that_is_not_finite_is_never_the_best():
    stopper = ValidationEarlyStopping()
    with pytest.warns(GuardWarning, match="nan"):
        run(stopper, Scripted([math.nan, 2, -math.inf]))
    assert stopper.best_epoch == 1
    with pytest.warns(GuardWarning), pytest.raises(GuardError, match="not-finite"):
        run(ValidationEarlyStopping(), Scripted([math.nan, math.nan]))


def test_resume_keeps_the_best_weights_and_the_count():
    scores = [3, 1, 2, 2, 2, 0]
    first = Scripted(scores)
    run(ValidationEarlyStopping(patience=3), first, max_epochs=3)
    second = Scripted(scores)
    trainer = run(ValidationEarlyStopping(patience=3), second, ckpt_path="kept/epoch=2.ckpt")
    assert trainer.current_epoch == 5
    torch.testing.assert_close(second.state_dict(), first.weights[1], rtol=0, atol=0)

    stopped = Scripted(scores)
    again = run(ValidationEarlyStopping(patience=3), stopped, ckpt_path="kept/epoch=4.ckpt")
    assert again.global_step == trainer.global_step
    more_patient = ValidationEarlyStopping(patience=4)
    run(more_patient, Scripted(scores), ckpt_path="kept/epoch=4.ckpt")
    assert more_patient.best_epoch == 5


def test_a_second_fit_starts_afresh():
    stopper = ValidationEarlyStopping()
    run(stopper, Scripted([1]))
    run(stopper, Scripted([7, 5]))
    assert stopper.best_score == 5


def test_fitting_on_with_the_same_trainer_keeps_the_best():
    stopper, model = ValidationEarlyStopping(), Scripted([1, 2, 3])
    trainer = run(stopper, model, max_epochs=2)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, datamodule=trainer.datamodule)
    assert stopper.best_epoch == 0


def test_restored_weights_may_be_tested_as_they_are():
    def program(guards):
        model, data = Worsening(), Data(*splits())
        fit(guards, model, data, [keep_best()]).test(model, datamodule=data, verbose=False)

    assert alarms(program, Guards(unlock_test=True), ValidationEarlyStopping()) == []


def test_of_several_loaders_the_first_is_monitored_by_default():
    class Model(Classifier):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.step(batch, "val")

    stopper = ValidationEarlyStopping()
    fit([stopper], Model(), TwoLoaders(*splits()), [keep_best(None)], max_epochs=1)
    assert stopper.monitor == "val_loss/dataloader_idx_0" and stopper.best_epoch == 0
