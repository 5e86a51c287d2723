"""The random models that `ppa learn` trains. A model's number fixes it, on every machine."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ppa.jobs.models import Workload
from ppa.jobs.networks import classifier, dlrm, mlp, transformer


class _SizeRandom(random.Random):
    """A random generator that also draws layer sizes, uniformly in their logarithm."""

    def size(self, least: float, most: float, multiple: int = 1) -> int:
        value = math.exp(self.uniform(math.log(least), math.log(most)))
        return multiple * max(round(value / multiple), 1)


class _Branches(nn.ModuleList):
    """Parallel branches whose outputs are concatenated, or a single residual branch."""

    def forward(self, x: torch.Tensor) -> Any:
        outputs = [branch(x) for branch in self]
        return torch.cat(outputs, 1) if len(outputs) > 1 else x + outputs[0]


class _LastStateGru(nn.GRU):
    """A GRU that gives only its last time step's output."""

    def forward(self, x: torch.Tensor) -> Any:  # type: ignore[override]
        return super().forward(x)[0][:, -1]


def _conv(inputs: int, outputs: int, window: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _staged_cnn(rng: _SizeRandom, block: Callable[[int], nn.Module]) -> Workload:
    """Stages of blocks, each twice as wide as the last on images half as large."""
    side, width, classes = rng.size(24, 96, 8), rng.size(8, 64, 8), rng.size(10, 1000)
    layers = [_conv(3, width, rng.choice([3, 5, 7]), 1 + (side > 40))]
    for _ in range(rng.randint(2, 4)):
        layers += [block(width) for _ in range(rng.randint(1, 3))]
        layers += [nn.MaxPool2d(2, ceil_mode=True), _conv(width, width := 2 * width, 1)]
    hidden = [rng.size(128, 3072, 64)] * rng.choice([0, 0, 1, 2])
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), mlp(width, *hidden, classes)]
    return classifier(nn.Sequential(*layers), rng.size(4, 48), (3, side, side), classes)


def _vgg(rng: _SizeRandom) -> Workload:
    return _staged_cnn(rng, lambda it: nn.Sequential(nn.Conv2d(it, it, 3, 1, 1), nn.ReLU(True)))


def _resnet(rng: _SizeRandom) -> Workload:
    def block(width: int) -> nn.Module:
        if not narrow:
            return _Branches([nn.Sequential(_conv(width, width, 3), _conv(width, width, 3))])
        inner = width // narrow
        three = _conv(width, inner, 1), _conv(inner, inner, 3), _conv(inner, width, 1)
        return _Branches([nn.Sequential(*three)])

    narrow = rng.choice([0, 2, 4])
    return _staged_cnn(rng, block)


def _inception(rng: _SizeRandom) -> Workload:
    def block(width: int) -> nn.Module:
        part = width // 4
        wide = (nn.Sequential(_conv(width, part, 1), _conv(part, part, it)) for it in (3, 5))
        pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), _conv(width, part, 1))
        return _Branches([_conv(width, part, 1), *wide, pooled])

    return _staged_cnn(rng, block)


def _mobilenet(rng: _SizeRandom) -> Workload:
    def block(width: int) -> nn.Module:
        inner = width * growth
        three = _conv(width, inner, 1), _conv(inner, inner, 3, 1, inner), _conv(inner, width, 1)
        return _Branches([nn.Sequential(*three)])

    growth = rng.choice([1, 2, 4])
    return _staged_cnn(rng, block)


def _mlp(rng: _SizeRandom) -> Workload:
    widths = [rng.size(192, 3072, 64) for _ in range(rng.randint(3, 9))]
    return classifier(mlp(*widths), rng.size(16, 512), (widths[0],), widths[-1])


def _transformer(rng: _SizeRandom) -> Workload:
    words, length, width = rng.size(500, 16_000), rng.size(16, 128), rng.size(64, 384, 32)
    depth = rng.randint(1, 6)
    return transformer(rng.size(2, 16), words, length, width, width // 32, depth)


def _recurrent(rng: _SizeRandom) -> Workload:
    inputs, width, classes = rng.size(16, 256), rng.size(64, 768, 32), rng.size(10, 4000)
    cells = _LastStateGru(inputs, width, rng.randint(1, 3), batch_first=True)
    network = nn.Sequential(cells, nn.Linear(width, classes))
    return classifier(network, rng.size(8, 96), (rng.size(6, 28), inputs), classes)


def _recommender(rng: _SizeRandom) -> Workload:
    bottom, top = (tuple(rng.size(128, 1024, 64) for _ in range(2)) for _ in range(2))
    batch_size, tables, rows = rng.size(64, 2048), rng.randint(2, 10), rng.size(2000, 50_000)
    width, lookups = rng.choice([16, 32, 64]), rng.size(1, 40)
    return dlrm(batch_size, tables, rows, width, lookups, (13, *bottom), top)


_FAMILIES = (_mlp, _vgg, _transformer, _resnet, _recommender, _inception, _recurrent, _mobilenet)


def family_of(number: int) -> str:
    return _FAMILIES[number % len(_FAMILIES)].__name__.lstrip("_")


def generate_model(number: int) -> Workload:
    return _FAMILIES[number % len(_FAMILIES)](_SizeRandom(number))
