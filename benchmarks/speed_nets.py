"""The networks that both sides of the speed benchmark train."""

from torch import nn


class Dense(nn.Sequential):
    """784-64-128-64-10 with BatchNorm: so small that any overhead shows."""

    def __init__(self):
        layers = [nn.Flatten()]
        for inputs, outputs in ((784, 64), (64, 128), (128, 64)):
            layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
        super().__init__(*layers, nn.Linear(64, 10))


class BaselineCNN(nn.Sequential):
    """The first release's CNN for Fashion-MNIST, frozen here so that the baseline never moves."""

    def __init__(self):
        layers, channels = [], 1
        for width in (32, 64, 128):
            for pool in (nn.Identity(), nn.MaxPool2d(2)):
                convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
                layers += [convolution, pool, nn.BatchNorm2d(width, momentum=0.25), nn.ReLU(True)]
                channels = width
        super().__init__(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(128 * 9, 10))
