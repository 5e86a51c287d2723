"""The audio ops."""

from typing import Annotated

from pydantic import Field

from ppa.errors import SpecError
from ppa.spec.fields import FieldType
from ppa.spec.registry import Count, Stage, within

Rate = Annotated[int, within(1000, 768_000), Field(description="samples a second, such as 16000")]
Milliseconds = Annotated[float, within(1, 1000), Field(description="from 1 to 1000")]
MAX_MASKS = 16


class DecodeAudio(Stage):
    """Encoded bytes to a float32 waveform: the channels' mean, resampled to `rate`."""

    key = "decode_audio"
    work = "decode"
    accepts = ("bytes",)
    endings = (".flac", ".mp3", ".wav", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".aifc")

    rate: Rate = 16_000
    max_seconds: Annotated[float, within(0, closed=False)] = 7200.0
    """A longer recording is refused."""
    salvage: Annotated[bool, Field(strict=True)] = False
    """Whether to keep what is left of a file that is cut short or damaged, and not refuse it."""

    def output(self, value: FieldType) -> FieldType:
        return FieldType("audio", (None,), rate=self.rate)


class LogMel(Stage):
    """ln(mel power + 10⁻⁶), frames × bins: Hann windows, no padding, HTK's mel scale."""

    key = "log_mel"
    accepts = ("audio",)

    rate: Rate = 16_000
    bins: Annotated[Count, within(1, 1024)] = 80
    window_ms: Milliseconds = 20.0
    hop_ms: Milliseconds = 10.0

    def output(self, value: FieldType) -> FieldType:
        if value.rate not in (None, self.rate):
            raise SpecError(
                f"{self.name} expects {self.rate} samples a second, but gets {value.rate}. "
                f"Give it rate: {value.rate}."
            )
        return FieldType("spectrogram", (None, self.bins))


class _Mask(Stage):
    work = "augment"
    accepts = ("spectrogram",)
    draws = 2 * MAX_MASKS

    width: Count
    """The widest mask. Each has a uniformly random width from 0 to this, and place."""
    count: Annotated[int, within(1, MAX_MASKS)] = 1


class TimeMask(_Mask):
    """Sets runs of frames to 0."""

    key = "time_mask"


class FrequencyMask(_Mask):
    """Sets runs of bins to 0."""

    key = "frequency_mask"
