"""The device profile: the file that `ppa calibrate` writes and `ppa forecast` reads."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat

from ppa.errors import Error, InputError
from ppa.flags import StrPath
from ppa.jobs.forecast.kernels.kernel_model import (
    KernelModel,
    KernelTiming,
    group_by,
    median_timings,
)
from ppa.jobs.forecast.model_file import FrozenModel, ModelFile
from ppa.jobs.forecast.operator_work import MATMUL_KINDS
from ppa.jobs.forecast.work import OperatorWork

DEFAULT_PROFILE_FILE = "ppa-device.json"
_ROOFLINE_KINDS = ("elementwise", "copy")


class HostOverheads(FrozenModel):
    """The time that the host spends around each kernel, and the device's delay in starting it."""

    host_us: dict[str, NonNegativeFloat]
    """For each operator that does work, by the kinds that `ppa trace` tells apart."""
    release_us_per_byte: NonNegativeFloat = 0
    """For each new tensor, in format 1, whose kernel times include chance page faults."""
    refault_us_per_byte: NonNegativeFloat = 0
    """For heap memory that a CPU hands back to the system, and then faults in again."""
    launch_us: NonNegativeFloat = 0
    gap_us: NonNegativeFloat = 0
    assumed: bool = False


_ASSUMED_HOST_US = {"between_operators": 10.0, "before_launches": 5.0, "launch": 5.0}
ASSUMED_OVERHEADS = HostOverheads(host_us=_ASSUMED_HOST_US, launch_us=5, gap_us=1, assumed=True)


class KernelEstimate(NamedTuple):
    """The predicted time of one operator call, and how far to trust it."""

    us: float
    estimator: str
    """`measured`, `learned`, `roofline`, `cache` or `allocator`; or `fallback: ` and a kind."""
    error: float | None
    extrapolated: bool

    @property
    def is_fallback(self) -> bool:
        return self.estimator.startswith("fallback")


class DeviceProfile(ModelFile):
    """A device's kernel-time models and host overheads, which can be used on any machine."""

    NAME, VERSION, MADE_BY = "device profile", 2, "calibrate"

    name: str
    is_gpu: bool
    threads: int | None
    """On a CPU that was timed by `ppa calibrate`."""
    sources: list[str]
    overheads: HostOverheads
    operators: dict[str, KernelModel]
    kinds: dict[str, KernelModel]
    setting: dict[str, str] | None = None
    """Of a device that `ppa calibrate` timed. Only timings in just this setting are added."""
    measured_us: dict[str, PositiveFloat] = pydantic.Field(default_factory=dict)
    """The times of the calls that `ppa forecast` has timed, by `CallSpec.key`."""

    @pydantic.model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if not self.kinds:
            raise ValueError("it has no models")
        return self

    @classmethod
    def find(cls, path: StrPath | None) -> Self:
        """Read the named profile, or else the one in this folder."""
        if path is None and not Path(DEFAULT_PROFILE_FILE).exists():
            fault = f"there is no device profile here ({DEFAULT_PROFILE_FILE})"
            raise InputError(f"{fault}. Make one with `ppa {cls.MADE_BY}`.")
        return cls.read(Path(path or DEFAULT_PROFILE_FILE))

    @classmethod
    def fit(cls, kernels: list[KernelTiming], calls: list[KernelTiming], **about: Any) -> Self:
        """Fit to timings of kernels alone, and of whole calls, which include the host's part.

        An operator with few timings leans on its kind's. Where both lists have an operator, the
        one with more shapes is kept.
        """
        operators, kinds = [], []
        # A micro-benchmark stalls on memory that is new to the process. A steady step has none.
        fit = functools.partial(KernelModel.fit, with_stalls=not about.get("setting"))
        for timings, with_call in ((median_timings(kernels), False), (median_timings(calls), True)):
            by_kind = {
                kind: fit(own, learn=False, with_call=with_call)
                for kind, own in group_by(timings, lambda it: it.work.kind).items()
            }
            kinds += list(by_kind.items())
            for name, own in group_by(timings, lambda it: it.work.model_name).items():
                prior = by_kind[own[0].work.kind].roofline
                operators.append((name, fit(own, prior, with_call=with_call)))
        for models in (operators, kinds):
            models.sort(key=lambda it: (it[0], it[1].timings))
        return cls(**about, operators=dict(operators), kinds=dict(kinds))

    def add_to_file(self, path: Path, measured_us: dict[str, float]) -> None:
        """Add timings to the file that this was read from, unless it is now another device's."""
        with self.editing(path) as data:
            if data.get("setting") != self.setting:
                raise Error("it has been replaced by that of another setting")
            data["measured_us"] = data.get("measured_us", {}) | measured_us

    def _model_for(self, work: OperatorWork) -> tuple[KernelModel, str]:
        own = self.operators.get(work.model_name) or self.operators.get(work.name)
        if own and own.covers(work):
            return own, own.estimator
        if work.kind in _ROOFLINE_KINDS and work.kind in self.kinds:
            return self.kinds[work.kind], "roofline"
        # A convolution's own roofline may owe its rate to an algorithm for just one window.
        multiplies = work.kind in MATMUL_KINDS or (work.kind == "other" and work.flops > 0)
        preferred = MATMUL_KINDS if multiplies else (work.kind, *_ROOFLINE_KINDS)
        kind = next(it for it in (*preferred, *self.kinds) if it in self.kinds)
        return self.kinds[kind], f"fallback: {kind}"

    def costs(self, works: Sequence[OperatorWork]) -> list[KernelEstimate]:
        """The predicted time of each call."""
        groups = group_by(dict.fromkeys(works), lambda it: (it.model_name, self._model_for(it)[1]))
        found: dict[OperatorWork, KernelEstimate] = {}
        for alike in groups.values():
            model, estimator = self._model_for(alike[0])
            for work, us in zip(alike, model.us(alike).tolist(), strict=True):
                found[work] = KernelEstimate(us, estimator, model.error, model.extrapolates(work))
        return [found[work] for work in works]
