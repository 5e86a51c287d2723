"""Measuring how much each codec would save at each split, and what it would cost."""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ppa.engine.stage_profile import StageTimer
from ppa.pipeline.lazy import leading_part
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split
from ppa.pipeline.strategy import NONE
from ppa.sources.listing import SourceListing
from ppa.store.codecs import Codec
from ppa.store.values import ByteArray, serialize_value

CodecCosts = dict[tuple[int, str], NDArray[np.float64]]
"""By offline stages and codec, per raw byte: bytes stored, µs to compress, µs to decompress."""

_FEWEST, _MOST = 2, 64
_GAUGE = "lz4"
"""The quickest codec, which is tried on more samples to correct the others' sizes."""


@dataclass
class _CodecTotals:
    """One codec's bytes and times at one split, summed over the values tried."""

    raw: int = 0
    stored: int = 0
    compress_s: float = 0.0
    decompress_s: float = 0.0

    def add(self, flat: ByteArray, stored: ByteArray) -> None:
        self.raw += len(flat)
        self.stored += len(stored)

    @property
    def share(self) -> float:
        return self.stored / self.raw if self.raw else 1.0

    def per_byte(self, correction: float) -> NDArray[np.float64]:
        micros = 1e6 * np.array([self.compress_s, self.decompress_s]) / max(self.raw, 1)
        return np.array([correction * self.share, *micros])


def measure_codecs(
    pipeline: Pipeline,
    sample: SourceListing,
    splits: Sequence[Split],
    codecs: Sequence[str],
    seconds: float,
) -> CodecCosts:
    """Time every codec for half of `seconds`, and then run lz4 alone on further samples.

    A few photographs can misjudge a saving by as much as its size. But those that flatter one codec
    flatter the others alike, so the correction that lz4 gives holds for all.
    """
    wanted = {split.offline_stages for split in splits if split.name != NONE}
    coders = {codec: Codec(codec) for codec in codecs if codec != "none"}
    if not (wanted and coders):
        return {}
    timer, gauge = StageTimer(pipeline, sample), Codec(_GAUGE)
    order = iter(np.random.default_rng(0).permutation(len(sample)).tolist())
    few = _stored_values(timer, itertools.islice(order, _MOST), wanted, seconds / 2)
    totals = _time_codecs(few, coders | {_GAUGE: gauge})
    gauged = {done: replace(totals[done, _GAUGE]) for done, _ in totals}
    for done, flat in _stored_values(timer, order, gauged, seconds / 2) if gauged else ():
        gauged[done].add(flat, gauge.compress(flat))
    return {
        (done, codec): total.per_byte(gauged[done].share / totals[done, _GAUGE].share)
        for (done, codec), total in totals.items()
        if codec in coders
    }


def _stored_values(
    timer: StageTimer, positions: Iterator[int], wanted: Collection[int], seconds: float
) -> Iterator[tuple[int, ByteArray]]:
    """What would be stored after each wanted number of stages, until the time is up."""
    deadline = time.perf_counter() + seconds
    for tried, position in enumerate(positions, start=1):
        for done, (_, made) in zip(range(max(wanted) + 1), timer.steps(position), strict=False):
            for one in made[:_FEWEST] if done in wanted else ():
                yield from ((done, serialize_value(leading_part(it))[0]) for it in one.values())
        if tried >= _FEWEST and time.perf_counter() > deadline:
            return


def _time_codecs(
    values: Iterator[tuple[int, ByteArray]], coders: dict[str, Codec]
) -> dict[tuple[int, str], _CodecTotals]:
    totals = defaultdict[tuple[int, str], _CodecTotals](_CodecTotals)
    kept: list[tuple[int, str, ByteArray, int]] = []
    for (done, flat), codec in ((value, codec) for value in values for codec in coders):
        started = time.thread_time()
        stored = coders[codec].compress(flat)
        totals[done, codec].compress_s += time.thread_time() - started
        totals[done, codec].add(flat, stored)
        kept.append((done, codec, stored, len(flat)))
    # Later and with a copy, as in a loader: straight after compressing, the caches flatter it.
    target = np.ones(max((length for *_, length in kept), default=0), np.uint8)
    for done, codec, stored, length in kept:
        started = time.thread_time()
        target[:length] = coders[codec].decompress(stored, length)
        totals[done, codec].decompress_s += time.thread_time() - started
    return totals
