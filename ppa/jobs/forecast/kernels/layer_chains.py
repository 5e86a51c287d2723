"""Random chains of layers: the micro-benchmarks that `ppa calibrate` times.

Chains run forward and backward as a network's layers do, so caches are as warm as in training.
"""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

LayerChain = Callable[[], torch.Tensor]
_RANDOM_VALUES, _MAX_BATCH_SIZE = 2**24 + 1, 128
_WINDOWS = [(1, 1)] * 14 + [(3, 3)] * 9 + [(2, 2), (5, 5), (5, 5), (7, 7), (1, 7), (7, 1), (1, 3)]
_FIRST_WINDOWS = [
    ((side, side), stride)
    for side, stride in ((3, 1), (3, 2), (3, 2), (4, 4), (5, 1), (7, 2), (11, 4))
]
"""With their strides, for a network's first layer."""
_ACTIVATIONS = [torch.relu_] * 6 + [torch.relu, torch.tanh, F.gelu, F.silu]
_ACTIVATIONS += [functools.partial(it, inplace=True) for it in (F.silu, F.relu6, F.hardswish)]


class LayerChainGenerator:
    """Generates short random layer chains, sized so that a forward pass takes about a given time.

    Each method draws one family of chain, or gives None if its draw can't fit in that time.
    """

    def __init__(self, device: torch.device, flops_per_s: float, bytes_per_s: float) -> None:
        self._device, self._flops_per_s, self._bytes_per_s = device, flops_per_s, bytes_per_s
        self._random, self._generator = random.Random(0), torch.Generator(device).manual_seed(0)
        self._pool = torch.randn(_RANDOM_VALUES, device=device, generator=self._generator)
        self.weights: list[torch.Tensor] = []
        self.inputs: list[torch.Tensor] = []

    def _size(self, least: float, most: float, multiple: int = 1) -> int:
        value = math.exp(self._random.uniform(math.log(least), math.log(most + 1)))
        if value > multiple and self._random.random() < 0.85:
            return multiple * round(value / multiple)
        return int(value)

    def _values(self, *shape: int) -> torch.Tensor:
        """Random values, copied from a pool, since drawing would take longer than kernels do."""
        pool, count = self._pool, math.prod(shape)
        some = pool[:count].clone() if count <= len(pool) else pool.repeat(count // len(pool) + 1)
        return some[:count].view(shape)

    def _input(self, *shape: int) -> torch.Tensor:
        self.inputs.append(self._values(*shape).requires_grad_())
        return self.inputs[-1]

    def _weight(self, *shape: int) -> torch.Tensor:
        self.weights.append(self._values(*shape).mul_(0.05).requires_grad_())
        return self.weights[-1]

    def _indices(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, device=self._device, generator=self._generator)

    def _samples(self, seconds: float, flops: int, values: int, most: int, fixed: int = 0) -> int:
        """How many samples of this cost fit beside `fixed` values, or 0 if that is not sensible."""
        seconds -= 4 * fixed / self._bytes_per_s
        count = int(seconds / (flops / self._flops_per_s + 4 * values / self._bytes_per_s))
        return count if 0 < count <= most else 0

    def _pooling(self, side: int) -> Callable[[Any], Any]:
        pool: Any = self._random.choice([F.max_pool2d, F.max_pool2d, F.avg_pool2d])
        shape = self._random.choice([(2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 1)])
        adaptive, kind = min(self._size(2, 7), side), self._random.random()
        if side < 3 or kind < 0.15:
            return lambda x: F.adaptive_avg_pool2d(x, adaptive if kind < 0.08 else 1)
        return (lambda x: pool(x, *shape)) if kind < 0.6 else lambda x: x

    def _convolution_shape(self) -> tuple[int, int, int, int, tuple[int, int], int]:
        """Its input and output channels, groups, input's side, window and stride."""
        choice, kind = self._random.choice, self._random.random()
        inputs, side = self._size(12, 2048, choice([2, 8, 8, 16, 32])), self._size(3, 120)
        stride, square = choice([1, 1, 1, 2]), choice([(3, 3), (3, 3), (5, 5), (7, 7)])
        outputs = self._size(max(inputs / 7, 12), min(inputs * 7, 2048), choice([2, 8, 8, 16, 32]))
        if kind < 0.1:
            first = choice([1, 3, 3, 3]), self._size(6, 128, 8), 1, self._size(28, 320)
            return *first, *choice(_FIRST_WINDOWS)
        if kind < 0.33:
            return inputs, inputs, inputs, side, square, stride
        if kind < 0.48:
            groups, each = self._size(2, 64), choice([4, 8, 8, 16, 16, 24, 32, 48, 56, 64])
            return groups * each, groups * each, groups, side, (3, 3), stride
        window = choice(_WINDOWS)
        return inputs, outputs, 1, side, window, 2 if window == (2, 2) else choice([1, 1, stride])

    def _gate(self, channels: int) -> Callable[[Any], Any]:
        """Squeeze and excitation, whose convolutions are of one pixel."""
        narrow = max(channels // self._random.choice([4, 4, 8, 24]), 4)
        first, second = (
            (self._weight(b, a, 1, 1), self._weight(b))
            for a, b in ((channels, narrow), (narrow, channels))
        )
        squash: Any = self._random.choice([torch.sigmoid, F.hardsigmoid])
        return lambda x: x * squash(F.conv2d(F.conv2d(x.mean((2, 3), True), *first), *second))

    def convolution(self, seconds: float) -> LayerChain | None:
        inputs, outputs, groups, side, window, stride = self._convolution_shape()
        is_padded = side < 14 or self._random.random() < 0.85
        padding = [(it - 1) // 2 * is_padded for it in window]
        after, each = (side + 2 * padding[0] - window[0]) // stride + 1, inputs // groups
        size = outputs * each * math.prod(window)
        values = 2 * inputs * side**2 + 4 * outputs * after**2
        # Kernels work on 16 channels at once, however few a group has.
        flops = 2 * size * after**2 * (max(16 // each, 1) if groups > 1 else 1)
        batch = self._samples(seconds, flops, values, _MAX_BATCH_SIZE, 4 * size)
        if not batch or size > 5e6:
            return None
        make = self._values if (first := inputs < 4) else self._input
        if self._random.random() < (0.3 if each == 1 < groups else 0.08):
            x = make(batch, side, side, inputs).permute(0, 3, 1, 2)
        else:
            x = make(batch, inputs, side, side)
        weight = self._weight(outputs, each, *window)
        normed = self._random.random() < 0.7 and x.is_contiguous()
        scale, shift = self._weight(outputs), self._weight(outputs)
        running, bias = self._values(2, outputs), None if normed else shift
        activation = self._random.choice(_ACTIVATIONS)
        is_gated = groups > 1 and self._random.random() < 0.3
        last = self._gate(outputs) if is_gated or not x.is_contiguous() else self._pooling(after)

        def chain() -> Any:
            y = F.conv2d(x if first else x + 1, weight, bias, stride, padding, 1, groups)
            if normed:
                y = F.batch_norm(y, running[0], running[1], scale, shift, training=True)
            return last(activation(y))

        return chain

    def dense(self, seconds: float) -> LayerChain | None:
        widths = [self._size(12, 8192, 16) for _ in range(2)] + [self._size(1, 8192, 16)]
        size = widths[1] * (widths[0] + widths[2])
        if not (rows := self._samples(seconds, 2 * size, 3 * sum(widths), 16_384, 2 * size)):
            return None
        x, labels = self._input(rows, widths[0]), self._indices(widths[2], rows)
        first, second = ((self._weight(b, a), self._weight(b)) for a, b in (widths[:2], widths[1:]))
        scale, shift = self._weight(widths[0]), self._weight(widths[0])
        activation: Any = self._random.choice([torch.relu, torch.relu_, F.gelu, torch.tanh])
        dropped = self._random.choice([0, 0, 0, 0.1, 0.5])

        def chain() -> torch.Tensor:
            y = F.linear(F.layer_norm(x, widths[:1], scale, shift), *first)
            return F.cross_entropy(F.linear(F.dropout(activation(y), dropped), *second), labels)

        return chain

    def matmul(self, seconds: float) -> LayerChain | None:
        """Batched products, as in attention by hand and in a recommender's interaction."""
        rows, width = self._size(4, 512, 16), self._size(8, 256, 16)
        batch = self._samples(seconds, 4 * rows**2 * width, 4 * rows * (rows + width), 8192)
        if not batch:
            return None
        a, b = self._input(batch, rows, width), self._input(batch, rows, width)
        picks = self._indices(rows, 2, rows**2 // 2)
        if rows < 48:
            return lambda: (a @ b.mT)[:, picks[0], picks[1]]
        return lambda: (a @ b.mT).softmax(-1) @ b

    def attention(self, seconds: float) -> LayerChain | None:
        length, heads = self._size(16, 2048, 16), self._size(1, 16)
        width = self._random.choice([16, 32, 64, 64, 128])
        values = heads * length * width
        if not (batch := self._samples(seconds, 6 * values * length, 8 * values, _MAX_BATCH_SIZE)):
            return None
        x = self._input(length, batch, 3, heads, width)

        def chain() -> torch.Tensor:
            three = x.permute(2, 1, 3, 0, 4).contiguous()
            y = F.scaled_dot_product_attention(three[0], three[1], three[2])
            return y.permute(2, 0, 1, 3).contiguous()

        return chain

    def lookup(self, seconds: float) -> LayerChain | None:
        rows, width = self._size(500, 2e6), self._random.choice([16, 32, 64, 128, 256, 512])
        single = self._random.random() < 0.3
        each, count = (1, 1) if single else (self._size(1, 80), self._size(1, 8))
        batch = self._samples(seconds / count, 0, 4 * each * width, 16_384, 3 * rows * width)
        if not batch:
            return None
        batch = self._size(math.ceil(batch / 30), batch)
        tables = [
            (self._indices(rows, batch, each), self._weight(rows, width)) for _ in range(count)
        ]
        if each == count == 1:
            return lambda: F.embedding(*tables[0])
        return lambda: torch.stack([F.embedding_bag(*it, mode="sum") for it in tables], 1)

    def elementwise(self, seconds: float) -> LayerChain | None:
        width = self._size(16, 65_536, 16)
        if not (rows := self._samples(seconds, 0, 10 * width, 16_384)):
            return None
        a, b, c = self._input(rows, width), self._input(rows, width), self._weight(width)
        chains: list[LayerChain] = [
            lambda: torch.cat([a + b, a * c], 1),
            lambda: (a * b).add_(a).sigmoid().mean(1),
            lambda: a.t().contiguous().sum(0),
            lambda: F.binary_cross_entropy_with_logits(a[0], b[0].detach()),
            lambda: F.group_norm((a - b).view(rows, 1, width), 1),
        ]
        return self._random.choice(chains)

    def draw(self, seconds: float) -> LayerChain | None:
        """Draw a chain of any family."""
        families = {self.convolution: 15, self.dense: 4, self.matmul: 1.2, self.attention: 1.2}
        families |= {self.lookup: 1.8, self.elementwise: 0.8}
        (family,) = self._random.choices(list(families), list(families.values()))
        return next(filter(None, (family(seconds) for _ in range(30))), None)
