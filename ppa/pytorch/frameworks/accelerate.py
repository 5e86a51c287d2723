"""Lets accelerate prepare a `Loader`, skip its first batches, and save and load its state."""

import inspect
import json
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils import data

from ppa.errors import InputError
from ppa.pytorch.frameworks import prepared, takeover
from ppa.pytorch.frameworks.wrapping import Call, wrap
from ppa.pytorch.loader import Loader
from ppa.pytorch.samplers import START_AN_EPOCH

_REMEDY = "prepare it after load_state to start its data anew"
_IN_ITS_PLACE = "_ppa_loader"
"""The attribute of a prepared DataLoader that holds the loader which has taken over from it."""
_WITHOUT_STATE: "weakref.WeakSet[Loader]" = weakref.WeakSet()
"""The loaders for which the last checkpoint that was loaded had no state."""


def patch(accelerator: ModuleType) -> None:
    wrap(accelerator.Accelerator, "prepare", _prepare)
    wrap(accelerator.Accelerator, "prepare_data_loader", _prepare_data_loader)
    wrap(accelerator, "save_accelerator_state", _save)
    wrap(accelerator, "load_accelerator_state", _load)
    home, name = sys.modules["accelerate.data_loader"], "skip_first_batches"
    for kind in (home.DataLoaderShard, home.DataLoaderDispatcher):
        wrap(kind, "__iter__", _iterate)
    original = getattr(home, name)
    wrap(home, name, _skip)
    for module in list(sys.modules.values()):  # scripts import it by name
        if inspect.getattr_static(module, name, None) is original:
            setattr(module, name, getattr(home, name))


def _stand_in(given: Any) -> Any:
    """For a `Loader`, a DataLoader that is never read, on which accelerate shows its settings."""
    if not isinstance(given, Loader):
        return given
    if (known := prepared.PREPARED.get(given)) is not None:
        return known  # which accelerate does not prepare twice
    return data.DataLoader(range(1), given.batch_size or 1)  # type: ignore[arg-type]


def _in_place_of(given: Any, made: Any) -> Any:
    if not isinstance(given, Loader):
        return made
    if not prepared.is_accelerates(made):
        raise InputError(
            f"accelerate wraps loaders in {type(made).__name__} here, and ppa.Loader can't stand "
            "in for that. Prepare a DataLoader of a ppa.Dataset."
        )
    made._is_accelerate_prepared = True
    prepared.follow(given, made)
    return given


def _prepare(call: Call, args: tuple[Any, ...]) -> Any:
    if not any(isinstance(it, Loader) for it in args):
        return call()
    made = call(args=tuple(map(_stand_in, args)))
    return tuple(map(_in_place_of, args, made)) if len(args) > 1 else _in_place_of(args[0], made)


def _prepare_data_loader(call: Call, data_loader: Any) -> Any:
    return _in_place_of(data_loader, call(data_loader=_stand_in(data_loader)))


def _iterate(call: Call, self: Any) -> Any:
    return iter(vars(self)[_IN_ITS_PLACE]) if _IN_ITS_PLACE in vars(self) else call()


def _skip(call: Call, dataloader: Any, num_batches: int) -> Any:
    if isinstance(dataloader, data.DataLoader):
        dataloader = vars(dataloader).get(_IN_ITS_PLACE, dataloader)
    if isinstance(dataloader, prepared.SkippingLoader):
        dataloader, num_batches = dataloader._loader, dataloader._batches + num_batches
    if isinstance(dataloader, Loader):
        if num_batches and dataloader in _WITHOUT_STATE and takeover.has_own_order(dataloader):
            raise takeover.cannot_skip("skip no batches, to start it anew")
        _WITHOUT_STATE.discard(dataloader)
        return prepared.SkippingLoader(dataloader, num_batches)
    return call()


def _numbered_loaders(dataloaders: list[Any]) -> Iterator[tuple[int, Loader]]:
    """The newest loader that stands in for each of an accelerator's DataLoaders, if any does."""
    newest = {id(dataloader): loader for loader, dataloader in prepared.PREPARED.items()}
    return ((n, newest[id(it)]) for n, it in enumerate(dataloaders) if id(it) in newest)


def _state_file(folder: str, number: int, process: int) -> Path:
    return Path(folder, f"ppa_loader_{number}_{process}.json")


def _processes() -> int:
    return int(sys.modules["accelerate.state"].PartialState().num_processes)


def _save(call: Call, output_dir: str, dataloaders: list[Any], process_index: int) -> Any:
    for number, loader in _numbered_loaders(dataloaders):
        saved = {"processes": _processes(), "state": loader.state_dict()}
        _state_file(output_dir, number, process_index).write_text(json.dumps(saved))
    return call()


def _take_over(dataloader: Any, state: dict[str, Any]) -> Loader:
    """The script holds the DataLoader, so from now on that gives a loader's batches."""
    loader = takeover.loader_in_place_of(dataloader, state, _REMEDY)
    prepared.follow(loader, dataloader)
    vars(dataloader).update({_IN_ITS_PLACE: loader, "set_epoch": loader.set_epoch})
    return loader


def _load(call: Call, input_dir: str, dataloaders: list[Any], process_index: int) -> Any:
    """Each process takes its own state, or the first one's if their number has changed."""
    loaders = dict(_numbered_loaders(dataloaders))
    for number, dataloader in enumerate(dataloaders):
        files, loader = (
            [_state_file(input_dir, number, it) for it in (0, process_index)],
            loaders.get(number),
        )
        files = [file for file in files if file.exists()]
        if loader is not None:
            (_WITHOUT_STATE.discard if files else _WITHOUT_STATE.add)(loader)
        if not files:
            continue
        try:
            saved = json.loads((file := files[0]).read_text())
            if saved["processes"] == _processes():
                saved = json.loads((file := files[-1]).read_text())
            if loader is None and takeover.is_within_epoch(saved["state"]):
                loader = _take_over(dataloader, saved["state"])
            if loader is not None:
                loader.load_state_dict(saved["state"])
        except (InputError, json.JSONDecodeError) as error:
            remedy = f"Make the loader as it was, or {_REMEDY}."
            reason = str(error).removesuffix(f". {START_AN_EPOCH}")
            said = reason if reason.endswith(f"{_REMEDY}.") else f"{reason}. {remedy}"
            raise InputError(f"{file}: {said}") from None
    return call()
