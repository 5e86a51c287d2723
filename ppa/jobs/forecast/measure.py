"""Decides which of a step's operator calls to time here, and keeps their times in the profile."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ppa.errors import Error, os_error_text
from ppa.jobs.forecast.call_spec import CallSpec
from ppa.jobs.forecast.capture import OperatorCall
from ppa.jobs.forecast.kernels import local_device
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.kernels.kernel_model import group_by
from ppa.jobs.forecast.kernels.operator_timer import LEAST_PASSES, time_operators
from ppa.progress import Progress
from ppa.units import format_count

MEASURE_CHOICES = ("new", "all", "none")
_ANY_INDEX_WILL_DO = ("elementwise", "copy", "pool", "reduce")
_OTHER_KERNELS_ON_CUDA = ("batch_norm", "bernoulli", "_for_cpu", "mkldnn")
_TIMER_BYTES, _MOST_WAITING = 2**30, 0.15
_LEFT_OUT = "Calls that failed alone, or did not fit in the memory or in --budget, are predicted."
_RECALIBRATE = "To have operators timed here, run `ppa calibrate` with another --out."


def _can_time(call: OperatorCall, on_gpu: bool) -> bool:
    """Whether the call is safe on made-up values, and takes as long as it does in training."""
    if not (spec := call.spec) or (on_gpu and any(it in spec.key for it in _OTHER_KERNELS_ON_CUDA)):
        return False
    types = [it.dtype for it in spec.tensors]
    if spec.overload.namespace != "aten" or not all(isinstance(it, torch.dtype) for it in types):
        return False
    if all(it.is_floating_point for it in types):
        return True
    return call.work.kind in _ANY_INDEX_WILL_DO and not call.work.name.startswith("index")


def _affordable(
    groups: list[list[OperatorCall]], profile: DeviceProfile, budget_s: float, room_bytes: int
) -> list[CallSpec]:
    """Of groups of equal calls, those that fit in time and memory: the most repeated go first."""
    costs, left_us = profile.costs([it[0].work for it in groups]), 0.7e6 * budget_s / LEAST_PASSES
    chosen = {}
    for place in sorted(range(len(groups)), key=lambda it: (-len(groups[it]), costs[it].us)):
        call, us = groups[place][0], costs[place].us
        if spec := call.spec:
            size = call.work.made_bytes + sum(it.span * it.dtype.itemsize for it in spec.tensors)
            # Kernels may copy their tensors into another layout.
            if us <= left_us and _TIMER_BYTES + 3 * size < room_bytes:
                chosen[place], left_us = spec, left_us - us
    return [chosen[it] for it in sorted(chosen)]


def _obstacle(profile: DeviceProfile, device: torch.device) -> str | None:
    if profile.setting is None:
        return f"the profile does not say how its device was set up. {_RECALIBRATE}"
    if difference := local_device.setting_difference(profile.setting, device):
        return f"the profile is for {difference}. {_RECALIBRATE}"
    return "another program is using the GPU." if local_device.is_shared_gpu(device) else None


def measure_step(
    calls: Sequence[OperatorCall],
    profile: DeviceProfile,
    path: Path,
    *,
    again: bool,
    budget_s: float,
    progress: Progress,
) -> tuple[DeviceProfile, str | None]:
    """Time the calls that the profile lacks, or with `again` all, if its device is here.

    Returns the profile with their times, and a sentence on what was done.
    """
    known = {} if again else profile.measured_us
    new = (it for it in calls if it.key not in known and _can_time(it, profile.is_gpu))
    wanted = group_by(new, lambda it: it.key)
    if not wanted or (device := local_device.find_device(profile.name, profile.is_gpu)) is None:
        return profile, None
    if obstacle := _obstacle(profile, device):
        return profile, f"Nothing was timed now: {obstacle}"
    specs = _affordable([*wanted.values()], profile, budget_s, local_device.free_bytes(device))
    if not specs:
        return profile, f"Nothing was timed now. {_LEFT_OUT}"
    progress.begin(f"Timing {format_count(len(specs), 'operator call')} on {profile.name}")
    step_bytes = sum(it.kept_bytes + 3 * it.gradient_bytes for it in calls)
    waiting_share = local_device.watch_waiting_for_cores()
    timed = time_operators(specs, device, step_bytes, budget_s)
    if waiting_share() > _MOST_WAITING and not profile.is_gpu:
        return profile, "The new timings were dropped, since other work was taking the cores."
    if not timed:
        return profile, f"Nothing was timed now. {_LEFT_OUT}"
    count = format_count(len(timed), "new timing")
    try:
        profile.add_to_file(path, timed)
        note = f"{path} now has {count}."
    except (OSError, Error) as error:
        reason = os_error_text(error) if isinstance(error, OSError) else error
        note = f"{path} could not take the {count}: {reason}."
    if len(timed) < len(wanted):
        note += f" {_LEFT_OUT}"
    return profile.model_copy(update={"measured_us": profile.measured_us | timed}), note
