"""Libraries for tables and single-cell counts."""

import pandas as pd

from benchmarks.libraries.cases import program


def tumours():
    from sklearn.datasets import load_breast_cancer

    table = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
    return table.rename(columns=lambda name: name.replace(" ", "_")).reset_index(drop=True)


@program(
    "pytorch-tabular",
    oversampled_before_split="validation-in-training",
    outcome_among_features="target-in-inputs",
)
def category_embedding(callbacks, fault):
    from pytorch_tabular import TabularModel
    from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import CategoryEmbeddingModelConfig

    table = tumours()
    table["size"] = pd.qcut(table.mean_area, 3, labels=["s", "m", "l"]).astype(str)
    if fault == "oversampled_before_split":
        table = pd.concat([table, table[table.target == 0]]).sample(frac=1, random_state=0)
    if fault == "outcome_among_features":
        table["treated"] = 1.0 - table.target
    numbers = [name for name in table if name not in ("target", "size")]
    model = TabularModel(
        data_config=DataConfig(["target"], numbers, ["size"]),
        model_config=CategoryEmbeddingModelConfig(
            "classification",
            layers="32-16",
            dropout=0.1,
            use_batch_norm=True,
            metrics=["accuracy", "f1_score"],
            metrics_prob_input=[False, False],
        ),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(max_epochs=3, accelerator="cpu", progress_bar="none"),
        verbose=False,
    )
    model.fit(table[:-128], table[-128:], callbacks=callbacks)
    model.save_model("tabular")
    return model.model


@program(
    "scvi-tools",
    cells_loaded_twice="validation-in-training",
    stops_on_training_elbo="monitor-not-validation",
)
def cell_autoencoder(callbacks, fault):
    import anndata
    import scvi

    scvi.settings.seed = 0
    cells = scvi.data.synthetic_iid(batch_size=300, n_genes=60)
    if fault == "cells_loaded_twice":
        cells = anndata.concat([cells, cells[::2]], index_unique="-")
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    model = scvi.model.SCVI(cells, n_hidden=32)
    monitor = "elbo_train" if fault == "stops_on_training_elbo" else "elbo_validation"
    model.train(
        3,
        train_size=0.8,
        early_stopping=True,
        early_stopping_monitor=monitor,
        callbacks=callbacks,
        accelerator="cpu",
        enable_progress_bar=False,
    )
    return model.module
