"""The roofline model: a kernel's time from its FLOPs and bytes, allowing for a cache."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import PositiveFloat
from scipy.optimize import least_squares

from ppa.jobs.forecast.model_file import FrozenModel
from ppa.jobs.forecast.work import OperatorWork

_PRIOR_WEIGHT = 0.1
"""Of the prior on each parameter's logarithm, against one timing's. It settles what none shows."""
_MAX_LOG_CHANGE, _MAX_SHARPNESS = 9.0, 2.0
_ROBUST_FIT = {"loss": "soft_l1", "f_scale": 0.2, "ftol": 1e-4}


def _columns(works: Sequence[OperatorWork]) -> Any:
    rows = [(it.flops, it.bytes, it.fresh_bytes, it.table_bytes, it.lookups) for it in works]
    return np.array(rows, float).T


def _roofline_us(parameters: Sequence[float], columns: Any) -> Any:
    latency_us, flop_rate, cached_rate, rate, cache, fresh_rate, *row_us, sharpness = parameters
    flops, moved, fresh, table, lookups = columns
    missed = 1 - 1 / (1 + (np.maximum(moved, table) / cache) ** 2)
    memory_s = moved * ((1 - missed) / max(cached_rate, rate) + missed / rate)
    # A random row is in the cache as often as the cache has room for the table.
    rows_us = lookups * (row_us[0] + row_us[1] * (1 - cache / np.maximum(table, cache)))
    work_us = 1e6 * (np.hypot(flops / flop_rate, memory_s) + fresh / fresh_rate) + rows_us
    return (latency_us**sharpness + work_us**sharpness) ** (1 / sharpness)


def _first_guess(columns: Any, us: Any) -> list[float]:
    flop_rate, rate = (max(np.quantile(1e6 * it / us, 0.9), 1e6) for it in columns[:2])
    return [us.min(), 4 * flop_rate, 1.5 * rate, rate, 8e6, 4 * rate, 1e8 / rate, 1e8 / rate, 1.1]


class Roofline(FrozenModel):
    """A fitted latency, arithmetic rate and memory rates, which give a kernel's time."""

    latency_us: PositiveFloat
    flops_per_s: PositiveFloat
    cached_bytes_per_s: PositiveFloat
    bytes_per_s: PositiveFloat
    cache_bytes: PositiveFloat
    fresh_bytes_per_s: PositiveFloat
    """The rate at which new pages are faulted in."""
    lookup_us: PositiveFloat
    miss_us: PositiveFloat
    """What a look-up costs more if its row is not in the cache."""
    sharpness: PositiveFloat
    """At 1 the latency adds to the work. Above that it is more and more a floor under it."""

    def us(self, works: Sequence[OperatorWork]) -> Any:
        return _roofline_us(list(self.model_dump().values()), _columns(works))

    @classmethod
    def fit(
        cls, works: Sequence[OperatorWork], us: Any, prior: Self | None = None, extra_us: Any = 0
    ) -> Self:
        """Fit to timings, of which `extra_us` is the part that the work does not explain."""
        columns = _columns(works)
        start = np.log(list(prior.model_dump().values()) if prior else _first_guess(columns, us))
        low, high = start - _MAX_LOG_CHANGE, start + _MAX_LOG_CHANGE
        low[-1], high[-1] = -0.01, np.log(_MAX_SHARPNESS)

        def misfit(logs: Any) -> Any:
            errors = np.log((_roofline_us(np.exp(logs), columns) + extra_us) / us)
            return np.concatenate([errors, _PRIOR_WEIGHT * (logs - start)])

        found = least_squares(misfit, start.clip(low, high), bounds=(low, high), **_ROBUST_FIT)
        return cls(**dict(zip(cls.model_fields, np.exp(found.x).tolist(), strict=True)))
