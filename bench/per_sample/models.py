"""The networks that are timed."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


class RecurrentPolicy(nn.Module):
    """``kind`` is a recurrent layer or cell. ``by_hand`` is the same network in ``F.linear``."""

    def __init__(self, kind: str, observations: int, units: int, actions: int) -> None:
        super().__init__()
        self.kind = kind
        self.core = getattr(nn, kind)(observations, units)
        self.head = nn.Linear(units, actions)

    def forward(self, x: Tensor) -> Tensor:
        x, state = x.transpose(0, 1), None
        if not self.kind.endswith("Cell"):
            return self.head(self.core(x)[0][-1])
        for step in x:
            state = self.core(step, state)
        return self.head(state[0] if isinstance(state, tuple) else state)

    def by_hand(self, x: Tensor) -> Tensor:
        w_ih, w_hh, b_ih, b_hh = self.core.parameters()
        hidden = cell = x.new_zeros(len(x), w_hh.shape[1])
        for given in F.linear(x, w_ih, b_ih).unbind(1):
            carried = F.linear(hidden, w_hh, b_hh)
            if self.kind.startswith("RNN"):
                hidden = (given + carried).tanh()
            elif self.kind.startswith("LSTM"):
                i, f, g, o = (given + carried).chunk(4, 1)
                cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
                hidden = o.sigmoid() * cell.tanh()
            else:
                (r, z, n), (hr, hz, hn) = given.chunk(3, 1), carried.chunk(3, 1)
                new = (n + (r + hr).sigmoid() * hn).tanh()
                hidden = new + (z + hz).sigmoid() * (hidden - new)
        return self.head(hidden)


def nature_cnn(channels: int, side: int, actions: int) -> nn.Sequential:
    trunk = nn.Sequential(
        *(nn.Conv2d(channels, 32, 8, 4), nn.ReLU()),
        *(nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
    )
    return trunk + mlp(trunk(torch.zeros(1, channels, side, side)).numel(), 512, actions)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def impala(actions: int) -> nn.Sequential:
    """IMPALA's ResNet, for 3 x 64 x 64 images."""

    def convolution(inputs: int, outputs: int) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    layers = []
    for inputs, width in ((3, 16), (16, 32), (32, 32)):
        layers += [convolution(inputs, width), nn.MaxPool2d(3, 2, 1)]
        layers += [
            Residual(nn.ReLU(), convolution(width, width), nn.ReLU(), convolution(width, width))
            for _ in range(2)
        ]
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), *mlp(2048, 256, actions))


def image_classifier() -> nn.Sequential:
    """Four convolutions, for 3 x 32 x 32 images."""
    layers = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


class Attention(nn.Module):
    """In plain linear layers, since Opacus refuses ``nn.MultiheadAttention``."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.inner(x).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        return self.outer(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class TextClassifier(nn.Module):
    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, 10)
        self.blocks = nn.Sequential()
        for _ in range(depth):
            self.blocks.append(Residual(nn.LayerNorm(width), Attention(width)))
            feed_forward = mlp(width, 4 * width, width, activation=nn.GELU)
            self.blocks.append(Residual(nn.LayerNorm(width), feed_forward))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.table(tokens)).mean(1))
