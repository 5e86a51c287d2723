"""The ops on sampled signals."""

import io
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ppa.errors import BadValueError, extra
from ppa.ops.coerce import exactly
from ppa.ops.table import Draws, implements
from ppa.spec import signal as spec

Signal = NDArray[np.float64]

MAX_VALUES = 2**30
"""Compressed datasets can be tiny, so larger ones are refused before they are read."""


@implements(spec.DecodeHdf5)
def decode_hdf5(stage: spec.DecodeHdf5, data: bytes | memoryview, _: Draws) -> Signal:
    h5py = extra("h5py", "hdf5")
    try:
        with h5py.File(io.BytesIO(data)) as file:
            found = [file.get(name) for name in stage.datasets]
            for name, dataset in zip(stage.datasets, found, strict=True):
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
                channel[:] = exactly(dataset[()], signal.dtype)
            return signal
    except (OSError, ValueError, TypeError) as error:
        raise BadValueError(f"it is not HDF5 of numbers, or damaged ({error})") from None


def _require_length(signal: Signal, length: int, what: str) -> None:
    if signal.shape[1] < length:
        raise BadValueError(f"its {signal.shape[1]:,} values don't fill one {what} of {length:,}")


@implements(spec.Windows)
def windows(stage: spec.Windows, signal: Signal, _: Draws) -> Iterator[Signal]:
    _require_length(signal, stage.length, "window")
    firsts = range(0, signal.shape[1] - stage.length + 1, stage.hop or stage.length)
    if len(firsts) * len(signal) * stage.length > MAX_VALUES:
        raise BadValueError(
            f"its {len(firsts):,} windows hold more than the limit of {MAX_VALUES:,} values; "
            "a longer hop makes fewer"
        )
    for first in firsts:
        yield signal[:, first : first + stage.length].copy()


@implements(spec.MainsFeatures)
def mains_features(stage: spec.MainsFeatures, signal: Signal, _: Draws) -> Signal:
    if len(signal) != 2:
        raise BadValueError(f"it needs two channels, voltage and current, but got {len(signal)}")
    _require_length(signal, stage.period, "period")
    periods = signal.shape[1] // stage.period
    voltage, current = signal[:, : periods * stage.period].reshape(2, periods, stage.period)
    rms = np.sqrt((current * current).mean(axis=1))
    return np.stack([(voltage * current).mean(axis=1), rms, rms.cumsum()])
