"""Three libraries that were added only when the guards were finished, and are scored apart."""

import numpy as np
import torch

from benchmarks.libraries.cases import QUIET, program


@program(
    "deeptab",
    validation_rows_in_training="validation-in-training",
    validation_labels_flipped="labels-swapped",
    maximizes_the_loss="monitor-wrong-direction",
)
def tabular_resnet(callbacks, fault):
    from deeptab.models import ResNetClassifier
    from sklearn.datasets import load_breast_cancer

    table = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
    x, y = table.iloc[:, :10], table.target.to_numpy()
    end = 500 if fault == "validation_rows_in_training" else 448
    model = ResNetClassifier()
    model.fit(
        x[:end],
        y[:end],
        X_val=x[448:],
        y_val=1 - y[448:] if fault == "validation_labels_flipped" else y[448:],
        max_epochs=3,
        mode="max" if fault == "maximizes_the_loss" else "min",
        random_state=0,
        callbacks=callbacks,
        **QUIET,
    )
    return model.task_model


@program("mlcolvar", frames_repeated="validation-in-training")
def collective_variable(callbacks, fault):
    import lightning.pytorch as pl
    from mlcolvar.cvs import DeepTDA
    from mlcolvar.data import DictDataset, DictModule

    state = torch.arange(900) // 300
    x = 2 * torch.randn(3, 10)[state] + torch.randn(900, 10)
    if fault == "frames_repeated":
        x, state = x.repeat(2, 1), state.repeat(2)
    data = DictModule(
        DictDataset({"data": x, "labels": state.float()}),
        lengths=[0.6, 0.4],
        batch_size=180,
    )
    model = DeepTDA(3, 1, [-5, 0, 5], [0.3, 0.3, 0.3], layers=[10, 16, 1])
    pl.Trainer(max_epochs=4, callbacks=callbacks, **QUIET).fit(model, data)
    return model


@program(
    "pina-mathlab", samples_repeated="validation-in-training", dropout_left_on="dropout-in-eval"
)
def surrogate(callbacks, fault):
    from pina import Trainer
    from pina.model import FeedForward
    from pina.problem.zoo import SupervisedProblem
    from pina.solver import SupervisedSingleModelSolver

    class Network(FeedForward):
        def forward(self, x):
            noisy = self.training or fault == "dropout_left_on"
            return super().forward(torch.nn.functional.dropout(x, 0.05, noisy))

    x = torch.rand(400, 4).repeat(2 if fault == "samples_repeated" else 1, 1)
    problem = SupervisedProblem(x, (np.pi * x).sin().prod(1, keepdim=True))
    solver = SupervisedSingleModelSolver(problem, Network(4, 1, layers=[16, 16]), use_lt=False)
    options = {"batch_size": 64, "train_size": 0.8, "val_size": 0.2, "max_epochs": 3}
    Trainer(solver, callbacks=callbacks, **options | QUIET).train()
    return solver
