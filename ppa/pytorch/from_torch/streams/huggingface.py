"""Hugging Face's streaming datasets, which are layers of iterables around one that reads files."""

import copy
import functools
import inspect
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ppa.errors import InputError
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pipeline.user_code import callable_name
from ppa.pytorch.from_torch.streams.steps import DividedStream, EachValue, SampleStep

_SHUFFLES = ("BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable")
_READERS = ("ExamplesIterable", "ArrowExamplesIterable")
_CUTS = ("TakeExamplesIterable", "SkipExamplesIterable")


def is_dataset(stream: Any) -> bool:
    library = sys.modules.get("datasets")
    return library is not None and type(stream) is getattr(library, "IterableDataset", None)


def skip_waits() -> None:
    """Spare a worker, which is killed and not shut down, the seconds of sleep that end a pass."""
    if config := sys.modules.get("datasets.config"):
        vars(config)["SLEEP_TIME_ON_THREADS_SHUTDOWN"] = 0


def _kind(layer: Any) -> str:
    return type(layer).__name__


def _layers(layer: Any) -> Iterator[Any]:
    """The layer and all those under it."""
    yield layer
    for inner in getattr(layer, "ex_iterables", None) or [getattr(layer, "ex_iterable", None)]:
        yield from _layers(inner) if inner is not None else ()


def _unread(layer: Any) -> Any:
    """A copy of the layers, without the place that a pass over them has left."""
    other = copy.copy(layer)
    other._state_dict = None
    if hasattr(other, "ex_iterable"):
        other.ex_iterable = _unread(other.ex_iterable)
    elif hasattr(other, "ex_iterables"):
        other.ex_iterables = list(map(_unread, other.ex_iterables))
    return other


def _dataset_of(layer: Any, like: Any) -> Any:
    """A dataset of these layers with the features and format of another, for one rank."""
    dataset = type(like)(
        layer, like.info, like.split, like._formatting, token_per_repo_id=like._token_per_repo_id
    )
    dataset._ex_iterable, dataset._state_dict = _unread(layer), None
    vars(dataset).pop("_IterableDataset__hffs_cache", None)
    return dataset


def for_one_rank(dataset: Any) -> Any:
    """A copy of a dataset that gives all its samples, as before `split_dataset_by_node`."""
    cuts = (it for it in _layers(dataset._ex_iterable) if _kind(it) in _CUTS)
    if dataset._distributed and not all(it.split_when_sharding for it in cuts):
        raise InputError(
            "the stream takes or skips samples of each rank's share, and a store holds the whole. "
            "Call take or skip before split_dataset_by_node."
        )
    return _dataset_of(dataset._ex_iterable, dataset)


@dataclass(frozen=True)
class Examples:
    """The examples of a layer, without their keys."""

    layer: Any

    def __iter__(self) -> Iterator[dict[str, Any]]:
        layer = _unread(self.layer)
        layer._init_state_dict()
        return (example for _, example in layer)


@dataclass(frozen=True)
class HuggingFaceMap:
    """Calls a function on an example as a dataset's `map` does, or with `keeps`, its `filter`."""

    function: Callable[..., Any]
    columns: list[str] | None
    keywords: dict[str, Any]
    removed: tuple[str, ...] = ()
    keeps: bool = False

    def __call__(self, given: dict[str, Any]) -> dict[str, Any] | None:
        example = dict(given)
        arguments = [example] if self.columns is None else [example[it] for it in self.columns]
        result = self.function(*arguments, **self.keywords)
        if self.keeps:
            return given if result else None
        if result is example:
            result = {name: it for name, it in result.items() if name not in self.removed}
        return {**{name: it for name, it in given.items() if name not in self.removed}, **result}


def _select(example: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    return {name: example[name] for name in columns}


def _encoded(example: dict[str, Any], features: Any) -> dict[str, Any]:
    """An example as its features store it, with the bytes of the images that it only names."""
    example = example | {name: None for name in features if name not in example}
    held = {k: it for k, it in example.items() if isinstance(it, dict) and it.get("bytes")}
    example = features.encode_example(example | dict.fromkeys(held)) | held
    for name, value in example.items():
        is_image = _kind(features[name]) == "Image" and features[name].decode and value
        if is_image and value["bytes"] is None and os.path.isfile(value["path"]):
            with open(value["path"], "rb") as file:
                example[name] = {"bytes": file.read(), "path": None}
    return {name: example[name] for name in features}


def _as_format(value: Any, name: str) -> Any:
    return _formatter(name).recursive_tensorize(value)


@functools.cache
def _formatter(name: str) -> Any:
    return sys.modules["datasets"].formatting.get_formatter(name)


def _needs_format(value: Any, name: str) -> bool:
    return not (name == "torch" and type(value) is torch.Tensor and value.dtype == torch.float32)


def _format_steps(layer: Any) -> list[SampleStep | EachValue]:
    steps, features = list[SampleStep | EachValue](), layer.features
    if features and not layer.ex_iterable.is_typed:
        steps.append(
            SampleStep(functools.partial(_encoded, features=features), "cast", is_cheap=True)
        )
        if any(features._column_requires_decoding.values()):
            tokens = layer.token_per_repo_id
            decode = functools.partial(features.decode_example, token_per_repo_id=tokens)
            steps.append(SampleStep(decode, "decode"))
    if name := layer.formatting and layer.formatting.format_type:
        convert = SampleStep(functools.partial(_as_format, name=name), "with_format")
        steps.append(EachValue(convert, functools.partial(_needs_format, name=name)))
    return steps


def _steps_of(layer: Any) -> list[SampleStep | EachValue] | None:
    """What a layer does to each example. None if it works on several, or on their places."""
    kind, formatting = _kind(layer), getattr(layer, "formatting", None)
    if formatting and formatting.is_table:
        return None
    if kind in _SHUFFLES or kind == "RepeatExamplesIterable":
        return []
    if kind == "RebatchedArrowExamplesIterable" and not layer.drop_last_batch:
        return []
    if kind == "FormattedExamplesIterable":
        return _format_steps(layer)
    if kind == "SelectColumnsIterable":
        select = functools.partial(_select, columns=layer.column_names)
        return [SampleStep(select, "select_columns", is_cheap=True)]
    if kind not in ("MappedExamplesIterable", "FilteredExamplesIterable"):
        return None
    if layer.batched or layer.with_indices or inspect.iscoroutinefunction(layer.function):
        return None
    keeps = kind == "FilteredExamplesIterable"
    function, removed = layer.mask_function if keeps else layer.function, layer.remove_columns
    call = HuggingFaceMap(
        function, layer.input_columns, layer.fn_kwargs, tuple(removed or ()), keeps
    )
    name = callable_name(function)
    is_cheap = name in ("identity_func", "_rename_columns_fn")
    return [SampleStep(call, "columns" if is_cheap else name, is_filter=keeps, is_cheap=is_cheap)]


def _with_shards_sorted(arguments: dict[str, Any], count: int) -> dict[str, Any]:
    """A reading layer's arguments, of which each list has an entry for each of `count` shards."""
    lists = {name: it for name, it in arguments.items() if type(it) is list and len(it) == count}

    def place(shard: int) -> str:
        return str(DependencyScan([it[shard] for it in lists.values()]).digests)

    order = sorted(range(count), key=place)
    return arguments | {name: [it[n] for n in order] for name, it in lists.items()}


def _fix_order(base: Any) -> None:
    """Give copied layers one order in every run and on every rank, whatever their seeds were."""
    for layer in _layers(base):
        if _kind(layer) in _READERS:
            layer.kwargs = _with_shards_sorted(layer.kwargs, layer.num_shards)
        elif _kind(layer) in _SHUFFLES and hasattr(layer, "generator"):
            layer.generator = np.random.default_rng(0)


def _restacked(peeled: list[Any], base: Any) -> Any:
    """The peeled layers on another base, without those that shuffle or repeat."""
    for layer in reversed(peeled):
        if _kind(layer) not in (*_SHUFFLES, "RepeatExamplesIterable"):
            (layer := copy.copy(layer)).ex_iterable = base
            base = layer
    return base


def _files(value: Any) -> Iterator[str]:
    """The names of the files among a reading layer's arguments."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        yield from (name for inner in value for name in _files(inner))
    elif _kind(value) == "FilesIterable":
        yield from _files(value.args[0])


def _rows(dataset: Any, layers: list[Any]) -> int | None:
    """The number of examples, where it is recorded and no layer changes it."""
    if any(_steps_of(it) is None or hasattr(it, "mask_function") for it in layers[:-1]):
        return None
    if shards := getattr(layers[-1], "kwargs", {}).get("shards"):  # from `to_iterable_dataset`
        return sum(map(len, shards)) if _kind(shards[0]) == "Dataset" else None
    splits = dataset.info.splits or {}
    return splits[str(dataset.split)].num_examples if str(dataset.split) in splits else None


def divisions(given: Any) -> list[DividedStream]:
    """The ways to divide a streaming dataset, finest first."""
    dataset = for_one_rank(given)
    layers, peeled = list(_layers(dataset._ex_iterable)), list[Any]()
    base = layers[0]
    while _steps_of(base) is not None:
        peeled.append(base)
        base = base.ex_iterable
    by_place = any(_kind(it) in _CUTS or getattr(it, "with_indices", False) for it in layers)
    if not by_place and any(_kind(it) in _SHUFFLES for it in layers):
        _fix_order(base)
    # Which samples an interleaving gives before it stops may depend on its draws.
    mixed = (inner for it in layers if "Cycling" in _kind(it) for inner in _layers(it))
    generators = [it.generator for it in mixed if hasattr(it, "generator")]
    functions = [(it.function, it.fn_kwargs) for it in layers if hasattr(it, "fn_kwargs")]
    reference = _dataset_of(_restacked(peeled, base), dataset)
    # What the dataset itself adds as a pass starts: decoding by its features, and its format.
    outer = _layers(
        _dataset_of(reference._ex_iterable, dataset)._prepare_ex_iterable_for_iteration()
    )
    found = [_steps_of(it) for it in outer]
    depth = found.index(None)
    steps = [step for own in reversed(found[:depth]) for step in own or ()]
    uncut = itertools.takewhile(lambda it: _kind(it) != "TakeExamplesIterable", layers)
    is_endless = any(getattr(it, "num_times", 0) is None for it in uncut)
    readers = (it for it in layers if _kind(it) in _READERS)
    whole = DividedStream(
        reference,
        (),
        reference,
        seeded=(functions, generators),
        is_opaque=bool(generators),
        shuffles=any(hasattr(it, "generator") for it in layers),
        rounds=math.prod(getattr(it, "num_times", None) or 1 for it in peeled),
        endless=".repeat(None)" if is_endless else None,
        length=_rows(dataset, layers) or None,
        files=tuple({name: 0 for it in readers for name in _files([*it.kwargs.values()])}),
        shards=given.num_shards,
    )
    is_table = dataset._formatting and dataset._formatting.is_table
    return [whole] if is_table else [replace(whole, raw=Examples(base), steps=tuple(steps))]
