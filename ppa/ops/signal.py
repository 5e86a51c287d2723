"""The ops on sampled signals."""

import io
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ppa.errors import BadValueError, SpecError, import_extra
from ppa.pipeline.definitions import Count, NonEmptyStr
from ppa.pipeline.fields import Bytes, FieldType, Signal, require_exact
from ppa.pipeline.kinds import Draws, FlatMap, Map

Channels = NDArray[np.float64]

MAX_VALUES = 2**30
"""Compressed datasets can be tiny, so larger ones are refused before they are read."""


def _require_length(signal: Channels, length: int, what: str) -> None:
    if signal.shape[1] < length:
        raise BadValueError(f"its {signal.shape[1]:,} values don't fill one {what} of {length:,}")


class DecodeHdf5(Map):
    """Reads an HDF5 file's one-dimensional datasets as float64 channels × samples."""

    key = "decode_hdf5"
    work = "decode"
    accepts = (Bytes,)
    endings = (".h5", ".hdf5", ".hdf")
    holds_gil = True

    datasets: tuple[NonEmptyStr, ...] = Field(
        min_length=1, description="a list such as [voltage, current]"
    )

    def output(self, value: FieldType) -> FieldType:
        return Signal((len(self.datasets), None))

    def apply(self, data: bytes | memoryview, draws: Draws) -> Channels:
        h5py = import_extra("h5py", "hdf5")
        try:
            with h5py.File(io.BytesIO(data)) as file:
                found = [file.get(name) for name in self.datasets]
                for name, dataset in zip(self.datasets, found, strict=True):
                    if not isinstance(dataset, h5py.Dataset):
                        raise BadValueError(f'it has no dataset "{name}", only {", ".join(file)}')
                    if dataset.is_virtual or dataset.external:  # which would be read as zeros
                        raise BadValueError(f'the values of "{name}" are kept in other files')
                    if dataset.dtype.kind not in "biuf":
                        raise BadValueError(f'"{name}" holds {dataset.dtype}, and not real numbers')
                shapes = [dataset.shape for dataset in found]
                if len(set(shapes)) > 1 or len(shapes[0]) != 1:
                    raise BadValueError(f"its datasets must be of one length and 1-D, not {shapes}")
                if len(found) * shapes[0][0] > MAX_VALUES:
                    raise BadValueError(f"it holds more than the limit of {MAX_VALUES:,} values")
                signal = np.empty((len(found), *shapes[0]))
                for channel, dataset in zip(signal, found, strict=True):
                    channel[:] = require_exact(dataset[()], signal.dtype)
                return signal
        except (OSError, ValueError, TypeError) as error:
            raise BadValueError(f"it is not HDF5 of numbers, or damaged ({error})") from None


class Windows(FlatMap):
    """Cuts a signal into windows, and makes a sample of each whole one."""

    key = "windows"
    accepts = (Signal,)

    length: Count
    hop: Count | None = Field(None, description="a whole number above zero")
    """By default, `length`."""

    def output(self, value: FieldType) -> FieldType:
        return Signal((value.shape[0], self.length))

    def expand(self, signal: Channels, draws: Draws) -> Iterator[Channels]:
        _require_length(signal, self.length, "window")
        firsts = range(0, signal.shape[1] - self.length + 1, self.hop or self.length)
        if len(firsts) * len(signal) * self.length > MAX_VALUES:
            raise BadValueError(
                f"its {len(firsts):,} windows hold more than the limit of {MAX_VALUES:,} values; "
                "a longer hop makes fewer"
            )
        for first in firsts:
            yield signal[:, first : first + self.length].copy()


class MainsFeatures(Map):
    """Sums up each period of voltage and current: real power, RMS current, and its running sum."""

    key = "mains_features"
    accepts = (Signal,)

    period: Count = 128

    def output(self, value: FieldType) -> FieldType:
        channels, length = value.shape
        if channels not in (None, 2):
            raise SpecError(
                f"{self.name} needs two channels, voltage and current, but gets {channels}."
            )
        return Signal((3, length and length // self.period))

    def apply(self, signal: Channels, draws: Draws) -> Channels:
        if len(signal) != 2:
            raise BadValueError(
                f"it needs two channels, voltage and current, but got {len(signal)}"
            )
        _require_length(signal, self.period, "period")
        periods = signal.shape[1] // self.period
        voltage, current = signal[:, : periods * self.period].reshape(2, periods, self.period)
        rms = np.sqrt((current * current).mean(axis=1))
        return np.stack([(voltage * current).mean(axis=1), rms, rms.cumsum()])
