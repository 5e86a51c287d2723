"""Captures a training step's operator calls on fake tensors, so that no arithmetic is done."""

import contextlib
import logging
import re
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from ppa.errors import InputError
from ppa.jobs import models
from ppa.jobs.forecast.call_spec import CallSpec
from ppa.jobs.forecast.operator_work import operator_work
from ppa.jobs.forecast.work import OperatorWork, TensorSpec, tensors_in
from ppa.pipeline import user_code

PHASES = ("forward", "backward", "optimizer")
_FILLS = re.compile("(zeros|ones|full|scalar_tensor|arange|(select|slice)_backward)(_like)?")
_FREE = ("empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense", "unsafe_split", "resize")
_REASONS: dict[type[Exception], str] = {
    fake_tensor.DataDependentOutputException: "its result depends on a tensor's values",
    fake_tensor.DynamicOutputShapeException: "its output's shape depends on a tensor's values",
    fake_tensor.UnsupportedOperatorException: "it has no fake implementation to give its shapes",
}
_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(Path(models.__file__).parent))


@dataclass
class OperatorCall:
    """One call of an operator in a training step: a node of the step's graph."""

    operator: str
    phase: str
    work: OperatorWork
    producers: tuple[int, ...]
    """The positions of the calls that made its inputs."""
    spec: CallSpec | None = None
    kept_bytes: int = 0
    """Of its outputs that are kept for the backward pass."""
    gradient_bytes: int = 0
    """Of the weights whose gradients are ready once it has run."""

    @property
    def key(self) -> str:
        """Its name among a device profile's timings. Empty for work that is no call of torch's."""
        return self.spec.key if self.spec else ""


def _with_tensor_specs(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return TensorSpec(tuple(value.shape), value.element_size(), value.stride())
    return [_with_tensor_specs(it) for it in value] if isinstance(value, list | tuple) else value


def _storages(value: Any) -> Iterator[tuple[StorageWeakRef, int]]:
    for it in tree_leaves(value):
        if isinstance(it, torch.Tensor) and it.layout == torch.strided:
            storage = it.untyped_storage()
            yield StorageWeakRef(storage), storage.nbytes()  # type: ignore[no-untyped-call]


def _work_of_call(func: Any, args: Any, kwargs: Any, out: Any) -> OperatorWork | None:
    """The work of a dispatched call, or None if it touches no data."""
    name, made = func.overloadpacket.__name__, list(tensors_in(_with_tensor_specs([out])))
    if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "prim":
        return None
    if func.namespace == "aten" and (work := operator_work(name, _with_tensor_specs(args))):
        return work
    if name.removeprefix("new_").startswith(_FREE) or not any(it.elements for it in made):
        return None
    if _FILLS.fullmatch(name.removeprefix("new_")):
        return OperatorWork.of("fill_", "copy", 0, [], made)
    formula = flop_registry.get(func.overloadpacket)
    flops = formula(*args, **kwargs, out_val=out) if formula else 0
    return OperatorWork.of(name, "other", flops, tensors_in(_with_tensor_specs(args)), made)


class _OperatorRecorder(TorchDispatchMode):
    """A dispatch mode that records each call which does work, while `phase` is set."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[OperatorCall] = []
        self.phase: str | None = None
        self.failed_operator: str | None = None
        self._outputs: dict[StorageWeakRef, tuple[int, int]] = {}
        self._recent = deque[set[StorageWeakRef]](maxlen=2)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = f"{func.namespace}::{func.overloadpacket.__name__}"
        try:
            out = func(*args, **(kwargs or {}))
        except Exception:
            self.failed_operator = operator
            raise
        if self.phase and (work := _work_of_call(func, args, kwargs or {}, out)):
            if self.phase == "backward" and work.name == "add":
                work = work.in_place()  # as autograd sums gradients outside a dispatch mode
                func = torch.ops.aten.add_.Tensor if func is torch.ops.aten.add.Tensor else func
            producers = {self._outputs[it][0] for it, _ in _storages(args) if it in self._outputs}
            self._outputs |= {it: (len(self.calls), size) for it, size in _storages(out)}
            spec = CallSpec.of(func, args, kwargs or {}, self._is_cold)
            self._recent.append({it for it, _ in _storages((args, out))})
            self.calls.append(
                OperatorCall(operator, self.phase, work, tuple(sorted(producers)), spec)
            )
        return out

    def _is_cold(self, value: Any) -> bool:
        return not any(it in touched for it, _ in _storages(value) for touched in self._recent)

    def count_kept_activations(self) -> None:
        for storage, (producer, size) in self._outputs.items():
            self.calls[producer].kept_bytes += 0 if storage.expired() else size  # type: ignore[no-untyped-call]

    def count_gradient(self, weight: torch.Tensor) -> None:
        self.calls[-1].gradient_bytes += weight.nbytes


class _StepRunner(torch.nn.Module):
    """A wrapper whose `forward` runs a whole step, so that `functional_call` covers all of it."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, step: Callable[[], None]) -> None:
        modes = {module: module.training for module in self.network.modules()}
        try:
            self.network.train()
            step()
        finally:
            for module, mode in modes.items():
                module.training = mode


def _fake_like(it: torch.Tensor) -> torch.Tensor:
    made = torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device="cpu")
    return made.requires_grad_(it.requires_grad)


def _record_step(
    workload: models.Workload, recorder: _OperatorRecorder, optimizer: str, on_gpu: bool
) -> None:
    network, inputs, loss_of = workload
    runner = _StepRunner(network)
    named = [*runner.named_parameters(), *runner.named_buffers()]
    state = {name: _fake_like(it) for name, it in named}
    inputs = tree_map_only(torch.Tensor, _fake_like, inputs)
    if not (weights := [it for it in state.values() if it.requires_grad]):
        raise InputError("the model has no weights to train. Leave requires_grad on for some.")
    for weight in weights:
        weight.register_post_accumulate_grad_hook(recorder.count_gradient)  # type: ignore[no-untyped-call]
    updater = models.make_optimizer(optimizer, weights, foreach=on_gpu)

    def step() -> None:
        recorder.phase = "forward"
        loss = loss_of(network(*inputs))
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise InputError("loss(model(*inputs)) must be a scalar tensor. Take its mean.")
        recorder.count_kept_activations()
        recorder.phase = "backward"
        loss.backward(inputs=weights)  # type: ignore[no-untyped-call]
        for recorder.phase in (None, "optimizer"):  # the first update makes the optimiser's state
            updater.step()

    with recorder:
        torch.func.functional_call(runner, state, (step,))


def _capture_error(name: str, operator: str | None, error: BaseException) -> InputError:
    reason = next((it for kind, it in _REASONS.items() if isinstance(error, kind)), None)
    if reason is None:
        at = f" at {operator}" if operator else ""
        return InputError(f"{name} failed{at}. Fix this error:\n{user_code.user_traceback(error)}")
    own = [
        f" ({frame.filename}:{frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_LIBRARY_FOLDERS)
    ]
    return InputError(
        f"{name} can't be captured at {operator}{own[-1] if own else ''}: {reason}. "
        "Write that step with fixed shapes, or time the model with `ppa scale`."
    )


@contextlib.contextmanager
def _fake_tensor_logs_off() -> Iterator[None]:
    """torch logs a traceback for each error that it then raises."""
    logger = logging.getLogger(fake_tensor.__name__)
    logger.disabled, before = True, logger.disabled
    try:
        yield
    finally:
        logger.disabled = before


def capture_step(
    model: models.ModelReference, batch_size: int, optimizer: str = "sgd", on_gpu: bool = False
) -> list[OperatorCall]:
    """One step's operator calls, in order. A model that exists already is left as it was."""
    name, function = user_code.callable_name(model), models.workload_factory(model)
    recorder, fake = _OperatorRecorder(), fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    with torch.random.fork_rng([]), contextlib.redirect_stdout(sys.stderr), _fake_tensor_logs_off():
        try:
            try:
                with fake:
                    workload = models.make_workload(function, batch_size)
            except Exception:  # some initialisers need values
                workload = models.make_workload(function, batch_size)
            with fake, torch.enable_grad():
                _record_step(workload, recorder, optimizer, on_gpu)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise _capture_error(name, recorder.failed_operator, error) from error
    return recorder.calls
