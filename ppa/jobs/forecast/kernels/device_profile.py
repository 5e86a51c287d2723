"""A device profile: what a forecast needs to know of a device, in a file that can travel."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import pydantic
from pydantic import NonNegativeFloat

from ppa.jobs.forecast.kernels.kernel_model import KernelModel, KernelModels
from ppa.jobs.forecast.model_file import FrozenModel, ModelFile
from ppa.jobs.forecast.work import OperatorWork

DEFAULT_PROFILE_FILE = "ppa-device.json"
_MATMUL_KINDS, _ROOFLINE_KINDS = ("linear", "bmm", "conv", "attention"), ("elementwise", "copy")


class HostOverheads(FrozenModel):
    host_us: dict[str, NonNegativeFloat]
    """For each operator that does work, by the kinds that `ppa trace` tells apart."""
    release_us_per_byte: NonNegativeFloat = 0
    """Of a new tensor. A CPU frees it between operators, and may hand its pages back."""
    launch_us: NonNegativeFloat = 0
    gap_us: NonNegativeFloat = 0
    assumed: bool = False


ASSUMED_OVERHEADS = HostOverheads(
    host_us={"between_operators": 10, "before_launches": 5, "launch": 5},
    launch_us=5, gap_us=1, assumed=True,
)  # fmt: skip


class KernelEstimate(NamedTuple):
    us: float
    estimator: str
    """`learned`, `roofline` or `cache`; or `fallback: ` and the roofline that stood in."""
    error: float | None
    extrapolated: bool

    @property
    def is_fallback(self) -> bool:
        return self.estimator.startswith("fallback")


class DeviceProfile(ModelFile):
    WHAT, VERSION, MADE_BY = "device profile", 1, "ppa calibrate"

    name: str
    is_gpu: bool
    threads: int | None
    """On a CPU that was timed by `ppa calibrate`."""
    sources: list[str]
    overheads: HostOverheads
    operators: KernelModels
    kinds: KernelModels

    @pydantic.model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if not self.kinds:
            raise ValueError("it has no models")
        return self

    def _model_for(self, work: OperatorWork) -> tuple[KernelModel, str]:
        if (own := self.operators.get(work.name)) and own.covers(work):
            return own, own.estimator
        if work.kind in _ROOFLINE_KINDS and work.kind in self.kinds:
            return self.kinds[work.kind], "roofline"
        # A convolution's own roofline may owe its rate to an algorithm for just one window.
        multiplies = work.kind in _MATMUL_KINDS or (work.kind == "other" and work.flops > 0)
        liked = _MATMUL_KINDS if multiplies else (work.kind, *_ROOFLINE_KINDS)
        kind = next(it for it in (*liked, *self.kinds) if it in self.kinds)
        return self.kinds[kind], f"fallback: {kind}"

    def costs(self, works: Sequence[OperatorWork]) -> list[KernelEstimate]:
        groups = defaultdict[tuple[str, str], list[OperatorWork]](list)
        for work in dict.fromkeys(works):
            groups[work.name, self._model_for(work)[1]].append(work)
        found: dict[OperatorWork, KernelEstimate] = {}
        for alike in groups.values():
            model, estimator = self._model_for(alike[0])
            for work, us in zip(alike, model.us(alike).tolist(), strict=True):
                found[work] = KernelEstimate(us, estimator, model.error, model.extrapolates(work))
        return [found[work] for work in works]
