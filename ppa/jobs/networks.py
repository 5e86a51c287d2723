"""The built-in networks that torchvision lacks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn


def lenet() -> nn.Module:
    first, second = ([nn.Conv2d(*it, 5), nn.Tanh(), nn.AvgPool2d(2)] for it in ((1, 6), (6, 16)))
    head = [nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)]
    return nn.Sequential(*first, *second, nn.Flatten(), *head)


def mlp(*widths: int) -> nn.Sequential:
    """A multilayer perceptron, with a ReLU after every layer but the last."""
    layers = [it for pair in pairwise(widths) for it in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Dlrm(nn.Module):
    """DLRM, Naumov et al.'s recommendation model, with dense gradients. It scores a click."""

    def __init__(
        self, tables: int, rows: int, width: int, bottom: Sequence[int], top: Sequence[int]
    ) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.bottom = mlp(*bottom, width)
        self.top = mlp(width + tables * (tables + 1) // 2, *top, 1)
        self.pairs: torch.Tensor
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1), False)

    def forward(self, dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
        """Score a batch. `sparse` has the shape tables × batch × look-ups."""
        first = self.bottom(dense).relu()
        bags = [bag(indices) for bag, indices in zip(self.bags, sparse, strict=True)]
        features = torch.stack([first, *bags], 1)
        dots = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        scores: torch.Tensor = self.top(torch.cat([first, dots], 1))
        return scores.squeeze(1)


class Transformer(nn.Module):
    """A transformer encoder that predicts a token at each position."""

    def __init__(self, words: int, length: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        options: dict[str, Any] = {"activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = [
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, **options)
            for _ in range(depth)
        ]
        head = nn.LayerNorm(width), nn.Linear(width, words), nn.Flatten(0, 1)
        self.layers = nn.Sequential(*blocks, *head)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.layers(self.words(tokens) + self.positions)
        return scores
