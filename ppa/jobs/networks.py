"""The built-in models, each a function from a batch size to `(model, inputs, loss)`."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ppa.jobs.models import Workload


def _supervised(network: Any, inputs: tuple[Any, ...], labels: torch.Tensor) -> Workload:
    """A workload with cross-entropy loss: over classes for integer labels, else binary."""
    network.register_buffer("_labels", labels, persistent=False)  # so that they move with it
    is_binary = labels.is_floating_point()
    loss: Any = F.binary_cross_entropy_with_logits if is_binary else F.cross_entropy
    return network, inputs, lambda scores: loss(scores, network._labels)


def classifier(network: Any, batch_size: int, shape: tuple[int, ...], classes: int) -> Workload:
    """A workload that trains `network` on random inputs of this shape, with random classes."""
    inputs = (torch.randn(batch_size, *shape),)
    return _supervised(network, inputs, torch.randint(classes, (batch_size,)))


def mlp(*widths: int) -> nn.Sequential:
    """A multilayer perceptron, with a ReLU after every layer but the last."""
    layers = [it for pair in pairwise(widths) for it in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def lenet(batch_size: int) -> Workload:
    first, second = ([nn.Conv2d(*it, 5), nn.Tanh(), nn.AvgPool2d(2)] for it in ((1, 6), (6, 16)))
    head = [nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)]
    network = nn.Sequential(*first, *second, nn.Flatten(), *head)
    return classifier(network, batch_size, (1, 32, 32), 10)


def _imagenet(name: str, side: int, batch_size: int, **options: Any) -> Workload:
    import torchvision

    network = torchvision.models.get_model(name, **options)
    return classifier(network, batch_size, (3, side, side), 1000)


_ONE_HEAD: dict[str, Any] = {"aux_logits": False, "init_weights": False}
alexnet = functools.partial(_imagenet, "alexnet", 224)
googlenet = functools.partial(_imagenet, "googlenet", 224, **_ONE_HEAD)
inception_v3 = functools.partial(_imagenet, "inception_v3", 299, **_ONE_HEAD)
resnet50 = functools.partial(_imagenet, "resnet50", 224)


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


def dlrm(
    batch_size: int,
    tables: int = 8,
    rows: int = 50_000,
    width: int = 64,
    lookups: int = 20,
    bottom: tuple[int, ...] = (13, 512, 256),
    top: tuple[int, ...] = (512, 256),
) -> Workload:
    inputs = torch.randn(batch_size, bottom[0]), torch.randint(rows, (tables, batch_size, lookups))
    network = Dlrm(tables, rows, width, bottom, top)
    return _supervised(network, inputs, torch.rand(batch_size).round())


def transformer(
    batch_size: int,
    words: int = 8000,
    length: int = 128,
    width: int = 256,
    heads: int = 4,
    depth: int = 4,
) -> Workload:
    tokens, labels = torch.randint(words, (2, batch_size, length))
    return _supervised(Transformer(words, length, width, heads, depth), (tokens,), labels.flatten())
