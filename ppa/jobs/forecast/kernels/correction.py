"""Small networks that learn the factor between a kernel's time and its roofline's.

Beyond the shapes seen they are asked about the nearest one, so there the roofline sets the trend.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pydantic
import torch

from ppa.jobs.forecast.model_file import (
    FrozenModel,
    JsonWeights,
    weights_from_json,
    weights_to_json,
)
from ppa.jobs.forecast.work import OperatorWork

ENSEMBLE_SIZE = 5
"""Each member leaves out one fold, on which it is tested."""
_TILES, _BATCH_SIZE = (16, 32, 64, 128), 256


def _features(works: Sequence[OperatorWork], most_flops: float) -> Any:
    sizes = np.array([it.sizes for it in works])
    flops, moved = np.log([(it.flops, it.bytes) for it in works]).T[:, :, None]
    # More work than any seen is taken as the largest seen of the same proportions.
    excess = np.maximum(flops - np.log(most_flops), 0)
    tiled, shrunk = sizes[:, :3], np.log(sizes) - excess / sizes.shape[1]
    waste = [np.log(np.ceil(tiled / tile) * tile / tiled) for tile in _TILES]
    aligned = np.log2(np.minimum(tiled & -tiled, 32))
    others = np.log1p([(*it.variant, *it.traits, it.fresh_bytes > 0) for it in works])
    bytes_shrunk = moved - excess * (1 - 1 / sizes.shape[1])
    layout = np.log1p([it.layout for it in works])
    return np.hstack([shrunk, flops - excess, bytes_shrunk, others, aligned, *waste, layout])


class _MlpEnsemble(torch.nn.Module):
    """An ensemble of small MLPs, which run together as batched matrix products."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        draws, shapes = torch.Generator().manual_seed(0), (features, width, width, width, 1)
        self.weights, self.biases = torch.nn.ParameterList(), torch.nn.ParameterList()
        for inputs, outputs in itertools.pairwise(shapes):
            spread = (inputs**-0.5) * (outputs > 1)  # so that it starts at the roofline
            self.weights.append(
                torch.randn(ENSEMBLE_SIZE, inputs, outputs, generator=draws) * spread
            )
            self.biases.append(torch.zeros(ENSEMBLE_SIZE, 1, outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.expand(ENSEMBLE_SIZE, -1, -1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, torch.nn.functional.gelu(x) if depth else x, weight)
        return x[..., 0]


def _train(x: torch.Tensor, shares: torch.Tensor, folds: torch.Tensor) -> _MlpEnsemble:
    """`shares` has two rows: each timing's share that the roofline explains, and the drift's."""
    count, draws = len(x), torch.Generator().manual_seed(1)
    networks = _MlpEnsemble(x.shape[1], 64 if count > 2000 else 24)
    steps = int(np.clip(count * 0.8, 200, 6000))
    decay = min(800 / count, 1)  # few timings can't tell much from their noise
    optimizer = torch.optim.AdamW(networks.parameters(), weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    seen = folds != torch.arange(ENSEMBLE_SIZE)[:, None]
    for rows in torch.randint(count, (steps, min(_BATCH_SIZE, count)), generator=draws):
        errors = (networks(x[rows]).exp() * shares[0, rows] + shares[1, rows]).log()
        optimizer.zero_grad()
        ((errors.square() + 0.02**2).sqrt() * seen[:, rows]).mean().backward()
        optimizer.step()
        schedule.step()
    return networks


class RooflineCorrection(FrozenModel):
    """A learned factor on a roofline's time, for effects such as tiling and alignment."""

    most_flops: pydantic.PositiveFloat
    lowest: list[float]
    highest: list[float]
    """The range of each feature, to which it is clipped."""
    limits: tuple[float, float]
    """The range of the factor's logarithm."""
    weights: JsonWeights

    @functools.cached_property
    def _networks(self) -> _MlpEnsemble:
        networks = _MlpEnsemble(len(self.lowest), len(self.weights["biases.0"][0][0]))
        networks.load_state_dict(weights_from_json(self.weights))
        return networks

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        self._networks(self._normalize(np.array([self.lowest])))
        return self

    def _normalize(self, features: Any) -> torch.Tensor:
        low, high = np.array([self.lowest, self.highest])
        scaled = (features.clip(low, high) - (low + high) / 2) / np.maximum(high - low, 2)
        return torch.tensor(4 * scaled, dtype=torch.float32)

    def _log_factors(self, works: Sequence[OperatorWork]) -> Any:
        with torch.no_grad():
            features = _features(works, self.most_flops)[:, : len(self.lowest)]
            found = self._networks(self._normalize(features))
        return found.double().numpy().clip(*self.limits)

    def factors(self, works: Sequence[OperatorWork]) -> Any:
        return np.exp(self._log_factors(works).mean(0))

    @classmethod
    def fit(cls, works: Sequence[OperatorWork], shares: Any, folds: Any) -> tuple[Self, Any]:
        """The correction, and each timing's factor from the member that did not see it."""
        features = _features(works, most := max(it.flops for it in works))
        logs = np.log(np.maximum(1 - shares[1], 0.3) / shares[0])
        ranges: dict[str, Any] = {"most_flops": most, "limits": (logs.min(), logs.max())}
        ranges |= {"lowest": features.min(0).tolist(), "highest": features.max(0).tolist()}
        x = cls.model_construct(**ranges)._normalize(features)
        with torch.enable_grad():
            networks = _train(x, torch.tensor(shares).float(), torch.tensor(folds))
        fitted = cls(**ranges, weights=weights_to_json(networks))
        return fitted, np.exp(fitted._log_factors(works)[folds, np.arange(len(works))])
