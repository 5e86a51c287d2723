"""The audio ops."""

import functools
import math
from typing import Any

import numpy as np
import scipy  # which loads its parts on first use
from numpy.typing import NDArray

from ppa.native import kernel
from ppa.ops.recordings import Floats, decode_recording
from ppa.ops.table import Draws, implements
from ppa.spec import audio as spec

_BLOCK_VALUES = 2**22
"""Transformed at once. Overlapping windows are many times the size of their waveform."""


@implements(spec.DecodeAudio)
def decode_audio(stage: spec.DecodeAudio, data: bytes | memoryview, _: Draws) -> Floats:
    return decode_recording(stage, bytes(data))


@functools.cache
def _mel_filters(rate: int, size: int, bins: int) -> tuple[Floats, NDArray[np.int64]]:
    """Triangles, evenly spaced in mels up to half the rate, and the span on which each lies."""
    corners = 700 * np.expm1(np.linspace(0, math.log1p(rate / 2 / 700), bins + 2))
    hertz = np.fft.rfftfreq(size, 1 / rate)
    weights = np.stack([np.interp(hertz, corners[n : n + 3], (0, 1, 0)) for n in range(bins)])
    spans = np.searchsorted(hertz, np.stack([corners[:-2], corners[2:]], axis=1))
    return weights.astype(np.float32), spans


@kernel
def _mel_power(spectra: Any, weights: Floats, spans: NDArray[np.int64], out: Floats) -> None:
    """Not a matrix product, whose bits and threads would depend on the BLAS library."""
    for frame in range(len(spectra)):
        for band in range(len(weights)):
            total = np.float32(0)
            for k in range(spans[band, 0], spans[band, 1]):
                total += weights[band, k] * (
                    spectra[frame, k].real ** 2 + spectra[frame, k].imag ** 2
                )
            out[frame, band] = total + np.float32(1e-6)


@implements(spec.LogMel)
def log_mel(stage: spec.LogMel, wave: Floats, _: Draws) -> Floats:
    width, hop = (round(stage.rate * ms / 1000) for ms in (stage.window_ms, stage.hop_ms))
    size = 1 << (width - 1).bit_length()
    if len(wave) < width:
        wave = np.pad(wave, (0, width - len(wave)))
    frames = np.lib.stride_tricks.sliding_window_view(wave, width)[::hop]
    hann = np.hanning(width + 1)[:-1].astype(np.float32)
    power, step = np.empty((len(frames), stage.bins), np.float32), _BLOCK_VALUES // size
    for first in range(0, len(frames), step):
        spectra = scipy.fft.rfft(frames[first : first + step] * hann, size)
        _mel_power(
            spectra, *_mel_filters(stage.rate, size, stage.bins), power[first : first + step]
        )
    return np.log(power, out=power)


@implements(spec.TimeMask)
@implements(spec.FrequencyMask)
def mask(stage: spec.TimeMask | spec.FrequencyMask, spectrogram: Floats, draws: Draws) -> Floats:
    masked = spectrogram.copy()
    along = masked if isinstance(stage, spec.TimeMask) else masked.T
    for for_width, for_place in draws.reshape(-1, 2)[: stage.count].tolist():
        width = int(for_width * (min(stage.width, len(along)) + 1))
        first = int(for_place * (len(along) - width + 1))
        along[first : first + width] = 0
    return masked
