"""Installing and removing the wrappers on torch. No fault of theirs reaches the job."""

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
from .import_hook import PostImportHook
from .stack_sampler import StackSampler
from .step_log import StepLog
from .tracer import StepTracer, TracedStep
from .wrappers import Function, TorchWrappers

_COLLECTIVES = """all_gather all_gather_into_tensor all_gather_object all_gather_single all_reduce
all_to_all all_to_all_single barrier broadcast broadcast_object_list gather gather_object
monitored_barrier recv reduce reduce_scatter reduce_scatter_single reduce_scatter_tensor scatter
send _broadcast_coalesced"""


class TorchHooks:
    """Monkey-patches torch in one process to time its steps, once the job imports torch."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._undo = settings, contextlib.ExitStack()
        self._enabled, self._finalizing_pid = True, 0
        actions = {
            "torch": self._hook_torch,
            "torch._dynamo": self._hide_from_dynamo,
            "ppa.pytorch.loader": self._hook_ppa,
        }
        guarded = {name: functools.partial(self._safely, it) for name, it in actions.items()}
        self._undo.callback(PostImportHook(dict(guarded)).remove)

    def _safely(self, work: Function, *args: Any) -> Any:
        """Call `work`. At the first error, say so and turn the recording off."""
        try:
            return work(*args) if self._enabled else None
        except Exception as error:
            self._enabled = False
            if os.path.isdir(self._settings["folder"]):  # else it has outlived the watch
                with contextlib.suppress(Exception):
                    sys.stderr.write(f"ppa: process {os.getpid()} goes on unwatched: {error!r}\n")
            return None

    def _event(self) -> Any:
        return self._safely(self._log.clock.event) if self._has_cuda() else None

    def _finish(self, step: TracedStep) -> None:
        self._safely(self._log.add, step)
        if self._finalizing_pid != os.getpid():  # multiprocessing's forks end without `atexit`
            self._finalizing_pid, ending = os.getpid(), sys.modules.get("multiprocessing.util")
            if ending:
                ending.Finalize(None, self._flush, exitpriority=0)

    def _flush(self) -> None:
        self._tracer.close()
        self._safely(self._log.close)
        self._safely(self._sampler.close)

    def _replace(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        original = getattr(owner, name, None)
        if original is not None:
            self._undo.callback(setattr, owner, name, vars(owner).get(name, original))
            setattr(owner, name, functools.wraps(original)(wrap(original)))

    def _hook_torch(self, torch: Any) -> None:
        def start_afresh() -> None:
            self._tracer.restart()
            self._log: StepLog = StepLog(torch, self._settings, self._safely)
            self._sampler: StackSampler = StackSampler(torch, self._settings, self._safely)

        def sampled(original: Function) -> Function:
            return lambda fetcher, indices: self._sampler.fetch(original, fetcher, indices)

        self._tracer = StepTracer(self._finish, self._event)
        self._has_cuda = torch.cuda.is_initialized
        start_afresh()
        os.register_at_fork(after_in_child=start_afresh)
        wrap = TorchWrappers(torch, self._tracer, lambda: self._log, self._safely)
        self._wrappers = wrap
        data, updates = torch.utils.data.dataloader, sys.modules["torch.optim.optimizer"]
        self._replace(data.DataLoader, "__iter__", wrap.begin_pass(loaders.torch_info))
        self._replace(data._BaseDataLoaderIter, "__next__", wrap.fetch)
        for fetcher in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
            self._replace(getattr(torch.utils.data._utils.fetch, fetcher, None), "fetch", sampled)
        self._replace(torch.nn.Module, "__call__", wrap.forward)
        self._replace(torch.autograd, "backward", wrap.backward)
        for name in _COLLECTIVES.split():
            self._replace(torch.distributed, name, wrap.collective)
        self._replace(getattr(torch.distributed, "Work", None), "wait", wrap.collective)
        self._replace(torch.cuda.Stream, "record_event", wrap.record_event)
        self._replace(torch.cuda.Stream, "wait_event", wrap.wait_event)  # `wait_stream` calls both
        self._undo.callback(updates.register_optimizer_step_pre_hook(wrap.before_update).remove)
        self._undo.callback(updates.register_optimizer_step_post_hook(wrap.after_update).remove)
        gc.callbacks.append(self._tracer.on_gc)
        self._undo.callback(gc.callbacks.remove, self._tracer.on_gc)
        atexit.register(self._flush)
        self._undo.callback(atexit.unregister, self._flush)
        self._undo.callback(self._flush)

    def _hook_ppa(self, module: Any) -> None:
        self._replace(module.Loader, "__iter__", self._wrappers.begin_pass(loaders.ppa_info))

    def _hide_from_dynamo(self, dynamo: Any) -> None:
        """Make Dynamo skip our frames, or it would compile them after a graph break."""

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
        self._undo.close()
        self._enabled = False


def install(settings: str) -> TorchHooks:
    """Install the hooks. `settings` is the JSON in $PPA_WATCH."""
    return TorchHooks(json.loads(settings))
