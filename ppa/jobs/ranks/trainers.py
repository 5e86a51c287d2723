"""Timed training steps on a rank, with two ways to keep the ranks' weights the same."""

import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ppa.jobs.models import Workload, make_optimizer


class StepTiming(NamedTuple):
    """A training step's time and its parts. Compute is the forward and the backward pass."""

    step_ms: float
    compute_ms: float
    backward_ms: float
    optimizer_ms: float

    @property
    def exposed_ms(self) -> float:
        """Communication, with the copies that it needs even on one rank."""
        return max(self.step_ms - self.compute_ms - self.optimizer_ms, 0)


def median_seconds(device: torch.device, work: Callable[[], object], times: int) -> float:
    """The median time of that many calls, each until the device has finished its work."""
    found = []
    for _ in range(times):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        found.append(time.perf_counter() - started)
    return statistics.median(found)


class RankTrainer:
    """Runs and times training steps on one rank. Subclasses synchronise a group's weights."""

    _warmup_steps = 1

    def __init__(self, workload: Workload, device: torch.device, group: Any = None) -> None:
        network, inputs, self._loss = workload
        self.network, self._device, self._group = network.to(device).train(), device, group
        self._inputs = tree_map_only(torch.Tensor, lambda it: it.to(device), inputs)
        self.weights = [it for it in self.network.parameters() if it.requires_grad]
        self._optimizer = make_optimizer("sgd", self.weights)
        self._forward: Callable[..., Any] = self.network
        self._marks: dict[str, Any] = {}
        self._join()

    def _join(self) -> None:
        """Start from rank 0's weights."""

    def _mark(self, name: str) -> None:
        if self._device.type == "cuda":
            self._marks[name] = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._marks[name].record()
        else:
            self._marks[name] = time.perf_counter()

    def _ms_between(self, first: str, last: str) -> float:
        start, end = self._marks[first], self._marks[last]
        if self._device.type != "cuda":
            return 1000 * float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end))

    def _optimize(self, active: bool = True) -> None:
        self._mark("updating")
        if active:
            self._optimizer.step()
        self._mark("updated")

    def _update(self) -> None:
        self._optimize()

    def step(self) -> StepTiming:
        self._mark("start")
        self._optimizer.zero_grad()
        loss = self._loss(self._forward(*self._inputs))
        self._mark("backward")
        # Queued first, so that it runs before DDP's callback, which waits for the gradients.
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(lambda: self._mark("computed")))
        loss.backward()
        self._update()
        self._mark("end")
        spans = ("start end", "start computed", "backward computed", "updating updated")
        return StepTiming(*(self._ms_between(*span.split()) for span in spans))

    def steps_in(self, seconds: float, least: int, group: Any = None) -> int:
        """Warm up, and agree with the ranks of `group` how many steps would take that long."""
        step_ms = [self.step().step_ms for _ in range(self._warmup_steps)][-1]
        steps = torch.tensor(max(round(1000 * seconds / step_ms), least), device=self._device)
        dist.broadcast(steps, 0, group or self._group)
        return int(steps)


class AllReduceTrainer(RankTrainer):
    """Trains with DistributedDataParallel: all ranks get the mean gradient, and update."""

    _warmup_steps = 2  # DDP sorts its buckets in its second step

    def _join(self) -> None:
        # Buffers stay each rank's own, as with the other method. torch has renamed the option.
        options = inspect.signature(DistributedDataParallel).parameters
        name = "forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers"
        unshared: dict[str, Any] = {name: False}
        self._forward = DistributedDataParallel(self.network, process_group=self._group, **unshared)


class ParameterServerTrainer(RankTrainer):
    """Trains with rank 0 as a parameter server, which gets gradients and sends weights."""

    def _join(self) -> None:
        sizes = [it.numel() for it in self.weights]
        self._flat = self.weights[0].new_empty(sum(sizes), dtype=torch.float32)
        pieces = zip(self._flat.split(sizes), self.weights, strict=True)
        self._parts = [piece.view(weight.shape) for piece, weight in pieces]
        self._peers = range(1, dist.get_world_size(self._group))
        serves = dist.get_rank(self._group) == 0
        self._arriving = torch.empty_like(self._flat) if serves else None
        self._share_weights()

    @torch.no_grad()
    def _share_weights(self) -> None:
        if self._arriving is None:
            dist.recv(self._flat, 0, self._group)
            torch._foreach_copy_(self.weights, self._parts)
            return
        torch._foreach_copy_(self._parts, self.weights)
        for peer in self._peers:
            dist.send(self._flat, peer, self._group)

    @torch.no_grad()
    def _update(self) -> None:
        for part, weight in zip(self._parts, self.weights, strict=True):
            part.zero_() if weight.grad is None else part.copy_(weight.grad)
        if self._arriving is None:
            dist.send(self._flat, 0, self._group)
        else:
            for peer in self._peers:
                dist.recv(self._arriving, peer, self._group)
                self._flat += self._arriving
            self._flat /= len(self._peers) + 1
            for part, weight in zip(self._parts, self.weights, strict=True):
                weight.grad = part.to(weight.dtype)
        self._optimize(self._arriving is not None)
        self._share_weights()


TRAINERS = {"allreduce": AllReduceTrainer, "p2p": ParameterServerTrainer}
