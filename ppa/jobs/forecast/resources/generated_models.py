"""Generated models of eight families. A model's number fixes it, on every machine."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ppa.jobs import models
from ppa.jobs.models import Workload
from ppa.jobs.networks import mlp


class _SizeRandom(random.Random):
    def size(self, least: float, most: float, multiple: int = 1) -> int:
        value = math.exp(self.uniform(math.log(least), math.log(most)))
        return multiple * max(round(value / multiple), 1)


class _Branches(nn.ModuleList):
    """Their outputs are joined, or else added to the input."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__(branches)

    def forward(self, x: torch.Tensor) -> Any:
        outputs = [branch(x) for branch in self]
        return torch.cat(outputs, 1) if len(outputs) > 1 else x + outputs[0]


class _LastStateGru(nn.GRU):
    def forward(self, x: torch.Tensor) -> Any:  # type: ignore[override]
        return super().forward(x)[0][:, -1]


def _conv(inputs: int, outputs: int, window: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _staged_cnn(draws: _SizeRandom, block: Callable[[int], nn.Module]) -> Workload:
    """Stages of blocks, each twice as wide as the last on images half as large."""
    side, width, classes = draws.size(24, 96, 8), draws.size(8, 64, 8), draws.size(10, 1000)
    layers = [_conv(3, width, draws.choice([3, 5, 7]), 1 + (side > 40))]
    for _ in range(draws.randint(2, 4)):
        layers += [block(width) for _ in range(draws.randint(1, 3))]
        layers += [nn.MaxPool2d(2, ceil_mode=True), _conv(width, width := 2 * width, 1)]
    hidden = [draws.size(128, 3072, 64)] * draws.choice([0, 0, 1, 2])
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), mlp(width, *hidden, classes)]
    return models.classification_workload(
        nn.Sequential(*layers), draws.size(4, 48), (3, side, side), classes
    )


def _vgg(draws: _SizeRandom) -> Workload:
    return _staged_cnn(draws, lambda it: nn.Sequential(nn.Conv2d(it, it, 3, 1, 1), nn.ReLU(True)))


def _resnet(draws: _SizeRandom) -> Workload:
    def block(width: int) -> nn.Module:
        if not narrow:
            return _Branches(nn.Sequential(_conv(width, width, 3), _conv(width, width, 3)))
        inner = width // narrow
        three = _conv(width, inner, 1), _conv(inner, inner, 3), _conv(inner, width, 1)
        return _Branches(nn.Sequential(*three))

    narrow = draws.choice([0, 2, 4])
    return _staged_cnn(draws, block)


def _inception(draws: _SizeRandom) -> Workload:
    def block(width: int) -> nn.Module:
        part = width // 4
        wide = (nn.Sequential(_conv(width, part, 1), _conv(part, part, it)) for it in (3, 5))
        pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), _conv(width, part, 1))
        return _Branches(_conv(width, part, 1), *wide, pooled)

    return _staged_cnn(draws, block)


def _mobilenet(draws: _SizeRandom) -> Workload:
    def block(width: int) -> nn.Module:
        inner = width * growth
        three = _conv(width, inner, 1), _conv(inner, inner, 3, 1, inner), _conv(inner, width, 1)
        return _Branches(nn.Sequential(*three))

    growth = draws.choice([1, 2, 4])
    return _staged_cnn(draws, block)


def _mlp(draws: _SizeRandom) -> Workload:
    widths = [draws.size(192, 3072, 64) for _ in range(draws.randint(3, 9))]
    return models.classification_workload(
        mlp(*widths), draws.size(16, 512), (widths[0],), widths[-1]
    )


def _transformer(draws: _SizeRandom) -> Workload:
    words, length, width = draws.size(500, 16_000), draws.size(16, 128), draws.size(64, 384, 32)
    depth = draws.randint(1, 6)
    return models.transformer(draws.size(2, 16), words, length, width, width // 32, depth)


def _recurrent(draws: _SizeRandom) -> Workload:
    inputs, width, classes = draws.size(16, 256), draws.size(64, 768, 32), draws.size(10, 4000)
    cells = _LastStateGru(inputs, width, draws.randint(1, 3), batch_first=True)
    network = nn.Sequential(cells, nn.Linear(width, classes))
    return models.classification_workload(
        network, draws.size(8, 96), (draws.size(6, 28), inputs), classes
    )


def _recommender(draws: _SizeRandom) -> Workload:
    bottom, top = (tuple(draws.size(128, 1024, 64) for _ in range(2)) for _ in range(2))
    return models.dlrm(
        draws.size(64, 2048), tables=draws.randint(2, 10), rows=draws.size(2000, 50_000),
        width=draws.choice([16, 32, 64]), lookups=draws.size(1, 40), bottom=(13, *bottom), top=top,
    )  # fmt: skip


_FAMILIES = (_mlp, _vgg, _transformer, _resnet, _recommender, _inception, _recurrent, _mobilenet)


def family_of(number: int) -> str:
    return _FAMILIES[number % len(_FAMILIES)].__name__.lstrip("_")


def generate_model(number: int) -> Workload:
    return _FAMILIES[number % len(_FAMILIES)](_SizeRandom(number))
