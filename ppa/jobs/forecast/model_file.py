"""Fitted models as JSON files. They hold numbers and names, so reading one runs nothing."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic
import torch

from ppa.errors import Error, InputError, os_error_text
from ppa.storage import durable

JsonWeights = dict[str, list[Any]]


class FrozenModel(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)


def weights_to_json(network: torch.nn.Module) -> JsonWeights:
    """To five decimals, which keeps the file small."""
    state = network.state_dict().items()
    return {name: it.double().round(decimals=5).tolist() for name, it in state}


def weights_from_json(weights: JsonWeights) -> dict[str, torch.Tensor]:
    tensors = {name: torch.tensor(it, dtype=torch.float32) for name, it in weights.items()}
    if not all(it.isfinite().all() for it in tensors.values()):
        raise ValueError("a weight is not a number")
    return tensors


class ModelFile(FrozenModel):
    WHAT: ClassVar[str]
    VERSION: ClassVar[int]
    MADE_BY: ClassVar[str]

    @classmethod
    def _data(cls, path: Path) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(path.read_bytes())
        if data["format"] != f"ppa {cls.WHAT}":
            raise ValueError(cls.WHAT)
        return data

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if (data := cls._data(path))["version"] > cls.VERSION:
                raise InputError(
                    f"{path} is a {cls.WHAT} of format {data['version']}, and this release reads "
                    f"up to {cls.VERSION}. Upgrade ppa."
                )
            return cls.model_validate(data)
        except OSError as error:
            fault = f"can't be read as a {cls.WHAT}: {os_error_text(error)}"
        except (ValueError, LookupError, TypeError, RuntimeError):
            fault = f"is damaged, or is not a {cls.WHAT}"
        raise InputError(f"{path} {fault}. Make one with: {cls.MADE_BY}")

    @classmethod
    def claim(cls, path: Path) -> None:
        """Refuse, before any work is done, a place that can't or mustn't be written."""
        try:
            if path.exists():
                cls._data(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            (probe := path.with_name(durable.partial_name(".ppa"))).touch()
            probe.unlink()
        except OSError as error:
            reason = os_error_text(error)
            raise InputError(f"{path} can't be written: {reason}. Name another -o.") from None
        except (ValueError, LookupError, TypeError, RuntimeError):
            raise InputError(f"{path} is not a {cls.WHAT}, so it stays. Name another -o.") from None

    def write(self, path: Path) -> None:
        data = {"format": f"ppa {self.WHAT}", "version": self.VERSION, **self.model_dump()}
        try:
            with durable.atomic_output(path) as partial:
                partial.write_text(json.dumps(data, separators=(",", ":")) + "\n")
        except OSError as error:
            reason = os_error_text(error)
            raise Error(f"{path} can't be written: {reason}. Name another -o.") from None
