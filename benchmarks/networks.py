"""Networks as a user might write them, for the planted problems. Most have one mistake."""

import math

import torch
from torch import nn


def dense(inputs, outputs, depth=2, width=64, activation=nn.ReLU):
    layers = [nn.Flatten()]
    for size in [inputs, *[width] * (depth - 1)]:
        layers += [nn.Linear(size, width), activation()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


class Sound(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.layers = self.build(math.prod(input_shape), outputs)
        with torch.no_grad():
            self.spoil([layer for layer in self.layers if isinstance(layer, nn.Linear)])

    def build(self, inputs, outputs):
        return dense(inputs, outputs)

    def spoil(self, linears):
        pass

    def forward(self, x):
        return self.layers(x)


class Detached(Sound):
    def forward(self, x):
        return self.layers[-1](self.layers[:-1](x).detach())


class Unregistered(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.hidden = [nn.Linear(math.prod(input_shape), 32), nn.Linear(32, 32)]
        self.head = nn.Linear(32, outputs)

    def forward(self, x):
        for layer in self.hidden:
            x = layer(x.flatten(1)).relu()
        return self.head(x)


class Frozen(Sound):
    def spoil(self, linears):
        self.requires_grad_(False)


class Dead(Sound):
    def spoil(self, linears):
        linears[1].bias.fill_(-20)


class Zeros(Sound):
    def spoil(self, linears):
        for layer in linears:
            layer.weight.zero_()
            layer.bias.zero_()


class Huge(Sound):
    def build(self, inputs, outputs):
        return dense(inputs, outputs, depth=5)

    def spoil(self, linears):
        for layer in linears:
            layer.weight.normal_(0, 3)


class DeepSigmoid(Sound):
    def build(self, inputs, outputs):
        return dense(inputs, outputs, depth=16, width=16, activation=nn.Sigmoid)


class Squashed(Sound):
    def forward(self, x):
        outputs = self.layers(x)
        return outputs.sigmoid() if outputs.shape[1] == 1 else outputs.softmax(1)


class Scrambled(Sound):
    def forward(self, x):
        return self.layers(x.flatten(1).T.reshape(len(x), -1))


class NoActivation(Sound):
    def build(self, inputs, outputs):
        return dense(inputs, outputs, activation=nn.Identity)


class Bottleneck(Sound):
    def build(self, inputs, outputs):
        return dense(inputs, outputs, depth=1, width=1, activation=nn.Tanh)


class Words(nn.Module):
    def __init__(self, vocabulary, pad_id, outputs):
        super().__init__()
        self.words = nn.Embedding(vocabulary, 32, padding_idx=pad_id)
        self.head = nn.Linear(32, outputs)

    def forward(self, ids):
        return self.head(self.words(ids).sum(1))
