"""Times a step's distinct operator calls on this machine, one at a time, on random values.

A pass makes each call once, in the step's order, so that its code is as cold as in training.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ppa.jobs.forecast.call_spec import CallSpec, TensorLayout
from ppa.jobs.forecast.kernels.heap import resident_heap

LEAST_PASSES = 4
"""The first is not counted, since in it kernels are chosen and compiled."""
_MOST_PASSES, _LEAST_S = 12, 1.0
_BLOCK_VALUES, _MOST_BLOCKS = 2**18, 128
_HEAD_START_CYCLES, _SHORTEST_US = 2_000_000, 0.5


class ArgumentPool:
    """Makes calls' arguments from rings of random values in [0, 1), as large as a step's tensors.

    A cold argument is a ring's next stretch, and a warm one is a new copy of that. What calls write
    in place has a ring of its own, so that no call is given values outside its domain.
    """

    def __init__(self, device: torch.device, step_bytes: float) -> None:
        draws, self._device = torch.Generator(device).manual_seed(0), device
        self._block = torch.rand(_BLOCK_VALUES, device=device, generator=draws, dtype=torch.float32)
        blocks = min(math.ceil(step_bytes / self._block.nbytes) or 1, _MOST_BLOCKS)
        self._rings, self._places = self._block.repeat(2, blocks), [0, 0]

    def refill(self) -> None:
        """Undo what calls have written in place."""
        self._rings[1].view(-1, _BLOCK_VALUES).copy_(self._block)

    def _tensor(self, layout: TensorLayout, is_cold: bool, is_written: bool) -> torch.Tensor:
        ring, start = self._rings[int(is_written)], self._places[is_written]
        if (count := layout.span) > len(ring) // 2:
            flat = self._block.to(layout.dtype).repeat(math.ceil(count / _BLOCK_VALUES))
        else:
            start = start if start + count <= len(ring) else 0
            self._places[is_written] = start + count + -count % 64  # aligned, as new tensors are
            flat = ring[start : start + count].to(layout.dtype, copy=not is_cold)
        return flat.as_strided(layout.shape, layout.strides)  # integers are 0, a valid index

    def _real(self, value: Any, *usage: bool) -> Any:
        if isinstance(value, TensorLayout):
            return self._tensor(value, *usage)
        if isinstance(value, list):
            return [self._real(it, *usage) for it in value]
        return self._device if isinstance(value, torch.device) else value

    def call(self, spec: CallSpec) -> Callable[[], object]:
        """The call, with its arguments made."""
        schema = spec.overload._schema.arguments
        written = {it.name for it in schema if it.alias_info and it.alias_info.is_write}
        named = {
            name: self._real(it, name in spec.cold, name in written)
            for name, it in spec.arguments.items()
        }
        if spec.overload is torch.ops.aten.max_pool2d_with_indices_backward.default:
            forward = list(named.values())[1:-1]
            named["indices"] = torch.ops.aten.max_pool2d_with_indices(*forward)[1]
        listed = [named.pop(it.name) for it in schema if it.name in named and not it.kwarg_only]
        return lambda: spec.overload(*listed, **named)


def _call_us(call: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        started = time.perf_counter()
        call()
        return 1e6 * (time.perf_counter() - started)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    # The GPU spins until all is queued, so that the events time the kernels and not their launch.
    torch.cuda._sleep(_HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(1000 * start.elapsed_time(end))


def time_operators(
    specs: Sequence[CallSpec], device: torch.device, step_bytes: float, budget_s: float
) -> dict[str, float]:
    """Each call's median microseconds, by its key. One that fails, or is not reached, has none."""
    found, started = {it.key: list[float]() for it in specs}, time.monotonic()
    on_gpu = device.type == "cuda"
    with (
        torch.cuda.device(device if on_gpu else -1),  # -1 selects none
        torch.random.fork_rng([device] if on_gpu else []),
        torch.autocast(device.type, enabled=False),
        resident_heap(device),
    ):
        pool = ArgumentPool(device, step_bytes)
        empty_us = statistics.median(_call_us(lambda: None, device) for _ in range(20))
        for number in range(_MOST_PASSES):
            if number >= LEAST_PASSES and time.monotonic() - started > _LEAST_S:
                break
            pool.refill()
            for spec in specs:
                # The first pass may take only its share, or no call would be timed twice.
                in_time = time.monotonic() - started < budget_s / (1 if number else 2)
                if in_time and len(found[spec.key]) == number:
                    with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError):
                        found[spec.key].append(_call_us(pool.call(spec), device) - empty_us)
    if on_gpu:
        del pool
        torch.cuda.empty_cache()
    timed = {key: us[1:] for key, us in found.items() if len(us) > 2}
    return {key: round(max(statistics.median(us), _SHORTEST_US), 1) for key, us in timed.items()}
