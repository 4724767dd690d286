"""Healthy programs that resemble a fault in stopping, scheduling and keeping checkpoints."""

import time

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder
from torch import nn
from torchmetrics import MaxMetric, MeanMetric, PearsonCorrCoef
from torchmetrics.classification import BinaryAccuracy, MulticlassF1Score
from torchmetrics.functional.classification import binary_f1_score

from tests.guards.programs import (
    LR,
    Accumulating,
    Data,
    Logging,
    Scored,
    TwoLoaders,
    Worsening,
    draws,
    fit,
    fit_and_test,
    keep_best,
    splits,
)


@draws()
def test_textbook_run(guards):
    """Separate metric objects, accuracy maximised on validation, best weights tested once."""

    class Model(Logging):
        def __init__(self):
            super().__init__()
            stages = ("train", "val", "test")
            self.scores = nn.ModuleDict({f"{stage}_acc": BinaryAccuracy() for stage in stages})

        def score(self, predicted, y, stage):
            metric = self.scores[f"{stage}_acc"]
            metric(predicted, y)
            self.log(f"{stage}_acc", metric, on_step=False, on_epoch=True)

    callbacks = [EarlyStopping("val_acc", mode="max"), keep_best("val_acc", "max")]
    fit_and_test(guards, Model(), callbacks=callbacks)


@draws()
def test_misleading_monitor_name(guards):
    """The key mentions 'test' and 'loss' but is a negated validation loss, rightly maximised."""

    class Model(Logging):
        def validation_step(self, batch, batch_idx):
            self.record("latest_neg_loss", -self.step(batch, "val"), batch[1])

    stop = EarlyStopping("latest_neg_loss", mode="max")
    fit(guards, Model(), callbacks=[stop, keep_best("latest_neg_loss", "max")])


@draws()
def test_metric_computed_and_reset_by_hand_with_a_best_so_far(guards):
    class Model(Accumulating):
        def on_validation_epoch_end(self):
            self.best(accuracy := self.metric.compute())
            self.metric.reset()
            self.log_dict({"val_acc": accuracy, "val_acc_best": self.best.compute()})

    model = Model()
    model.best = MaxMetric()
    fit_and_test(guards, model, callbacks=[keep_best("val_acc", "max")])


@draws()
def test_metric_reset_as_each_pass_begins(guards):
    class Model(Accumulating):
        def on_validation_epoch_start(self):
            self.metric.reset()

        def on_train_epoch_end(self):
            self.log("val_acc", self.metric.compute())

    fit(guards, Model(), callbacks=[EarlyStopping("val_acc", mode="max")])


@draws()
def test_validation_metric_passed_on_under_a_neutral_name(guards):
    class Model(Accumulating):
        def on_train_epoch_end(self):
            self.log("figure", self.metric.compute())
            self.metric.reset()

    fit(guards, Model(), callbacks=[EarlyStopping("figure", mode="max")], num_sanity_val_steps=0)


@draws()
def test_one_object_scores_single_batches_in_every_stage(guards):
    fit(guards, Scored(BinaryAccuracy()), callbacks=[keep_best("val_figure", "max")])


@draws()
def test_f1_of_each_row_does_average(guards):
    class Model(Logging):
        def score(self, predicted, y, stage):
            self.record(f"{stage}_f1", (2 * predicted * y / (predicted + y + 1e-8)).mean(), y)

    fit(guards, Model(), callbacks=[keep_best("val_f1", "max")])


@draws()
def test_f1_of_a_validation_set_that_is_one_batch(guards):
    data = Data(*splits(), batch_size=64)
    fit(guards, Scored(binary_f1_score), data, [keep_best("val_figure", "max")])


@draws()
def test_error_rate_named_after_accuracy(guards):
    class Model(Logging):
        def score(self, predicted, y, stage):
            self.record(f"{stage}_one_less_acc", 1 - (predicted == y).float().mean().item(), y)

    fit(guards, Model(), callbacks=[keep_best("val_one_less_acc")])


@draws()
def test_list_of_outputs_cleared(guards):
    class Model(Logging):
        def validation_step(self, batch, batch_idx):
            self.outputs.append(F.cross_entropy(self(batch[0]), batch[1]))
            self.history.append(self.outputs[-1])

        def on_validation_epoch_end(self):
            self.log("val_loss", torch.stack(self.outputs).mean())
            self.outputs.clear()

    model = Model()
    model.outputs, model.history = [], []
    fit(guards, model)


@draws()
def test_latest_checkpoints_kept_by_step(guards):
    fit(guards, callbacks=[keep_best("step", "max", save_top_k=2, every_n_train_steps=2)])


@draws()
def test_training_loss_watched_only_for_divergence(guards):
    fit(guards, Logging(), callbacks=[EarlyStopping("train_loss", divergence_threshold=50)])


@draws()
def test_training_loss_where_there_is_no_validation(guards):
    fit(guards, Logging(), callbacks=[keep_best("train_loss")], limit_val_batches=0)


@draws()
def test_patience_scaled_to_frequent_validation(guards):
    fit(guards, callbacks=[EarlyStopping("val_loss", patience=8)], val_check_interval=0.25)


@draws()
def test_validation_every_other_epoch(guards):
    stop = EarlyStopping("val_loss")
    fit_and_test(guards, callbacks=[stop], check_val_every_n_epoch=2, max_epochs=4)


@draws()
def test_two_validation_loaders(guards):
    class Model(Logging):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.step(batch, "val")

    fit(guards, Model(), TwoLoaders(*splits()), [keep_best("val_loss/dataloader_idx_0")])


@draws()
def test_resume_in_the_same_folder(guards):
    data, first = Data(*splits()), keep_best(save_last=True)
    fit(guards, Worsening(), data, [first], max_epochs=1)
    fit(guards, Worsening(), data, [keep_best(save_last=True)], ckpt_path=first.last_model_path)


@draws()
def test_best_weights_loaded_by_hand(guards):
    model, data = Worsening(), Data(*splits())
    trainer = fit(guards, model, data, [keep_best()])
    model.load_state_dict(torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"])
    trainer.test(model, datamodule=data, verbose=False)


@draws()
def test_learning_rate_finder(guards):
    model = Logging()
    model.lr = LR
    fit(guards, model, callbacks=[LearningRateFinder(num_training_steps=20)])


@draws()
def test_short_runs(guards):
    data = Data(*splits())
    for options in (
        {"fast_dev_run": True},
        {"overfit_batches": 2},
        {"limit_train_batches": 1, "limit_val_batches": 1},
        {"max_steps": 6},
    ):
        fit(guards, data=data, callbacks=[EarlyStopping("val_loss")], **options)


@draws()
def test_micro_f1_is_accuracy(guards):
    model = Scored(MulticlassF1Score(2, average="micro"))
    fit(guards, model, callbacks=[keep_best("val_figure", "max")])


@draws()
def test_inverse_of_the_loss_maximised(guards):
    class Model(Logging):
        def validation_step(self, batch, batch_idx):
            self.record("val_loss_score", 1 / (1 + self.step(batch, "val")), batch[1])

    fit(guards, Model(), callbacks=[keep_best("val_loss_score", "max")])


@draws()
def test_validation_scores_combined_after_the_training_epoch(guards):
    class Model(Logging):
        def on_train_epoch_end(self):
            scores = self.trainer.callback_metrics
            self.log("fitness", scores["val_acc"] - 0.1 * scores["val_loss"])

    fit(guards, Model(), callbacks=[keep_best("fitness", "max")])


@draws()
def test_own_evaluation_beside_a_list_of_training_losses(guards):
    x, y = splits()[1][:]

    class Model(Logging):
        def __init__(self):
            super().__init__()
            self.losses = []

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.losses.append(outputs["loss"].item())

        def on_train_epoch_end(self):
            self.log("epoch_loss", sum(self.losses) / len(self.losses))
            self.losses.clear()
            with torch.no_grad():
                self.log(
                    "probe_loss", F.cross_entropy(self.eval()(x.to(self.device)), y.to(self.device))
                )
            self.train()

    fit(guards, Model(), callbacks=[keep_best("probe_loss")])


@draws()
def test_history_of_batches_beside_a_metric_that_is_reset(guards):
    class Model(Logging):
        def __init__(self):
            super().__init__()
            self.accuracy, self.history = BinaryAccuracy(), {"accuracy": []}

        def score(self, predicted, y, stage):
            if stage == "val":
                self.history["accuracy"].append(self.accuracy(predicted, y))

        def on_validation_epoch_end(self):
            self.log("val_acc", self.accuracy.compute())
            self.accuracy.reset()

    fit(guards, Model(), callbacks=[keep_best("val_acc", "max")])


@draws()
def test_scores_made_at_the_end_from_the_totals_of_all_batches(guards):
    class Model(Logging):
        def on_validation_epoch_start(self):
            self.counts, self.errors = torch.zeros(2, device=self.device), []

        def validation_step(self, batch, batch_idx):
            scores, y = self(batch[0]), batch[1]
            predicted = scores.argmax(1)
            self.counts += torch.stack([(predicted * y).sum(), (predicted + y).sum()])
            self.errors.append(F.mse_loss(scores[:, 1], y.float()))
            self.pearson.update(scores[:, 1], y.float())

        def on_validation_epoch_end(self):
            self.log("val_f1", 2 * self.counts[0] / self.counts[1])
            self.log("val_rmse", torch.stack(self.errors).mean().sqrt())
            self.log("val_pearson", self.pearson.compute())
            self.pearson.reset()

    model = Model()
    model.pearson = PearsonCorrCoef()
    stops = [EarlyStopping("val_rmse"), EarlyStopping("val_pearson", mode="max")]
    fit(guards, model, callbacks=[*stops, keep_best("val_f1", "max")])


@draws()
def test_sum_of_two_metric_objects(guards):
    class Model(Logging):
        def validation_step(self, batch, batch_idx):
            self.total.update(F.cross_entropy(self(batch[0]), batch[1]))
            self.log_dict({"val_loss": self.total, "val_fit": self.fit_term})

    model = Model()
    model.fit_term, model.penalty = MeanMetric(), MeanMetric()
    model.total = model.fit_term + model.penalty
    fit(guards, model)


@draws()
def test_list_of_outputs_cleared_by_a_training_hook(guards):
    class Model(Logging):
        def on_train_epoch_start(self):
            self.outputs.clear()

        def validation_step(self, batch, batch_idx):
            self.outputs.append(F.cross_entropy(self(batch[0]), batch[1]))

        def on_validation_epoch_end(self):
            self.log_dict(
                {"val_loss": torch.stack(self.outputs).mean(), "val_time": time.time() % 1}
            )

    model = Model()
    model.outputs = []
    fit(guards, model)
    assert not guards[0].findings  # not even a note on the timing
