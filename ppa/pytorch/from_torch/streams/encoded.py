"""Lets a stream that opens image files give their bytes, so that decoding becomes a stage.

Stores' fingerprints hold the name of `EncodedStream` and of its fields.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ppa.errors import InputError
from ppa.pytorch.from_torch import deferred_decoding
from ppa.pytorch.from_torch.deferred_decoding import Decoder, Deferral, PendingImage
from ppa.pytorch.from_torch.streams.held_transform import UntransformedStream
from ppa.pytorch.from_torch.streams.steps import SampleStep, with_value
from ppa.sources.spool import to_record

_OPEN = deferred_decoding.DecodingStep(deferred_decoding.OPEN)
_TO_RGB = deferred_decoding.DecodingStep("convert", ("RGB",))


class StreamDecoding(NamedTuple):
    """How a stream decodes the image that it gives its transform."""

    decoder: Decoder
    needs_pixels: bool
    """It looks at sizes, or catches errors, so it has to decode each image as it is read."""

    def step(self, key: Any) -> SampleStep:
        first, *rest = self.decoder.steps
        is_rgb = first == _OPEN and bool(rest) and all(it == _TO_RGB for it in rest)
        return SampleStep(self.decoder, "decode_image", key, decodes_rgb=is_rgb)


def _encoded(
    stream: Any, items: Iterator[Any], key: Any, deferral: Deferral
) -> Iterator[tuple[Decoder | None, Any]]:
    """Each sample with its image's bytes, and their decoder. That is None if they can't be had."""
    names = (*deferred_decoding.OPENERS, *deferred_decoding.CONVERTERS)
    scope = getattr(type(stream).__iter__, "__globals__", {})
    with deferred_decoding.deferring(deferral, names, [scope]):
        for item in items:
            deferral.images.clear()
            if deferral.refused or type(image := item[key]) is not PendingImage:
                break
            source, steps = image.ppa_recipe()
            encoded = source if isinstance(source, bytes) else Path(source).read_bytes()
            yield Decoder(steps), with_value(item, key, encoded)
        else:
            if not deferral.refused:
                return
    yield None, None


def first_decoder(raw: UntransformedStream, items: Iterator[Any], deferral: Deferral) -> Any:
    """The `Decoder` of a pass's first samples, if they have one and no other image is left over."""
    with contextlib.suppress(Exception):
        found = list(itertools.islice(_encoded(raw.stream, items, raw.key, deferral), 16))
        for _, item in found:
            to_record({"sample": item})
        return found[0][0] if all(decoder == found[0][0] for decoder, _ in found) else None
    return None


@dataclass(frozen=True)
class EncodedStream(UntransformedStream):
    """A stream's samples with their images still encoded."""

    decoding: StreamDecoding

    def __iter__(self) -> Iterator[Any]:
        deferral = Deferral(None, decodes=self.decoding.needs_pixels)
        try:
            for decoder, item in _encoded(self.stream, super().__iter__(), self.key, deferral):
                if decoder != self.decoding.decoder:
                    break
                yield item
            else:
                return
        except Exception:
            if not deferral.refused:
                raise
        raise InputError(
            "the stream opens an image otherwise than those that were tried. Pass swap=False to "
            "from_torch, which leaves decoding to the stream."
        )
