"""Forecasting libraries."""

import numpy as np
import pandas as pd
import torch

from benchmarks.libraries.cases import QUIET, program


def sales(series=12, length=160):
    """Weekly cycles on drifting levels, a row for each series."""
    rng, time = np.random.default_rng(0), np.arange(length)
    cycle = rng.uniform(3, 9, (series, 1)) * np.sin(time * 2 * np.pi / 7 + rng.random((series, 1)))
    drift = rng.normal(0, 0.5, (series, length)).cumsum(1)
    values = rng.uniform(50, 150, (series, 1)) + cycle + drift + rng.normal(size=cycle.shape)
    return values.astype(np.float32)


def long_table(values):
    series, length = values.shape
    return pd.DataFrame(
        {
            "unique_id": np.arange(series).repeat(length).astype(str),
            "ds": np.tile(np.arange(length), series),
            "y": values.ravel(),
        }
    )


@program(
    "neuralforecast",
    stops_on_training_loss="monitor-not-validation",
    decay_meant_for_epochs="schedule-mismatch",
)
def nhits(callbacks, fault):
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS
    from pytorch_lightning.callbacks import EarlyStopping

    options = {}
    if fault == "stops_on_training_loss":
        callbacks = [*callbacks, EarlyStopping("train_loss", patience=20)]
    if fault == "decay_meant_for_epochs":
        options["lr_scheduler"] = torch.optim.lr_scheduler.StepLR
        options["lr_scheduler_kwargs"] = {"step_size": 2, "gamma": 0.1}
    model = NHITS(
        h=7,
        input_size=28,
        mlp_units=3 * [[32, 32]],
        dropout_prob_theta=0.1,
        batch_size=4,
        windows_batch_size=64,
        max_steps=30,
        val_check_steps=9,
        scaler_type="standard",
        callbacks=callbacks,
        **QUIET | options,
    )
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(long_table(sales()), val_size=14)
    forecaster.predict()
    return forecaster.models[0]


@program("darts", validation_overlaps="windows-overlap", validation_unscaled="scale-differs")
def nbeats(callbacks, fault):
    from darts import TimeSeries
    from darts.dataprocessing.transformers import Scaler
    from darts.models import NBEATSModel
    from darts.utils.serialization import safe_globals

    raw = [TimeSeries.from_values(values) for values in sales(8)]
    cut = 152 if fault == "validation_overlaps" else 140
    scaler = Scaler().fit([series[:cut] for series in raw])
    scaled = scaler.transform(raw)
    val = [series[-41:] for series in (raw if fault == "validation_unscaled" else scaled)]
    model = NBEATSModel(
        21,
        14,
        num_stacks=2,
        num_layers=2,
        layer_widths=32,
        dropout=0.1,
        n_epochs=2,
        batch_size=64,
        random_state=0,
        pl_trainer_kwargs={"callbacks": callbacks, **QUIET},
    )
    model.fit([series[:cut] for series in scaled], val_series=val)
    model.save("nbeats.pt")
    with safe_globals(list(map(type, callbacks))):
        NBEATSModel.load("nbeats.pt").predict(7, scaled[0])
    return model.model


@program(
    "pytorch-forecasting",
    cutoff_too_late="windows-overlap",
    maximizes_the_loss="monitor-wrong-direction",
)
def fusion_transformer(callbacks, fault):
    import lightning.pytorch as pl
    from pytorch_forecasting import GroupNormalizer, TemporalFusionTransformer, TimeSeriesDataSet

    table = long_table(sales(20, 70)).assign(day=lambda t: (t.ds % 7).astype(str))
    cutoff = 68 if fault == "cutoff_too_late" else 69 - 7
    train = TimeSeriesDataSet(
        table[table.ds <= cutoff],
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=21,
        max_prediction_length=7,
        static_categoricals=["unique_id"],
        time_varying_known_categoricals=["day"],
        time_varying_known_reals=["ds"],
        time_varying_unknown_reals=["y"],
        target_normalizer=GroupNormalizer(groups=["unique_id"]),
        add_relative_time_idx=True,
        add_target_scales=True,
    )
    val = TimeSeriesDataSet.from_dataset(train, table, predict=True, stop_randomization=True)
    model = TemporalFusionTransformer.from_dataset(train, hidden_size=8, learning_rate=0.01)
    mode = "max" if fault == "maximizes_the_loss" else "min"
    stop = pl.callbacks.EarlyStopping("val_loss", mode=mode)
    trainer = pl.Trainer(max_epochs=2, callbacks=[stop, *callbacks], **QUIET)
    trainer.fit(model, train.to_dataloader(True, 128), val.to_dataloader(False, 128))
    return model


@program("gluonts", validates_on_training_data="windows-overlap", decay_under_adam="coupled-decay")
def deepar(callbacks, fault):
    from gluonts.torch import DeepAREstimator

    def dataset(values):
        return [{"start": pd.Period("2020-01-01", "D"), "target": row} for row in values]

    values = sales(24, 120)
    options = {"weight_decay": 0.05} if fault == "decay_under_adam" else {}
    estimator = DeepAREstimator(
        "D",
        prediction_length=7,
        hidden_size=8,
        lags_seq=[1, 7],
        batch_size=64,
        num_batches_per_epoch=20,
        trainer_kwargs={"max_epochs": 2, "callbacks": callbacks, **QUIET},
        **options,
    )
    train = values if fault == "validates_on_training_data" else values[:, :-7]
    return estimator.train_model(dataset(train), dataset(values)).trained_net
