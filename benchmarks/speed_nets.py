"""The networks that both sides of the speed benchmark train."""

import os
import time

from torch import nn

from heldout.models.mlp import MLP


class Dense(nn.Sequential):
    """784-64-128-64-10 with BatchNorm: so small that any overhead shows."""

    def __init__(self):
        layers = [nn.Flatten()]
        for inputs, outputs in ((784, 64), (64, 128), (128, 64)):
            layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
        super().__init__(*layers, nn.Linear(64, 10))


class FirstBatch(MLP):
    """Prints the time at which its first batch arrives, and ends the process."""

    def forward(self, x):
        print("first batch", time.time(), flush=True)
        os._exit(0)
