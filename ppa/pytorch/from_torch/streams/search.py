"""Searches for the finest division of a stream whose pipeline gives what the stream gives."""

import contextlib
import copy
import functools
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ppa.engine.compile import compile_plan
from ppa.engine.engine import Engine, EngineOptions
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sample_index import SampleIndex
from ppa.engine.spooling import PassChunk, first_chunk, head_digest
from ppa.engine.steps import Sample
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.errors import Error, InputError
from ppa.pipeline.pipeline import Pipeline, TorchOrigin
from ppa.pipeline.stream_source import StreamFacts, StreamPass, StreamSource
from ppa.pipeline.user_code import run_user_setup
from ppa.pytorch.from_torch.comparison import DatasetMismatchError, op_matches
from ppa.pytorch.from_torch.deferred_decoding import Deferral
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.from_torch.probe import copy_item, temporary_seed
from ppa.pytorch.from_torch.stages import (
    intermediate_values,
    reads_exif,
    tiny_example,
    transform_name,
)
from ppa.pytorch.from_torch.streams import held_transform
from ppa.pytorch.from_torch.streams.assemble import StreamAssembly, SwappedChain
from ppa.pytorch.from_torch.streams.encoded import StreamDecoding, first_decoder
from ppa.pytorch.from_torch.streams.held_transform import HeldTransform
from ppa.pytorch.from_torch.streams.observe import (
    PROBED_SAMPLES,
    Observation,
    StepObserver,
    all_steps,
    with_transform_out,
)
from ppa.pytorch.from_torch.streams.reader import StreamReader, WorkerSetup
from ppa.pytorch.from_torch.streams.steps import DividedStream, SampleStep
from ppa.pytorch.item_structure import to_item, to_torch_batch
from ppa.sources.catalog import SampleCatalog
from ppa.sources.listing import SourceListing
from ppa.sources.spool import SpoolFolder, from_record

_ORDERS_TRIED = 12
"""A stream that shuffles only two files starts alike under half of all seeds."""


@dataclass(frozen=True)
class FromStreamOptions:
    """The arguments of `from_torch`, and the DataLoader's settings that bear on a pass."""

    swap: bool
    split: bool
    count: int | None
    setup: WorkerSetup
    workers: int


@dataclass(frozen=True)
class StreamLayout:
    """How a stream becomes a pipeline, as plain data that a worker can send."""

    division: int | None
    """Which of its divisions. None leaves it undivided."""
    held: HeldTransform | None = None
    decoding: StreamDecoding | None = None
    seen: Observation | None = None
    chain: SwappedChain | None = None
    head: str = ""
    """The digest of its first samples, if every pass starts with them."""
    batch_kind: type | None = None
    """If the engine makes the batches: the class of the stream's own."""
    pads: bool = False
    rejections: tuple[str, ...] = ()

    def division_among(self, divisions: Sequence[DividedStream]) -> DividedStream:
        if self.division is None:
            return divisions[0].undivided()
        found = divisions[self.division]
        return with_transform_out(found, self.held, self.decoding) if self.held else found


def _file_bytes(paths: Sequence[str]) -> int | None:
    some = paths[:: len(paths) // 64 + 1]
    if not some or not all(map(os.path.isfile, some)):
        return None
    return sum(map(os.path.getsize, some)) * len(paths) // len(some)


def make_pipeline(
    divisions: Sequence[DividedStream], layout: StreamLayout, options: FromStreamOptions
) -> tuple[Pipeline, StreamAssembly]:
    """The pipeline that a layout describes, with a bare origin. Nothing is read."""
    division, seen = layout.division_among(divisions), layout.seen
    assert seen is not None
    made = StreamAssembly(all_steps(division, seen), seen, layout.chain, not options.split)
    count, rounds = options.count, None if division.endless else division.rounds
    reader = StreamReader(
        division.raw, made.in_source, made.gate, made.source_form, count, rounds, options.setup
    )
    length, size = (
        rounds * it if rounds and it else None
        for it in (division.length, _file_bytes(division.files))
    )
    facts = StreamFacts(count, length, size, options.workers, layout.head, division.seeded)
    source = StreamSource(call=reader, field=made.field, facts=facts)
    origin = TorchOrigin(
        None, made.structure, tuple(made.swapped), "", stack=data.default_collate, pads=layout.pads
    )
    return Pipeline(source=source, stages=made.stages, origin=origin), made


def _image_chain(
    steps: Sequence[SampleStep], items: Sequence[Sequence[Any]]
) -> SwappedChain | None:
    """The first run of steps on an image, if ppa's ops can stand in for any and give the same."""
    on_images = (
        n
        for n, step in enumerate(steps)
        if step.key is not None
        and (step.name == "decode_image" or tiny_example(items[n][0][step.key]) is not None)
    )
    if (first := next(on_images, None)) is None:
        return None
    run = itertools.takewhile(lambda n: steps[n].key is not None, range(first, len(steps)))
    key = steps[first].key
    places = tuple(n for n in run if steps[n].key == key)
    transforms = [steps[n].call for n in places]
    traces = [intermediate_values(transforms, item[key]) for item in items[first]]
    own = steps[first].decodes_rgb and not reads_exif(transforms[1:], traces[0][1])
    chain = SwappedChain(places, tuple(map(tiny_example, traces[0][own:])), own)
    builder = chain.builder(steps)
    for values in traces:
        if own and not _decodes_to(builder.stages[0], values[0], values[1]):
            raise DatasetMismatchError("an image was decoded to other values")
        for op, before, replaced in builder.swaps:
            start = own + len(before)
            if not op_matches(op, values[start], values[start + len(replaced)]):
                raise DatasetMismatchError(f"{transform_name(replaced[0])} gave other values")
    return chain if own or builder.swapped else None


def _decodes_to(decoder: Any, encoded: bytes, image: Any) -> bool:
    return np.array_equal(decoder.apply(bytes(encoded), np.zeros(0)), image)


def _always_starts_with(source: StreamSource, chunk: PassChunk) -> bool:
    seeds = range(1, 1 + (_ORDERS_TRIED if chunk.has_drawn else 1))
    with contextlib.suppress(InputError):  # it may have no other epoch
        return all(first_chunk(source, StreamPass(it)).hashes == chunk.hashes for it in seeds)
    return False


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, DatasetMismatchError | Error) else repr(error)
    return text.splitlines()[0].split(". ")[0].rstrip(".")


class StreamSearch:
    """Tries a stream's divisions on its first samples. It runs the user's code.

    Each pass is made in a fork, which gets its own copy even of a generator that works only once.
    """

    def __init__(self, divisions: Sequence[DividedStream], options: FromStreamOptions) -> None:
        self._divisions, self._options = divisions, options
        self._generators = RandomGenerators(divisions[0].seeded)
        self._items = self._reference(0)
        if not self._items:
            raise InputError("the stream is empty. Check its path.")

    def _in_a_pass(self, stream: Any, use: Callable[[Iterator[Any]], Any]) -> Any:
        def run() -> Any:
            RandomGenerators(None).seed(0)
            warnings.simplefilter("ignore")  # a build's pass shows them
            return use(self._options.setup.start(stream, StreamPass()))

        return run_in_subprocess(functools.partial(run_user_setup, "reading the stream", run))

    def _reference(self, first_seed: int) -> list[Any]:
        """The stream's own first samples, with the generators seeded anew for each."""

        def take(stream: Iterator[Any]) -> list[Any]:
            items = list[Any]()
            for seed in range(min(PROBED_SAMPLES, self._options.count or PROBED_SAMPLES)):
                self._generators.seed(first_seed + seed)
                items += map(copy_item, itertools.islice(stream, 1))
            return items

        items: list[Any] = self._in_a_pass(self._divisions[0].reference, take)
        return items

    @functools.cached_property
    def _varies(self) -> bool:
        """Whether its values can't be compared, since its draws can't be repeated."""
        other = self._reference(PROBED_SAMPLES if self._divisions[0].is_opaque else 0)
        return first_difference(other, self._items) is not None

    def _held_transforms(self, stream: Any) -> Iterator[HeldTransform]:
        for name in held_transform.transform_names(stream):

            def locate(items: Iterator[Any], name: str = name) -> HeldTransform | None:
                return held_transform.locate(name, itertools.islice(items, PROBED_SAMPLES))

            held = None
            with contextlib.suppress(Error):  # it does more with the transform's result
                held = self._in_a_pass(held_transform.deferring(stream, name), locate)
            yield from filter(None, [held])

    def _decoding(self, raw: Any) -> StreamDecoding | None:
        """How the stream decodes what it gives its transform, if that can be left to a stage."""

        def decoder(**how: Any) -> Any:
            return self._in_a_pass(raw, lambda it: first_decoder(raw, it, Deferral(None, **how)))

        if not self._options.swap or raw.key is None or not (found := decoder(decodes=True)):
            return None
        goes_past_damage = decoder(decodes=True, fails=True) is not None
        return StreamDecoding(found, needs_pixels=goes_past_damage or decoder() != found)

    def _candidates(self) -> Iterator[StreamLayout]:
        for number, division in enumerate(self._divisions if self._options.split else ()):
            if division.raw is not division.reference:
                yield StreamLayout(number)
            elif division.is_opaque:
                for held in self._held_transforms(division.raw):
                    if decoding := self._decoding(with_transform_out(division, held).raw):
                        yield StreamLayout(number, held, decoding)
                    yield StreamLayout(number, held)
        yield StreamLayout(None)

    def _observed(self, layout: StreamLayout) -> StreamLayout:
        division = layout.division_among(self._divisions)

        def observe(raw: Iterator[Any]) -> StreamLayout:
            observer = StepObserver(division, raw, self._generators)
            found = replace(layout, seen=observer.found)
            try:
                steps = all_steps(division, observer.found) if self._options.swap else []
                return replace(found, chain=_image_chain(steps, observer.items))
            except Exception as error:
                return _unswapped(found, error)

        found: StreamLayout = self._in_a_pass(division.raw, observe)
        return found

    def _compare(self, pipeline: Pipeline, raw: Sequence[Sample], exact: bool) -> list[Sample]:
        """Runs the stages on the first samples. Raises unless that gives the stream's own."""
        plan, made = compile_plan(pipeline, 0), list[Sample]()
        draws = plan.draw(0, 0, np.zeros(1, np.uint64))
        for seed, sample in enumerate(raw):
            with temporary_seed(self._generators, seed):
                made += [it for _, it in plan.run(copy.deepcopy(sample), draws, 0, Counter())]
        exact &= not pipeline.recounting(0)
        for sample, theirs in zip(made, self._items, strict=False):
            ours = to_item(sample, pipeline.origin)
            found = first_difference(ours, theirs, exact)
            if found and (not exact or not self._varies or first_difference(ours, theirs, False)):
                raise DatasetMismatchError(found)
        return made

    def _verified(self, layout: StreamLayout) -> StreamLayout:
        layout = self._observed(layout)
        if layout.held and layout.seen and layout.seen.dropping:
            raise DatasetMismatchError("its transform gave None, which a stage takes for no sample")
        pipeline, _ = make_pipeline(self._divisions, replace(layout, chain=None), self._options)
        source = pipeline.source
        assert isinstance(source, StreamSource)
        folder = SpoolFolder()
        chunk = first_chunk(source, StreamPass(), path := folder.new_file())
        with path.open("rb") as file:
            raw = [from_record(file.read(length)) for length in chunk.lengths]
        del folder  # which removes it, even if an error's traceback outlives this worker
        if len(raw) < len(self._items) and not self._varies:
            raise DatasetMismatchError(f"it gave {len(raw)} samples, not {len(self._items)}")
        if _always_starts_with(source, chunk):
            layout = replace(layout, head=head_digest(chunk.hashes))
        samples = self._compare(pipeline, raw, exact=True)
        if layout.chain:
            try:
                swapped, _ = make_pipeline(self._divisions, layout, self._options)
                samples, pipeline = self._compare(swapped, raw, exact=False), swapped
            except Exception as error:
                layout = _unswapped(layout, error)
        return self._with_batching(layout, pipeline, samples)

    def _with_batching(
        self, layout: StreamLayout, pipeline: Pipeline, samples: list[Sample]
    ) -> StreamLayout:
        """The layout, with the engine making the batches if those are as the stream's."""
        batching = self._divisions[0].batching
        if batching and not batching.only_stacks:
            return layout
        collate = batching.collate if batching else data.default_collate
        try:
            theirs = collate([to_item(it, pipeline.origin) for it in copy.deepcopy(samples)])
        except Exception:  # its batches may be of samples that fit together
            can_pad = not batching and type(self._items[0]) is dict
            return replace(layout, pads=can_pad, batch_kind=dict if can_pad else None)
        with contextlib.suppress(Exception):
            listing = SourceListing(SampleCatalog.of(map(str, range(len(samples)))), "")
            index = SampleIndex.from_source(pipeline, listing)
            fields = Engine(pipeline, index, EngineOptions(collates=False)).batcher.collate(samples)
            ours = to_torch_batch(fields, pipeline.origin)
            is_whole = not isinstance(theirs, torch.Tensor) and [*fields] == ["sample"]
            ours = tuple(ours) if type(theirs) is tuple else ours
            if not is_whole and first_difference(ours, theirs) is None:
                return replace(layout, batch_kind=type(theirs))
        return layout

    def best(self) -> StreamLayout:
        """The finest layout that gives the stream's samples. Raises `InputError` if none does."""
        rejections, reason = dict[str, None](), ""
        for layout in self._candidates():
            try:
                layout = self._verified(layout)
            except Exception as error:  # whatever went wrong, a plainer layout may not have it
                reason = _reason(error)
                rejections[f"With it split, ppa differed from the stream: {reason}."] = None
                continue
            return replace(layout, rejections=(*rejections, *layout.rejections))
        raise InputError(
            f"ppa can't give what this stream gives: {reason}. Yield tensors, arrays, images, "
            "numbers and text, in tuples, lists or dicts."
        )


def _unswapped(layout: StreamLayout, error: Exception) -> StreamLayout:
    rejection = f"No transform is swapped, since with ppa's ops {_reason(error)}."
    return replace(layout, chain=None, rejections=(rejection,))
