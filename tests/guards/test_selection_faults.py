"""Programs with a silent fault in stopping, scheduling and keeping checkpoints."""

import copy

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.metrics import accuracy_score, roc_auc_score
from torch.optim import SGD
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score
from torchmetrics.functional.classification import binary_f1_score

from tests.guards.programs import (
    DEVICE,
    Accumulating,
    Data,
    Logging,
    Scored,
    TwoLoaders,
    Worsening,
    alarms,
    draws,
    fit,
    fit_one_epoch,
    grouped_adamw,
    in_order,
    keep_best,
    mlp,
    splits,
    table,
)


@draws("monitor-not-validation")
def test_early_stop_on_train_loss(guards):
    """EarlyStopping watches a key with a neutral name that training_step writes."""

    class Model(Logging):
        def training_step(self, batch, batch_idx):
            loss = self.step(batch, "train")
            self.log("loss", loss)
            return loss

    fit(guards, Model(), callbacks=[EarlyStopping("loss")])


@draws("monitor-wrong-direction")
def test_checkpoint_minimises_accuracy(guards):
    """ModelCheckpoint keeps the default mode for an accuracy and saves the worst epoch."""
    fit(guards, Logging(), callbacks=[keep_best("val_acc")])


@draws("monitor-wrong-direction")
def test_plateau_minimises_accuracy(guards):
    """ReduceLROnPlateau keeps the default mode for an accuracy and cuts the rate on progress."""

    def optimizer(module):
        adamw = grouped_adamw(module)
        schedule = {"scheduler": ReduceLROnPlateau(adamw, patience=0), "monitor": "val_acc"}
        return {"optimizer": adamw, "lr_scheduler": schedule}

    fit(guards, Logging(optimizer=optimizer))


@draws("monitor-not-finite")
def test_nan_monitor(guards):
    """The monitored value is the mean of an empty selection, so the first epoch stays best."""

    class Model(Logging):
        def score(self, predicted, y, stage):
            self.record(f"{stage}_recall", (predicted[y == 2] == 2).float().mean(), y)

    fit_one_epoch(guards, Model(), callbacks=[keep_best("val_recall", "max")])


@draws("patience-within-epoch")
def test_patience_within_one_epoch(guards):
    """Patience counts validation checks, so a value meant as epochs ends the first epoch."""
    stop = EarlyStopping("val_loss", patience=2, min_delta=0.2)
    fit(guards, callbacks=[stop], val_check_interval=0.25)


@draws("best-lost-on-resume")
def test_resume_forgets_best(guards):
    """Resuming into another folder drops the best score, so a worse epoch replaces it."""
    data, first = Data(*splits()), keep_best(folder="first", save_last=True)
    fit(guards, Worsening(), data, [first], max_epochs=1)
    second = keep_best(folder="second", save_last=True)
    fit(guards, Worsening(), data, [second], ckpt_path=first.last_model_path)


@draws("last-weights-tested")
def test_last_weights_tested(guards):
    """An earlier epoch was best, but test() is given the model and scores the last weights."""
    model, data = Worsening(), Data(*splits())
    trainer = fit(guards, model, data, [keep_best()])
    trainer.test(model, datamodule=data, verbose=False)


@draws("metric-shared")
def test_shared_metric_object(guards):
    """One torchmetrics object serves both stages, so val_acc includes the training rows."""

    class Model(Logging):
        def __init__(self):
            super().__init__()
            self.accuracy = BinaryAccuracy()

        def score(self, predicted, y, stage):
            self.accuracy(predicted, y)
            self.log(f"{stage}_acc", self.accuracy, on_step=stage == "train")

    fit_one_epoch(guards, Model(), callbacks=[keep_best("val_acc", "max")])


@draws("batch-mean")
def test_f1_averaged_per_batch(guards):
    """The monitored F1 is a mean of per-batch scores, not the F1 of the validation set."""

    class Model(Logging):
        def score(self, predicted, y, stage):
            self.record(f"{stage}_f1", binary_f1_score(predicted, y), y)

    x, y = table()
    train, val, test = in_order(TensorDataset(x, y))
    val.indices.sort(key=lambda row: int(y[row]))
    fit_one_epoch(guards, Model(), Data(train, val, test), [keep_best("val_f1", "max")])


def with_plateau(monitor, interval="epoch", **options):
    def optimizer(module):
        adamw = grouped_adamw(module)
        schedule = {"scheduler": ReduceLROnPlateau(adamw, **options), "monitor": monitor}
        return {"optimizer": adamw, "lr_scheduler": {**schedule, "interval": interval}}

    return Logging(optimizer=optimizer)


@draws("monitor-not-validation")
def test_shared_step_logs_a_validation_name_in_training(guards):
    class Model(Logging):
        def step(self, batch, stage):
            return super().step(batch, "val")

    fit(guards, Model())


@draws(unchecked=["monitor-not-validation"])
def test_training_mean_passed_on_under_a_validation_name(guards):
    class Model(Logging):
        def on_train_epoch_end(self):
            self.log("val_cost", self.trainer.callback_metrics["train_loss"])

    fit(guards, Model(), callbacks=[EarlyStopping("val_cost")])


@draws("monitor-not-validation")
def test_plateau_on_training_loss(guards):
    fit(guards, with_plateau("train_loss"))


@draws("monitor-missing")
def test_lenient_stopping_on_a_misspelt_key(guards):
    fit_one_epoch(guards, callbacks=[EarlyStopping("val/loss", strict=False)])


def large_batches():
    """On batches of 32, a skilled score is only about as far from chance as the guards demand."""
    return Data(TensorDataset(*table(1024)), TensorDataset(*table(512)), None, batch_size=256)


@draws("monitor-wrong-direction")
def test_accuracy_under_a_neutral_name_minimised(guards):
    model = Scored(lambda predicted, y: 100 * predicted.eq(y).sum() / len(y))
    fit(guards, model, large_batches(), [keep_best("val_figure")])


@draws("monitor-wrong-direction")
def test_error_rate_under_a_neutral_name_maximised(guards):
    model = Scored(
        lambda predicted, y: 1 - accuracy_score(y.cpu().numpy(), predicted.cpu().numpy())
    )
    fit(guards, model, large_batches(), [keep_best("val_figure", "max")])


@draws("monitor-wrong-direction")
def test_metric_computed_at_the_end_minimised(guards):
    class Model(Accumulating):
        def on_validation_epoch_end(self):
            self.log("val_figure", self.metric.compute())
            self.metric.reset()

    fit(guards, Model(), large_batches(), [keep_best("val_figure")])


@draws(unchecked=["monitor-wrong-direction"])
def test_score_that_no_replay_can_move(guards):
    class Model(Logging):
        def on_validation_epoch_end(self):
            self.log("val_figure", 1 / float(self.trainer.callback_metrics["val_loss"]))

    model = Model(mlp(), lambda module: SGD(module.parameters(), lr=0.05))
    fit(guards, model, callbacks=[keep_best("val_figure")], max_epochs=1)


@draws("parameter-never-learns", unchecked=["plateau-monitor"])
def test_plateau_stepped_by_hand_and_the_optimizer_not_at_all(guards):
    class Model(Logging):
        automatic_optimization = False

        def on_train_epoch_end(self):
            self.lr_schedulers().step(self.trainer.callback_metrics["val_acc"])

        def configure_optimizers(self):
            adamw = grouped_adamw(self)
            return [adamw], [ReduceLROnPlateau(adamw)]

    fit(guards, Model())


@draws("patience-within-epoch", "monitor-not-validation")
def test_plateau_patience_counts_steps(guards):
    model = with_plateau("loss", "step", patience=1)
    model.on_before_backward = lambda loss: model.log("loss", loss)
    fit(guards, model)


@draws("monitor-stale")
def test_checkpoint_between_validations(guards):
    fit(guards, callbacks=[keep_best(every_n_train_steps=3)], max_epochs=4)


@draws("last-weights-tested")
def test_last_weights_tested_by_another_trainer(guards):
    model, data = Worsening(), Data(*splits())
    fit(guards, model, data, [keep_best()])
    pl.Trainer(callbacks=guards, logger=False, enable_progress_bar=False, **DEVICE).test(
        model, data
    )


@draws("metric-not-reset")
def test_metric_never_reset(guards):
    class Model(Accumulating):
        def on_validation_epoch_end(self):
            self.log("val_acc", self.metric.compute())

    fit(guards, Model(), num_sanity_val_steps=0)


@draws("metric-shared")
def test_collection_shared_between_stages(guards):
    class Model(Logging):
        def score(self, predicted, y, stage):
            self.metrics.update(predicted, y)

        def on_validation_epoch_end(self):
            self.log_dict(self.metrics.compute())
            self.metrics.reset()

    model = Model()
    model.metrics = MetricCollection([BinaryAccuracy(), BinaryF1Score()])
    fit_one_epoch(guards, model)


@draws("metric-shared")
def test_metric_shared_between_loaders(guards):
    class Model(Accumulating):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.metric.update(self(batch[0]).argmax(1), batch[1])
            self.log("val_acc", self.metric)

    fit_one_epoch(
        guards, Model(), TwoLoaders(*splits()), [keep_best("val_acc/dataloader_idx_1", "max")]
    )


@draws("metric-not-reset")
def test_list_of_outputs_never_cleared(guards):
    class Model(Logging):
        def validation_step(self, batch, batch_idx):
            self.outputs.append(F.cross_entropy(self(batch[0]), batch[1]))

        def on_validation_epoch_end(self):
            self.log("val_loss", torch.stack(self.outputs).mean())

    model = Model()
    model.outputs = []
    fit(guards, model)


@draws("metric-not-reset")
def test_counters_never_zeroed(guards):
    class Model(Logging):
        right = total = 0

        def validation_step(self, batch, batch_idx):
            self.right += (self(batch[0]).argmax(1) == batch[1]).sum().item()
            self.total += len(batch[1])

        def on_validation_epoch_end(self):
            self.log("val_acc", self.right / self.total)

    fit(guards, Model(), callbacks=[keep_best("val_acc", "max")])


@draws("batch-mean")
def test_scikit_learn_auc_per_batch_under_a_neutral_name(guards):
    model = Scored(lambda predicted, y: roc_auc_score(y.cpu().numpy(), predicted.cpu().numpy()))
    fit_one_epoch(guards, model, callbacks=[keep_best("val_figure", "max")])


@draws("batch-mean")
def test_metric_objects_batch_value_logged(guards):
    fit_one_epoch(guards, Scored(BinaryF1Score()), callbacks=[keep_best("val_figure", "max")])


@draws("batch-mean")
def test_root_of_a_batch_mean(guards):
    model = Scored(lambda predicted, y: F.mse_loss(predicted.float(), y.float()).sqrt())
    fit_one_epoch(guards, model, callbacks=[keep_best("val_figure")])


@draws("batch-mean")
def test_hand_written_f1_per_batch(guards):
    model = Scored(lambda p, y: 2 * (p * y).sum() / (p.sum() + y.sum() + 1e-8))
    fit_one_epoch(guards, model, callbacks=[keep_best("val_figure", "max")])


@draws("metric-not-reset")
def test_training_metric_in_a_plain_dict_never_reset(guards):
    class Model(Logging):
        def score(self, predicted, y, stage):
            self.metrics[stage].to(self.device).update(predicted, y)

        def on_train_epoch_end(self):
            self.log("train_acc", self.metrics["train"].compute())

    model = Model()
    model.metrics = {"train": BinaryAccuracy(), "val": BinaryAccuracy()}
    fit(guards, model, max_epochs=3)


@draws("batch-mean")
def test_batch_scores_listed_and_averaged_by_hand(guards):
    class Model(Logging):
        def score(self, predicted, y, stage):
            if stage == "val":
                self.outputs.append({"score": binary_f1_score(predicted, y)})

        def on_validation_epoch_end(self):
            self.log("val_f1", torch.stack([output["score"] for output in self.outputs]).mean())
            self.outputs.clear()

    model = Model()
    model.outputs = []
    fit_one_epoch(guards, model, callbacks=[keep_best("val_f1", "max")])


@draws("batch-mean")
def test_batch_scores_averaged_by_a_metric_object(guards):
    class Model(Logging):
        def score(self, predicted, y, stage):
            if stage == "val":
                self.mean.update(binary_f1_score(predicted, y))
                self.log("val_figure", self.mean)

    model = Model()
    model.mean = MeanMetric()
    fit_one_epoch(guards, model, callbacks=[keep_best("val_figure", "max")])


@draws("last-weights-tested")
def test_early_stopping_does_not_restore(guards):
    model, data = Worsening(), Data(*splits())
    callbacks = [keep_best(None), EarlyStopping("val_loss", patience=1)]
    fit(guards, model, data, callbacks, max_epochs=6).test(model, data, verbose=False)


@draws(unchecked=["monitor-not-validation"])
def test_mean_training_loss_under_a_validation_name(guards):
    losses = []

    class Model(Logging):
        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self(batch[0]), batch[1])
            losses.append(loss.item())
            return loss

        def on_train_epoch_end(self):
            self.log("val_epoch_loss", sum(losses) / len(losses))
            losses.clear()

    fit(guards, Model(), callbacks=[keep_best("val_epoch_loss")])


@draws("metric-not-reset")
def test_dict_of_predictions_never_cleared(guards):
    class Model(Logging):
        def __init__(self):
            super().__init__()
            self.outputs = {"predicted": [], "y": []}

        def score(self, predicted, y, stage):
            if stage == "val":
                self.outputs["predicted"] += predicted.tolist()
                self.outputs["y"] += y.tolist()

        def on_validation_epoch_end(self):
            self.log("val_acc", accuracy_score(self.outputs["y"], self.outputs["predicted"]))

    fit(guards, Model(), callbacks=[keep_best("val_acc", "max")])


@draws("batch-mean", "monitor-wrong-direction")
def test_scikit_learn_auc_per_batch_minimised(guards):
    class Model(Logging):
        def validation_step(self, batch, batch_idx):
            self.record(
                "val_auc",
                roc_auc_score(batch[1].cpu(), self(batch[0])[:, 1].cpu().numpy()),
                batch[1],
            )

    fit(guards, Model(), callbacks=[keep_best("val_auc")])


@draws("monitor-partial")
def test_logged_in_the_first_batch_only(guards):
    class Model(Logging):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 0:
                self.step(batch, "val")

    fit_one_epoch(guards, Model())


@draws("monitor-partial")
def test_last_batch_stands_for_the_epoch(guards):
    class Model(Logging):
        def validation_step(self, batch, batch_idx):
            self.latest = F.cross_entropy(self(batch[0]), batch[1])

        def on_validation_epoch_end(self):
            self.log("val_loss", self.latest)

    fit_one_epoch(guards, Model())


@draws("monitor-partial")
def test_metric_reset_before_every_batch(guards):
    class Model(Accumulating):
        def on_validation_batch_start(self, batch, batch_idx):
            self.metric.reset()

        def on_validation_epoch_end(self):
            self.log("val_acc", self.metric.compute())
            self.metric.reset()

    fit(guards, Model(), callbacks=[keep_best("val_acc", "max")])


@draws("monitor-partial")
def test_another_part_of_validation_each_time(guards):
    class Shuffled(Data):
        def val_dataloader(self):
            return DataLoader(self.val_set, 16, shuffle=True)

    fit_one_epoch(guards, data=Shuffled(*splits()), limit_val_batches=1)


@draws("metric-shared")
def test_home_made_tally_carries_the_training_rows(guards):
    class Tally:
        right = seen = 0

    class Model(Logging):
        def on_train_epoch_start(self):
            self.tally.right = self.tally.seen = 0

        def score(self, predicted, y, stage):
            self.tally.right += int((predicted == y).sum())
            self.tally.seen += len(y)

        def on_validation_epoch_end(self):
            self.log("val_acc", self.tally.right / self.tally.seen)

    model = Model()
    model.tally = Tally()
    fit_one_epoch(guards, model)


@pytest.mark.parametrize(("keep", "found"), [(dict, ["last-weights-tested"]), (copy.deepcopy, [])])
def test_best_weights_kept_by_a_callback(keep, found):
    class KeepFirst(pl.Callback):
        def on_validation_end(self, trainer, pl_module):
            if trainer.current_epoch == 0 and not trainer.sanity_checking:
                self.weights = keep(pl_module.state_dict())

    drawn = alarms(lambda guards: fit(guards, callbacks=[KeepFirst()]))
    assert [finding.check for finding in drawn] == found


@pytest.mark.parametrize(("loads", "found"), [(False, ["last-weights-tested"]), (True, [])])
def test_a_copy_of_the_best_weights_is_loaded_before_the_test(loads, found):
    class Model(Logging):
        def on_validation_end(self):
            if self.global_step == 4:
                self.best = copy.deepcopy(self.state_dict())

    def program(guards):
        trainer = fit(guards, model := Model(), callbacks=[keep_best(None)], max_epochs=2)
        if loads:
            model.load_state_dict(model.best)
        trainer.test(model, trainer.datamodule, verbose=False)

    assert [finding.check for finding in alarms(program)] == found


@draws("monitor-wrong-direction")
def test_the_best_by_a_wrong_monitor_is_not_recommended(guards):
    trainer = fit(guards, callbacks=[keep_best("val_loss", "max")])
    trainer.test(trainer.lightning_module, trainer.datamodule, verbose=False)
