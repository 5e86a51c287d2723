"""Putting the wrappers in place, and taking them out. No fault of theirs reaches the job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import json
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from . import loaders
from .cuda_clock import CudaClock
from .import_hook import PostImportHook
from .step_log import StepLog
from .tracer import StepTracer, TracedStep
from .wrappers import Function, TorchWrappers

_COLLECTIVES = """all_gather all_gather_into_tensor all_gather_object all_gather_single all_reduce
all_to_all all_to_all_single barrier broadcast broadcast_object_list gather gather_object
monitored_barrier recv reduce reduce_scatter reduce_scatter_single reduce_scatter_tensor scatter
send _broadcast_coalesced"""


class TorchHooks:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._undo = settings, contextlib.ExitStack()
        self._log: StepLog | None = None
        self._on, self._owner = True, 0
        self._tracer = StepTracer(self._finish, self._event)
        actions = {
            "torch": self._hook_torch,
            "torch._dynamo": self._hide_from_dynamo,
            "ppa.pytorch.loader": self._hook_ppa,
        }
        guarded = {name: functools.partial(self._safely, it) for name, it in actions.items()}
        self._undo.callback(PostImportHook(dict(guarded)).remove)

    def _safely(self, work: Function, *args: Any) -> Any:
        try:
            return work(*args) if self._on else None
        except Exception as error:
            self._on = False
            if os.path.isdir(self._settings["folder"]):  # else it has outlived the watch
                with contextlib.suppress(Exception):
                    print(
                        f"ppa: process {os.getpid()} goes on unwatched: {error!r}", file=sys.stderr
                    )
            return None

    def _event(self) -> Any:
        return self._safely(self._log.clock.event) if self._log and self._has_cuda() else None

    def _clock(self) -> CudaClock:
        assert self._log  # which is there before any wrapper is
        return self._log.clock

    def _finish(self, step: TracedStep) -> None:
        if self._log:
            self._safely(self._log.add, step)
        if self._owner != os.getpid():  # multiprocessing's forks end without `atexit`
            self._owner, ending = os.getpid(), sys.modules.get("multiprocessing.util")
            if ending:
                ending.Finalize(None, self._flush, exitpriority=0)

    def _flush(self) -> None:
        self._tracer.close()
        if self._log:
            self._safely(self._log.close)

    def _replace(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        original = getattr(owner, name, None)
        if original is not None:
            self._undo.callback(setattr, owner, name, vars(owner).get(name, original))
            setattr(owner, name, functools.wraps(original)(wrap(original)))

    def _hook_torch(self, torch: Any) -> None:
        def start_afresh() -> None:
            self._tracer.restart()
            self._log = StepLog(torch, self._settings)

        start_afresh()
        self._has_cuda = torch.cuda.is_initialized
        os.register_at_fork(after_in_child=start_afresh)
        self._wrappers = wrap = TorchWrappers(torch, self._tracer, self._clock, self._safely)
        data, updates = torch.utils.data.dataloader, sys.modules["torch.optim.optimizer"]
        self._replace(data.DataLoader, "__iter__", wrap.begin_pass(loaders.of_torch))
        self._replace(data._BaseDataLoaderIter, "__next__", wrap.fetch)
        self._replace(torch.nn.Module, "__call__", wrap.forward)
        self._replace(torch.autograd, "backward", wrap.backward)
        for name in _COLLECTIVES.split():
            self._replace(torch.distributed, name, wrap.collective)
        self._replace(getattr(torch.distributed, "Work", None), "wait", wrap.collective)
        self._replace(torch.cuda.Stream, "record_event", wrap.record_event)
        self._replace(torch.cuda.Stream, "wait_event", wrap.wait_event)  # `wait_stream` calls both
        self._undo.callback(updates.register_optimizer_step_pre_hook(wrap.before_update).remove)
        self._undo.callback(updates.register_optimizer_step_post_hook(wrap.after_update).remove)
        gc.callbacks.append(self._tracer.collecting)
        self._undo.callback(gc.callbacks.remove, self._tracer.collecting)
        atexit.register(self._flush)
        self._undo.callback(atexit.unregister, self._flush)

    def _hook_ppa(self, module: Any) -> None:
        self._replace(module.Loader, "__iter__", self._wrappers.begin_pass(loaders.of_ppa))

    def _hide_from_dynamo(self, dynamo: Any) -> None:
        """After a graph break, it would compile each of our frames as if it were the model's."""

        def skip(code: types.CodeType) -> None:
            dynamo.eval_frame.skip_code(code)
            for inner in code.co_consts:
                if isinstance(inner, types.CodeType):
                    skip(inner)

        ours = [it for name, it in list(sys.modules.items()) if name.startswith(f"{__package__}.")]
        for value in [it for module in ours for it in vars(module).values()]:
            if str(getattr(value, "__module__", "")).startswith(f"{__package__}."):
                for member in vars(value).values() if isinstance(value, type) else [value]:
                    function = getattr(member, "fget", member)
                    if isinstance(function, types.FunctionType):
                        skip(function.__code__)

    def remove(self) -> None:
        self._flush()
        self._on = False
        self._undo.close()


def install(settings: str) -> TorchHooks:
    return TorchHooks(json.loads(settings))
