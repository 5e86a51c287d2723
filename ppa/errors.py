"""Every error that ppa raises on purpose. A message names the cause, then the remedy."""

import difflib
import importlib
import os
import re
import shlex
import sys
from collections.abc import Iterable
from typing import Any

from ppa.wording import spell, translate


class Error(Exception):
    """The base of every error that ppa raises on purpose. By itself, it says that work failed."""

    exit_status = 1

    def __str__(self) -> str:
        return translate(super().__str__())


class InputError(Error):
    """An argument, a path or a file is not what it has to be."""

    exit_status = 2


class SpecError(InputError):
    """A pipeline's definition is not valid."""

    def __init__(self, message: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.path = path
        """The keys and list positions that lead to the fault, from which a line is found."""


class StoreError(InputError):
    """A folder is not a whole store, or not one of this pipeline."""


class UnsplittableItemError(InputError):
    """An item of a torch dataset uses its transform differently from the items that were tried."""


class UncountedError(InputError, TypeError):
    """A length was needed, but online filters or expansions, or the sampler, leave it open.

    As a `TypeError`, it lets `list` and tqdm do without.
    """


class ReadError(Error):
    """Reading from a disk or object store failed, or gave damaged data.

    Unlike a `SampleError`, this says nothing about the sample.
    """


class BadValueError(Error):
    """An op can't work on its input. The engine adds the sample and the stage."""

    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(reason)
        self.traceback = traceback
        """Through the user's own code, if the fault arose there."""

    def __str__(self) -> str:
        """The reason as it was written, since a worker can't tell who will read it."""
        return str(self.args[0])


class SampleError(Error):
    """A stage can't work on one sample."""

    def __init__(
        self,
        sample: str,
        stage: str,
        reason: str,
        remedy: str = "Fix or remove it.",
        traceback: str = "",
    ) -> None:
        super().__init__(sample, stage, reason, remedy, traceback)
        self.sample, self.stage, self.reason = sample, stage, reason
        self.remedy, self.traceback = remedy, traceback

    def __str__(self) -> str:
        said = translate(f"{self.sample}: {self.stage} failed: {self.reason}. {self.remedy}")
        return f"{said}\n{self.traceback}".rstrip()


def install_command(name: str) -> str:
    """The pip command for an extra. It lists the packages, since ppa may come from no index."""
    from importlib import metadata  # which is slow to load

    listed = (it.partition(";") for it in metadata.requires("ppa") or ())
    wanted = [it.strip() for it, _, when in listed if re.search(rf"['\"]{name}['\"]", when)]
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])


def import_extra(module: str, name: str) -> Any:
    """Import a module that the extra of this name installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        cause = f"this needs {error.name}, from ppa's {name} extra"
        raise InputError(f"{cause}. Install it with: {install_command(name)}") from None


def os_error_text(error: OSError) -> str:
    """The system's own words for an error, which Arrow buries in a longer message."""
    return os.strerror(error.errno) if error.errno else str(error)


def unknown_name_text(what: str, name: object, valid: Iterable[str]) -> str:
    """Say that `name` is not among `valid`, and which of them was probably meant."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(names)}."
    return f'{spell(what)} "{name}" is not known. {hint}'


def require_int(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, or refuse it by `name`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        wanted = f"a whole number of at least {least}"
        raise InputError(f"{spell(name)} must be {wanted}, not {value!r}.")
    return int(value.__index__())
