"""Lets accelerate prepare a `Loader`, skip its first batches, and save and load its state."""

import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils import data

from ppa.errors import InputError
from ppa.pytorch.frameworks import prepared
from ppa.pytorch.frameworks.wrapping import Call, wrap
from ppa.pytorch.loader import Loader
from ppa.pytorch.samplers import START_AN_EPOCH


def patch(accelerator: ModuleType) -> None:
    wrap(accelerator.Accelerator, "prepare", _prepare)
    wrap(accelerator.Accelerator, "prepare_data_loader", _prepare_data_loader)
    wrap(accelerator, "save_accelerator_state", _save)
    wrap(accelerator, "load_accelerator_state", _load)
    home, name = sys.modules["accelerate.data_loader"], "skip_first_batches"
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


def _skip(call: Call, dataloader: Any, num_batches: int) -> Any:
    if isinstance(dataloader, prepared.SkippingLoader):
        dataloader, num_batches = dataloader._loader, dataloader._batches + num_batches
    if isinstance(dataloader, Loader):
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


def _load(call: Call, input_dir: str, dataloaders: list[Any], process_index: int) -> Any:
    """Each process takes its own state, or the first one's if their number has changed."""
    for number, loader in _numbered_loaders(dataloaders):
        files = [_state_file(input_dir, number, it) for it in (0, process_index)]
        if not (files := [file for file in files if file.exists()]):
            continue
        try:
            saved = json.loads((file := files[0]).read_text())
            if saved["processes"] == _processes():
                saved = json.loads((file := files[-1]).read_text())
            loader.load_state_dict(saved["state"])
        except (InputError, json.JSONDecodeError) as error:
            reason = str(error).removesuffix(f". {START_AN_EPOCH}")
            raise InputError(
                f"{file}: {reason}. Make the loader as it was, or prepare it after load_state to "
                "start its data anew."
            ) from None
    return call()
