"""Fitted models as JSON files. They hold numbers and names, so reading one runs nothing."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic
import torch

from ppa.errors import Error, InputError, os_error_text
from ppa.storage import durable

JsonWeights = dict[str, list[Any]]
_DAMAGED = (ValueError, LookupError, TypeError, RuntimeError)
_UNWRITABLE = "{} can't be written: {}. Name another -o."


class FrozenModel(pydantic.BaseModel):
    """A pydantic model that can't be changed, and whose numbers are finite."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)


def weights_to_json(network: torch.nn.Module) -> JsonWeights:
    """A network's weights as lists, to five decimals, which keeps the file small."""
    state = network.state_dict().items()
    return {name: it.double().round(decimals=5).tolist() for name, it in state}


def weights_from_json(weights: JsonWeights) -> dict[str, torch.Tensor]:
    tensors = {name: torch.tensor(it, dtype=torch.float32) for name, it in weights.items()}
    if not all(it.isfinite().all() for it in tensors.values()):
        raise ValueError("a weight is not a number")
    return tensors


def _to_json(data: dict[str, Any]) -> str:
    return json.dumps(data, separators=(",", ":")) + "\n"


@contextlib.contextmanager
def _folder_lock(path: Path) -> Iterator[None]:
    """Lock the file's folder, where that can be done: unlike the file, it is never replaced."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield


class ModelFile(FrozenModel):
    """The base of fitted models that are saved as a JSON file with a format name and version."""

    NAME: ClassVar[str]
    VERSION: ClassVar[int]
    MADE_BY: ClassVar[str]

    @classmethod
    def _read_json(cls, path: Path) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(path.read_bytes())
        if data["format"] != f"ppa {cls.NAME}":
            raise ValueError(cls.NAME)
        return data

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if (data := cls._read_json(path))["version"] > cls.VERSION:
                raise InputError(
                    f"{path} is a {cls.NAME} of format {data['version']}, and this release reads "
                    f"up to {cls.VERSION}. Upgrade ppa."
                )
            return cls.model_validate(data)
        except OSError as error:
            fault = f"can't be read as a {cls.NAME}: {os_error_text(error)}"
        except _DAMAGED:
            fault = f"is damaged, or is not a {cls.NAME}"
        raise InputError(f"{path} {fault}. Make one with `ppa {cls.MADE_BY}`.")

    @classmethod
    def check_writable(cls, path: Path) -> None:
        """Refuse, before any work is done, a path that can't or mustn't be written."""
        try:
            if path.exists():
                cls._read_json(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            (probe := path.with_name(durable.partial_name(".ppa"))).touch()
            probe.unlink()
        except OSError as error:
            raise InputError(_UNWRITABLE.format(path, os_error_text(error))) from None
        except _DAMAGED:
            raise InputError(f"{path} is not a {cls.NAME}, so it stays. Name another -o.") from None

    def write(self, path: Path) -> None:
        data = {"format": f"ppa {self.NAME}", "version": self.VERSION, **self.model_dump()}
        try:
            with _folder_lock(path), durable.atomic_output(path) as partial:
                partial.write_text(_to_json(data))
        except OSError as error:
            raise Error(_UNWRITABLE.format(path, os_error_text(error))) from None

    @classmethod
    @contextlib.contextmanager
    def editing(cls, path: Path) -> Iterator[dict[str, Any]]:
        """Give the file's JSON to change, then replace the file. Its mode and links to it stay."""
        with _folder_lock(path := path.resolve()):
            if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
                raise Error("it is read-only, or gone")
            try:
                data = cls._read_json(path)
            except _DAMAGED:
                raise Error(f"it is no longer a {cls.NAME}") from None
            yield data
            with durable.atomic_output(path) as partial:
                partial.write_text(_to_json(data))
                shutil.copymode(path, partial)
                with contextlib.suppress(PermissionError):
                    os.chown(partial, path.stat().st_uid, path.stat().st_gid)
