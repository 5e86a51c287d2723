"""Takes a transform out of the function or stream that holds it, and only hands on its result."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ppa.errors import BadValueError, InputError
from ppa.pipeline.user_code import callable_name
from ppa.pytorch.from_torch.held_callables import shallow_copy, variables_of, with_variables
from ppa.pytorch.from_torch.libraries.albumentations import Keyworded
from ppa.pytorch.from_torch.streams.steps import SampleStep, keys_of, with_value
from ppa.pytorch.from_torch.untransformed import RESULT_USES, PendingResult

_TRANSFORM_LIBRARIES = ("torchvision", "timm", "albumentations")
_ELSEWHERE = "does not hand on its transform's result as it did for the samples that were tried"


def defer(*values: Any, **named: Any) -> Any:
    """Stands in for a transform of one value."""
    given: list[tuple[str | None, Any]] = [*((None, it) for it in values), *named.items()]
    ((keyword, value),) = given
    result = PendingResult(value, keyword=keyword)
    return result if keyword is None else {keyword: result}


class HeldTransform(NamedTuple):
    """Where a transform is held, how it is called, and where in a sample its result goes."""

    name: str
    key: Any
    """None if the result is the whole sample."""
    keyword: str | None

    def step(self, holder: Any) -> SampleStep:
        transform = _variables(holder)[self.name]
        call = Keyworded(transform, (self.keyword,)) if self.keyword else transform
        return SampleStep(call, callable_name(transform), self.key)


def _variables(holder: Any) -> dict[str, Any]:
    if isinstance(holder, functools.partial):
        return dict(holder.keywords)
    if isinstance(holder, types.MethodType):
        return _variables(holder.__self__)
    return variables_of(holder)


def transform_names(holder: Any) -> list[str]:
    """The names under which it may hold a transform, the likeliest first."""
    held = {k: it for k, it in _variables(holder).items() if callable(it) and type(it) is not type}
    modules = {name: type(it).__module__.partition(".")[0] for name, it in held.items()}
    known = [name for name in held if modules[name] in _TRANSFORM_LIBRARIES]
    is_function = isinstance(holder, types.FunctionType)  # which can run online as it is
    return known if is_function else [*known, *(name for name in held if name not in known)]


def deferring(holder: Any, name: str) -> Any:
    """A copy of the holder that has `defer` in its transform's place."""
    if isinstance(holder, functools.partial):
        return functools.partial(holder, **{name: defer})
    if isinstance(holder, types.MethodType):
        return types.MethodType(holder.__func__, deferring(holder.__self__, name))
    if isinstance(holder, types.FunctionType):
        return with_variables(holder, {name: defer})
    vars(other := shallow_copy(holder))[name] = defer
    return other


def locate(name: str, items: Iterable[Any]) -> HeldTransform | None:
    """The transform's place, if all these samples of a `deferring` holder agree on one."""
    found, uses = set[HeldTransform | None](), RESULT_USES.count
    for item in items:
        values = [(None, item), *((key, item[key]) for key in keys_of(item) or ())]
        places = [HeldTransform(name, k, it._keyword) for k, it in values if _is_unused(it)]
        found.add(places[0] if len(places) == 1 else None)
    return found.pop() if len(found) == 1 and RESULT_USES.count == uses else None


def _is_unused(value: Any) -> bool:
    return type(value) is PendingResult and not value._was_used


def _require(is_handed_on: bool) -> None:
    if not is_handed_on:
        raise BadValueError(f"it {_ELSEWHERE}. Pass whole=True to from_torch")


def _with_argument(item: Any, key: Any) -> Any:
    """The sample with the transform's argument where its result would be."""
    value: Any = item if key is None else item[key] if key in (keys_of(item) or ()) else None
    _require(_is_unused(value))
    return value._argument if key is None else with_value(item, key, value._argument)


@dataclass(frozen=True)
class BeforeTransform:
    """A `deferring` function, which gives samples before their transform."""

    function: Callable[[Any], Any]
    key: Any

    def __call__(self, item: Any) -> Any:
        uses, result = RESULT_USES.count, self.function(item)
        _require(RESULT_USES.count == uses)
        return None if result is None else _with_argument(result, self.key)


@dataclass(frozen=True)
class UntransformedStream:
    """A `deferring` stream, which gives samples before their transform."""

    stream: Iterable[Any]
    key: Any

    def __iter__(self) -> Iterator[Any]:
        try:
            uses = RESULT_USES.count
            for item in self.stream:
                _require(RESULT_USES.count == uses)
                yield _with_argument(item, self.key)
            _require(RESULT_USES.count == uses)
        except BadValueError:
            raise InputError(f"the stream {_ELSEWHERE}. Make it do so for all.") from None
