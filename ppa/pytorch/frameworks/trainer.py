"""Lets Hugging Face's Trainer take a `Loader`, and keeps the loader's state in its checkpoints."""

import math
import weakref
from types import ModuleType
from typing import Any

from ppa.errors import InputError, UncountedError
from ppa.pytorch.frameworks import takeover
from ppa.pytorch.frameworks.prepared import PREPARED
from ppa.pytorch.frameworks.wrapping import Call, wrap
from ppa.pytorch.loader import Loader
from ppa.pytorch.samplers import START_AN_EPOCH

_KEY = "ppa.Loader"
"""Of the loader's state, among the callbacks' in `trainer_state.json`."""
_TRAINING: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""The loader that each Trainer is about to train on."""
_REMEDY = "set ignore_data_skip=True to start its data anew"


def patch(trainer: ModuleType) -> None:
    wrap(trainer.Trainer, "evaluation_loop", _prepare)
    wrap(trainer.Trainer, "set_initial_training_values", _prepare_to_train)
    wrap(trainer.Trainer, "_init_training_state", _restore)
    wrap(trainer.Trainer, "_prepare_for_training", _schedule)
    wrap(trainer.CallbackHandler, "on_step_end", _save)


def _prepare(call: Call, self: Any, dataloader: Any) -> Any:
    if isinstance(dataloader, Loader) and dataloader not in PREPARED:
        self.accelerator.prepare_data_loader(dataloader)
    return call()


def _prepare_to_train(call: Call, self: Any, dataloader: Any) -> Any:
    _TRAINING[self] = dataloader
    return _prepare(call, self, dataloader)


def _save(call: Call, self: Any, state: Any) -> Any:
    if isinstance(loader := self.train_dataloader, Loader):
        state.stateful_callbacks[_KEY] = {"step": state.global_step, "state": loader.state_dict()}
    return call()


def _restore(call: Call, self: Any, num_train_epochs: int) -> Any:
    """The epoch and batch to go on from. Trainer derives them from its step and today's sizes."""
    by_step = call()
    loader, saved = _TRAINING.get(self), self.state.stateful_callbacks.get(_KEY, {})
    if loader is None or self.args.ignore_data_skip:
        return by_step
    if saved.get("step") != self.state.global_step:
        if by_step[1] and isinstance(loader, Loader) and takeover.has_own_order(loader):
            raise takeover.cannot_skip(_REMEDY)
        return by_step
    if not isinstance(loader, Loader):
        if not (by_step[1] or takeover.is_within_epoch(saved["state"])):
            return by_step
        loader = _TRAINING[self] = takeover.loader_in_place_of(loader, saved["state"], _REMEDY)
        self.accelerator.prepare_data_loader(loader)
    try:
        loader.load_state_dict(saved["state"])
        epoch, batches = loader._progress.next.epoch + 1, 0
        if not loader._progress.next.is_at_end:
            epoch, batches = epoch - 1, loader._progress.counted_batches(loader._opened.epochs)
    except InputError as error:
        remedy = f"Make the loader as it was, or {_REMEDY}."
        raise InputError(str(error).replace(START_AN_EPOCH, remedy)) from None
    _recount_steps(self, loader, epoch, batches, num_train_epochs)
    return epoch, batches - batches % self.args.gradient_accumulation_steps


def _recount_steps(trainer: Any, loader: Loader, epoch: int, batches: int, epochs: int) -> None:
    """Move the last step to where the last epoch now ends, if the total batch size has changed."""
    state, accumulated = trainer.state, trainer.args.gradient_accumulation_steps
    try:
        in_an_epoch = math.ceil(len(loader) / accumulated)
    except UncountedError:
        return
    done = (epoch + 1) * in_an_epoch - math.ceil((len(loader) - batches) / accumulated)
    if trainer.args.max_steps <= 0:
        state.max_steps = state.global_step + max(state.max_steps - done, 0)
    elif state.global_step + max(epochs * in_an_epoch - done, 0) < state.max_steps:
        raise InputError(
            f"with this smaller total batch size, Trainer would end after {epochs} epochs, before "
            f"max_steps={state.max_steps}. Raise gradient_accumulation_steps to keep the total "
            "that the checkpoint had, or give num_train_epochs in place of max_steps."
        )


def _schedule(call: Call, self: Any, max_steps: int, train_dataloader: Any) -> Any:
    """The learning rate's schedule ends at that last step. The loader may have taken over."""
    if isinstance(loader := _TRAINING.pop(self, train_dataloader), Loader):
        return call(max_steps=self.state.max_steps, train_dataloader=loader)
    return call()
