"""The ops that decode audio, and make and mask spectrograms."""

import functools
import math
from typing import Annotated, Any

import numpy as np
import scipy  # which loads its parts on first use
from numpy.typing import NDArray
from pydantic import Field

from ppa.errors import SpecError
from ppa.native import kernel
from ppa.ops.decoders.audio_files import Floats, decode_waveform
from ppa.pipeline.definitions import Count, number_between
from ppa.pipeline.fields import Audio, Bytes, FieldType, Spectrogram
from ppa.pipeline.kinds import Draws, Map

Rate = Annotated[
    int, number_between(1000, 768_000), Field(description="samples a second, such as 16000")
]
Milliseconds = Annotated[float, number_between(1, 1000), Field(description="from 1 to 1000")]
MAX_MASKS = 16
_BLOCK_VALUES = 2**22
"""Transformed at once. Overlapping windows are many times the size of their waveform."""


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
    """Each frame's power in each band.

    It is no matrix product, whose bits and threads would depend on the BLAS library.
    """
    for frame in range(len(spectra)):
        for band in range(len(weights)):
            total = np.float32(0)
            for k in range(spans[band, 0], spans[band, 1]):
                total += weights[band, k] * (
                    spectra[frame, k].real ** 2 + spectra[frame, k].imag ** 2
                )
            out[frame, band] = total + np.float32(1e-6)


class DecodeAudio(Map):
    """Decodes an audio file to a float32 waveform: the channels' mean, resampled to `rate`."""

    key = "decode_audio"
    work = "decode"
    accepts = (Bytes,)
    endings = (".flac", ".mp3", ".wav", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".aifc")

    rate: Rate = 16_000
    max_seconds: Annotated[float, number_between(0, closed=False)] = 7200.0
    """A longer recording is refused."""
    salvage: Annotated[bool, Field(strict=True)] = False
    """Whether to keep what is left of a file that is cut short or damaged, and not refuse it."""

    def output(self, value: FieldType) -> FieldType:
        return Audio((None,), rate=self.rate)

    def apply(self, data: bytes | memoryview, draws: Draws) -> Floats:
        return decode_waveform(self, bytes(data))


class LogMel(Map):
    """Computes a log-mel spectrogram: ln(mel power + 10⁻⁶), frames × bins.

    It uses Hann windows, no padding, and HTK's mel scale.
    """

    key = "log_mel"
    accepts = (Audio,)

    rate: Rate = 16_000
    bins: Annotated[Count, number_between(1, 1024)] = 80
    window_ms: Milliseconds = 20.0
    hop_ms: Milliseconds = 10.0

    def output(self, value: Audio) -> FieldType:
        if value.rate not in (None, self.rate):
            raise SpecError(
                f"{self.name} expects {self.rate} samples a second, but gets {value.rate}. "
                f"Give it rate: {value.rate}."
            )
        return Spectrogram((None, self.bins))

    def _width_and_hop(self) -> tuple[int, int]:
        return round(self.rate * self.window_ms / 1000), round(self.rate * self.hop_ms / 1000)

    def frames(self, samples: int) -> int:
        """How many frames it makes of a waveform of this length."""
        width, hop = self._width_and_hop()
        return 1 + max(samples - width, 0) // hop

    def apply(self, wave: Floats, draws: Draws) -> Floats:
        width, hop = self._width_and_hop()
        size = 1 << (width - 1).bit_length()
        if len(wave) < width:
            wave = np.pad(wave, (0, width - len(wave)))
        frames = np.lib.stride_tricks.sliding_window_view(wave, width)[::hop]
        hann = np.hanning(width + 1)[:-1].astype(np.float32)
        power, step = np.empty((len(frames), self.bins), np.float32), _BLOCK_VALUES // size
        filters = _mel_filters(self.rate, size, self.bins)
        for first in range(0, len(frames), step):
            spectra = scipy.fft.rfft(frames[first : first + step] * hann, size)
            _mel_power(spectra, *filters, power[first : first + step])
        return np.log(power, out=power)


class _SpectrogramMask(Map):
    """The base of the ops that set random runs of a spectrogram to 0, as SpecAugment does."""

    work = "augment"
    accepts = (Spectrogram,)
    draws = 2 * MAX_MASKS

    width: Count
    """The widest mask. Each has a uniformly random width from 0 to this, and place."""
    count: Annotated[int, number_between(1, MAX_MASKS)] = 1

    def apply(self, spectrogram: Floats, draws: Draws) -> Floats:
        masked = spectrogram.copy()
        along = masked if isinstance(self, TimeMask) else masked.T
        for for_width, for_place in draws.reshape(-1, 2)[: self.count].tolist():
            width = int(for_width * (min(self.width, len(along)) + 1))
            first = int(for_place * (len(along) - width + 1))
            along[first : first + width] = 0
        return masked


class TimeMask(_SpectrogramMask):
    """Sets runs of frames to 0."""

    key = "time_mask"


class FrequencyMask(_SpectrogramMask):
    """Sets runs of bins to 0."""

    key = "frequency_mask"
