"""WebDataset's pipelines: their reading of shards, their steps on samples, and their batching."""

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data

from ppa.errors import BadValueError, InputError
from ppa.pipeline.user_code import callable_name
from ppa.pytorch.from_torch.streams.steps import Batching, DividedStream, EachValue, SampleStep

_CHEAP = ("_to_tuple", "_rename", "_rename_keys", "_extract_keys")
_OTHER_MAPS = ("_decode", "_xdecode", "_associate")
_FILTERS = ("_select", "_rsample")
_SHUFFLES = ("_shuffle", "detshuffle")
_SPLITTERS = ("split_by_node", "single_node_only", "split_by_worker", "check_empty", "non_empty")
_READERS = ("StreamingOpen", "FileCache", "tar_file_expander", "group_by_keys", "tarfile_samples")
_ON_SAMPLES = ("_map", "_map_tuple", "_map_dict", *_CHEAP, *_OTHER_MAPS, *_FILTERS)
_UNBATCHING = ("_unbatched", "_unlisted")


def is_pipeline(stream: Any) -> bool:
    """Whether it is a `DataPipeline`. A subclass that iterates in its own way is a plain stream."""
    library = sys.modules.get("webdataset")
    own = library and library.DataPipeline
    names = ("__iter__", "iterator", "iterator1")
    return all(getattr(type(stream), it, None) is getattr(own, it, False) for it in names)


def _kind(stage: Any) -> str:
    """The name of the library's function or class that a stage runs. Empty for a user's own."""
    inner = stage.f if type(stage).__name__ == "FilterFunction" else stage
    inner = inner if hasattr(inner, "__name__") else type(inner)
    is_known = (inner.__module__ or "").partition(".")[0] in ("webdataset", "itertools")
    return inner.__name__ if is_known else ""


def _pipeline_of(stages: Sequence[Any]) -> Any:
    pipeline = sys.modules["webdataset"].DataPipeline()
    pipeline.pipeline = list(stages)
    return pipeline


def _convert_each(batches: Any, convert: Callable[[Any], Any]) -> Any:
    return map(convert, batches)


def _nested(stream: Any) -> Iterator[Any]:
    """The pipelines and DataLoaders that a stream is made of, from the outside in."""
    while is_pipeline(stream) or isinstance(stream, data.DataLoader):
        yield stream
        stream = stream.pipeline[0] if is_pipeline(stream) else stream.dataset


def _repeats(stream: Any) -> tuple[int, str | None]:
    """How many rounds it makes, or what makes it go on without end."""
    repeated = [it for it in _nested(stream) if is_pipeline(it) and it.repetitions != 1]
    if any(it.nsamples > 0 for it in repeated):  # each epoch is then another part of its rounds
        return 1, ".with_epoch()"
    rounds = math.prod(it.repetitions for it in repeated)
    return (rounds, None) if rounds < sys.maxsize else (1, ".repeat()")


def _flattened(stream: Any) -> list[Any]:
    """The stages of nested pipelines and DataLoaders, in one list."""
    library = sys.modules["webdataset"]
    if isinstance(stream, data.DataLoader):
        stages = _flattened(stream.dataset)
        if stream.batch_size is None:
            return [*stages, functools.partial(_convert_each, convert=stream.collate_fn)]
        batched = library.batched(stream.batch_size, stream.collate_fn, not stream.drop_last)
        return [*stages, batched]
    if not is_pipeline(stream):
        return [stream]
    return [*_flattened(stream.pipeline[0]), *stream.pipeline[1:]]


def _buffer_size(shuffle: Any) -> int:
    if _kind(shuffle) == "detshuffle":
        return int(shuffle.bufsize)
    return int(next(iter(shuffle.args), shuffle.kw.get("bufsize", 1000)))


def _unseeded(shuffle: Any) -> Any:
    """The shuffle without its seed, which is another in each run unless the user gave one."""
    return sys.modules["webdataset"].shuffle(_buffer_size(shuffle))


def _without_draws(stages: Sequence[Any]) -> list[Any]:
    """The stages without sharding, and without the shuffles that decide no more than the order."""
    library, kept = sys.modules["webdataset"], list[Any]()
    kinds = list(map(_kind, stages))
    for place, (stage, kind) in enumerate(zip(stages, kinds, strict=True)):
        later = set(kinds[place + 1 :]) - {*_SHUFFLES, *_SPLITTERS, *_READERS, *_ON_SAMPLES}
        if kind in _SPLITTERS or kind == "resampled_" or (kind in _SHUFFLES and not later):
            continue
        if kind in _SHUFFLES and not _shuffles(stage):  # its seed is another in each run
            continue
        if kind == "ResampledShards" or (kind == "SimpleShardList" and "islice" not in later):
            stage = library.SimpleShardList(stage.urls)
        elif kind in _SHUFFLES and "islice" not in later:
            stage = _unseeded(stage)
        kept.append(stage)
    return kept


def _handler(stage: Any) -> Any:
    """The stage's handler of errors, unless that only raises them."""
    handler = stage.kw.get("handler")
    return None if getattr(handler, "__name__", "") == "reraise_exception" else handler


@dataclass(frozen=True)
class OnOneSample:
    """Runs one of WebDataset's stages on a single sample. Gives None if that drops it."""

    stage: Any

    def __call__(self, sample: Any) -> Any:
        for result in self.stage(iter([sample])):
            if result is None:
                raise BadValueError("a sample is None. Pass whole=True to from_torch")
            return result
        return None


@dataclass(frozen=True)
class WebDatasetMap:
    """Calls a function on a sample as WebDataset's `map` does, which hands the key on."""

    function: Callable[[Any], Any]

    def __call__(self, sample: Any) -> Any:
        result = self.function(sample)
        if isinstance(sample, dict) and isinstance(result, dict):
            result["__key__"] = sample.get("__key__")
        return result


def _steps_of(stage: Any) -> list[SampleStep]:
    kind, handler = _kind(stage), _handler(stage)
    if kind == "_decode":  # as the method `decode` spells it
        library = sys.modules["webdataset"].autodecode
        handlers = [library.ImageHandler(it) if isinstance(it, str) else it for it in stage.args]
        options = {name: it for name, it in stage.kw.items() if name != "handler"}
        return [
            SampleStep(
                WebDatasetMap(library.Decoder(handlers, **options)), "decode", handler=handler
            )
        ]
    if kind == "_map":
        function = stage.args[0] if stage.args else stage.kw["f"]
        name = "decode" if _kind(function) == "Decoder" else callable_name(function)
        return [SampleStep(WebDatasetMap(function), name, handler=handler)]
    if kind in ("_map_tuple", "_map_dict"):
        keyed = enumerate(stage.args) if kind == "_map_tuple" else stage.kw.items()
        wanted = ((key, it) for key, it in keyed if key != "handler" and it is not None)
        steps = (SampleStep(it, callable_name(it), key, handler=handler) for key, it in wanted)
        return [it for it in steps if _kind(it.call) != "identity"]
    strict = copy.copy(stage)
    strict.kw = {name: it for name, it in stage.kw.items() if name != "handler"}
    is_filter, is_cheap = kind in _FILTERS, kind in _CHEAP
    return [SampleStep(OnOneSample(strict), kind[1:], None, is_filter, is_cheap, handler)]


class EncodedImage(bytes):
    """The bytes of a member that the stream's decoder would have made an image of."""


def _keep_encoded(key: str, member: bytes, extensions: set[str]) -> EncodedImage | None:
    return EncodedImage(member) if key.rpartition(".")[2].lower() in extensions else None


def _is_encoded(value: Any) -> bool:
    return isinstance(value, EncodedImage)


def _with_images_decoded_last(steps: list[SampleStep]) -> list[SampleStep | EachValue] | None:
    """The steps with images decoded only after `to_tuple` and such, each as a value of its own."""
    place = next((n for n, it in enumerate(steps) if it.name == "decode"), None)
    decoder: Any = None if place is None else getattr(steps[place].call, "function", None)
    if place is None or _kind(decoder) != "Decoder":
        return None
    kinds, step = list(map(_kind, decoder.handlers)), steps[place]
    moved = list(itertools.takewhile(lambda it: it.is_cheap, steps[place + 1 :]))
    rest = steps[place + 1 + len(moved) :]
    if kinds != ["gzfilter", "ImageHandler", "basichandlers"] or (rest and rest[0].key is None):
        return None
    (others := copy.copy(decoder)).handlers, images = list(decoder.handlers), decoder.handlers[1]
    others.handlers[1] = functools.partial(_keep_encoded, extensions=images.extensions)
    decode = functools.partial(images, f".{min(images.extensions)}")
    is_rgb = images.imagespec in ("pil", "pilrgb")
    last = SampleStep(decode, "decode_image", handler=step.handler, decodes_rgb=is_rgb)
    first = replace(step, call=WebDatasetMap(others), is_cheap=True)
    return [*steps[:place], first, *moved, EachValue(last, _is_encoded), *rest]


@dataclass(frozen=True)
class BatchStages:
    """Makes one batch of samples, by a pipeline's stages from its first `batched` on."""

    stages: tuple[Any, ...]

    def __call__(self, samples: list[Any]) -> Any:
        batches = list(_pipeline_of([samples, *self.stages]))
        if len(batches) != 1:
            raise InputError("a stage after .batched() dropped a batch. Move it before that.")
        return batches[0]


def _batch_options(stage: Any) -> tuple[int, Any, bool]:
    """The size, the collate function, and whether a short batch is kept."""
    usual = sys.modules["webdataset"].filters.default_collation_fn
    defaults = {"batchsize": 20, "collation_fn": usual, "partial": True}
    given = dict(zip(defaults, stage.args, strict=False)) | stage.kw
    size, collate, partial = (defaults | given).values()
    return size, collate, partial


def _batching(tail: Sequence[Any]) -> Batching | None:
    """What the stages do that start at a `batched`, or at a DataLoader of single samples."""
    library, stages, only_stacks = sys.modules["webdataset"], list[Any](), True
    size, drop_last = None, False
    for stage in (it for it in tail if _kind(it) not in _SHUFFLES):
        kind = _kind(stage)
        if kind == "_batched" and size is None:
            size, collate, partial = _batch_options(stage)
            drop_last, stage = not partial, library.batched(sys.maxsize, collate)
            only_stacks &= collate in (library.filters.default_collation_fn, data.default_collate)
        elif kind in _UNBATCHING and size is not None:
            size = None
        elif getattr(stage, "func", None) is _convert_each:
            only_stacks &= stage.keywords["convert"] is data.default_convert
        elif kind in _ON_SAMPLES and kind not in _FILTERS:
            only_stacks = False
        else:
            raise InputError(
                f"the stream runs {kind.lstrip('_') or callable_name(stage)} after it has made "
                "batches, and ppa makes those last. Move it before .batched() or the loader."
            )
        stages.append(stage)
    if size is None:
        single = functools.partial(_on_single_sample, BatchStages(tuple(stages)))
        return Batching(None, False, single, False) if stages else None
    return Batching(size, drop_last, BatchStages(tuple(stages)), only_stacks)


def _on_single_sample(stages: BatchStages, sample: Any) -> Any:
    return stages([sample])


def with_any_seed(stream: Any, inner: Callable[[Any], Any]) -> Any:
    """A copy of a pipeline that another stream holds, with no seed that differs between runs."""
    other, (first, *rest) = copy.copy(stream), stream.pipeline
    other.pipeline = [
        inner(first),
        *(_unseeded(it) if _kind(it) in _SHUFFLES else it for it in rest),
    ]
    vars(other).pop("seed", None)
    return other


def _refuse_slices_of_shares(given: Any, stages: Sequence[Any]) -> None:
    loader, kinds = loader_in(given), list(map(_kind, stages))
    shares = {
        "split_by_worker": 1 if loader is None else loader.num_workers,
        "split_by_node": sys.modules["webdataset"].utils.pytorch_worker_info()[1],
    }
    is_divided = len(getattr(stages[0], "urls", ())) != 1
    for place, kind in enumerate(kinds):
        if is_divided and shares.get(kind, 1) > 1 and "islice" in kinds[place:]:
            raise InputError(
                "the stream takes a slice of each worker's or rank's share, and a store holds the "
                "whole. Leave .slice() out, and pass count=N to ppa.from_torch."
            )


def divisions(given: Any, inner: Callable[[Any], Any]) -> list[DividedStream]:
    """The ways to divide a pipeline or a DataLoader of one, finest first.

    `inner` makes a whole stream of one that the pipeline starts with.
    """
    stages, (rounds, endless) = _flattened(given), _repeats(given)
    kinds = list(map(_kind, stages))
    if kinds[0] == "DirectoryShardList":
        raise InputError(
            "a WebDataset of a folder renames its tar files as it reads them, and ppa only reads "
            "a source. Give it the files' names, as in data/{000..099}.tar."
        )
    if kinds[0] == "ResampledShards" or "resampled_" in kinds:
        endless = "resampled=True"
    converts = [getattr(it, "func", None) is _convert_each for it in stages]
    end = next((n for n, it in enumerate(kinds) if it == "_batched" or converts[n]), len(stages))
    convert = functools.partial(_convert_each, convert=data.default_convert)
    is_loaded = loader_in(given) is not None
    tail = stages[end:] + ([] if is_loaded or end == len(stages) else [convert])
    _refuse_slices_of_shares(given, stages[:end])
    body = _without_draws([inner(stages[0]), *stages[1:end]])
    start = 1 + max(n for n, it in enumerate(body) if not n or _kind(it) not in _ON_SAMPLES)
    steps = [step for stage in body[start:] for step in _steps_of(stage)]
    urls = tuple(getattr(body[0], "urls", ()))
    plain = DividedStream(
        _pipeline_of(body[:start]),
        tuple(steps),
        _pipeline_of(body),
        seeded=[it for it in body if _kind(it) not in _SHUFFLES],
        is_opaque=any(_kind(it) in ("", *_SHUFFLES) for it in body),
        batching=_batching(tail),
        shuffles=endless == "resampled=True" or any(map(_shuffles, stages)),
        rounds=rounds,
        endless=endless,
        files=urls,
        shards=None if endless == "resampled=True" else len(urls) or None,
    )
    finer = _with_images_decoded_last(steps)
    return [replace(plain, steps=tuple(finer)), plain] if finer else [plain]


def _shuffles(stage: Any) -> bool:
    """Whether it does. `shardshuffle=False` leaves a shuffle of no size."""
    if _kind(stage) == "SimpleShardList":
        return stage.seed is not None
    return _kind(stage) in _SHUFFLES and _buffer_size(stage) > 1


def loader_in(stream: Any) -> Any:
    """The stream if it is a DataLoader, or the one inside it if it is a `WebLoader`."""
    return next((it for it in _nested(stream) if isinstance(it, data.DataLoader)), None)


def with_loader(stream: Any, loader: Any) -> Any:
    """A copy of a `WebLoader`, around another DataLoader."""
    if not is_pipeline(stream):
        return loader
    other = copy.copy(stream)
    other.pipeline = [with_loader(stream.pipeline[0], loader), *stream.pipeline[1:]]
    return other
