"""Lets a dataset's code open and convert an image without doing so, and notes what it asked for.

While `deferring`, functions such as `Image.open` return a `PendingImage`. The file's bytes can then
be stored, and a `Decoder` does the same to them later. Stores' fingerprints hold the names of
`Decoder`, `DecodingStep` and their fields.
"""

import contextlib
import enum
import functools
import importlib
import io
import os
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from ppa.pytorch.from_torch.untransformed import OPERATOR_METHODS

OPEN, IMREAD = "PIL.Image.open", "cv2.imread"
OPENERS = {
    OPEN: Image.Image,
    IMREAD: np.ndarray,
    "torchvision.io.read_image": torch.Tensor,
    "torchvision.io.decode_image": torch.Tensor,
}
"""The functions that decode a file, with the class of their results."""
CONVERTERS = {
    "PIL.ImageOps.exif_transpose": Image.Image,
    **dict.fromkeys(("numpy.array", "numpy.asarray", "cv2.cvtColor", "cv2.resize"), np.ndarray),
    "torch.from_numpy": torch.Tensor,
}
_METHODS = ("convert", "resize", "copy", "astype", "transpose", "permute", "float", "long", "div")
_OPERATORS = ("__getitem__", "__truediv__", "__mul__", "__sub__")
_JPEG_START, _JPEG_END, _IMREAD_COLOR = b"\xff\xd8", b"\xff\xd9", 1
_SIZES = ("size", "width", "height", "shape")
_CONSTANTS = (type(None), type(...), int, float, str, slice, type, np.dtype, torch.dtype)


class DecodingStep(NamedTuple):
    """A call on an image: of a function by its full name, or else of a method."""

    name: str
    arguments: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    def __call__(self, value: Any) -> Any:
        if "." not in self.name:
            return getattr(value, self.name)(*self.arguments, **dict(self.keywords))
        return _function(self.name)(value, *self.arguments, **dict(self.keywords))


MODE_ASKED = DecodingStep("mode")
"""Marks an image whose mode the code has asked for. Only a conversion to RGB takes it back."""


def is_known_step(name: str) -> bool:
    return name in (*OPENERS, *CONVERTERS, *_METHODS, *_OPERATORS)


def _function(name: str) -> Callable[..., Any]:
    module, _, own = name.rpartition(".")
    function: Callable[..., Any] = getattr(importlib.import_module(module), own)
    return getattr(function, "ppa_original", function)


@dataclass(frozen=True)
class Decoder:
    """Makes of a file's bytes what a dataset's code makes of the file."""

    steps: tuple[DecodingStep, ...]

    def __call__(self, data: Any) -> Any:
        if isinstance(data, tuple):  # the dataset made this one itself, in another way
            return data[0]
        opener, *later = self.steps
        if opener.name == OPEN:
            image = opener(io.BytesIO(data))
        elif opener.name == IMREAD:
            image = _as_imread(opener, bytes(data))
        else:
            tensor = torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))
            image = opener._replace(name="torchvision.io.decode_image")(tensor)
        return functools.reduce(lambda value, step: step(value), later, image)


def _as_imread(imread: DecodingStep, data: bytes) -> Any:
    """What that call gives for a file with these bytes."""
    if data.startswith(_JPEG_START) and not data.endswith(_JPEG_END):
        data += _JPEG_END  # as libjpeg does for a file that is cut short, but not for bytes
    flags = (*imread.arguments, *dict(imread.keywords).values(), _IMREAD_COLOR)[:1]
    if (image := DecodingStep("cv2.imdecode", flags)(np.frombuffer(data, np.uint8))) is None:
        raise ValueError("OpenCV can't decode it")
    return image


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS) or type(value).__name__ == "ImageReadMode"


class FileDamage(enum.Enum):
    """A way in which a file can be bad. A dataset may deal with only one of them."""

    MISSING = enum.auto()
    NO_IMAGE = enum.auto()
    CUT_SHORT = enum.auto()
    """Pillow opens it, and fails once it needs the pixels."""


@dataclass
class Deferral:
    """The state of reading one item while `deferring`."""

    chosen: int | None
    """Which of the item's files to leave undecoded, counted from 0. None for all."""
    decodes: bool = False
    """Whether to do all for real as well, so that the code sees sizes and errors."""
    fails: bool = False
    """Whether one file is to seem bad."""
    damaged_file: int = 0
    damage: FileDamage = FileDamage.NO_IMAGE
    has_failed: bool = False
    """Whether the code has been shown that."""
    opened: int = 0
    refused: bool = False
    """Whether the code has tried more than a `PendingImage` allows, even if it caught the error."""
    images: list["PendingImage"] = field(default_factory=list)
    thread: int = field(default_factory=threading.get_ident)

    def refuse(self) -> NoReturn:
        self.refused = True
        raise TypeError("the image is not decoded yet")

    def fail(self, error: Exception) -> NoReturn:
        self.has_failed = True
        raise error


class _UnknownMode:
    """A pending image's mode. It is "not RGB", so `if image.mode != "RGB"` goes on to convert."""

    def __init__(self, deferral: Deferral) -> None:
        self._deferral = deferral

    def __eq__(self, other: object) -> bool:
        return False if type(other) is str and other == "RGB" else self._deferral.refuse()

    def __hash__(self) -> NoReturn:
        self._deferral.refuse()


def _is_ppas(frame: types.FrameType) -> bool:
    """Whether ppa's own code runs in a frame, or has asked an abstract class from there."""
    module = frame.f_globals.get("__name__", "")
    return _is_ppas(frame.f_back) if module == "abc" and frame.f_back else module[:4] == "ppa."


class PendingImage:
    """A token for an image that is not decoded: its file or its bytes, and the steps so far.

    It allows only more steps, so code that looks at the pixels fails and is not misled.
    """

    def __init__(self, deferral: Deferral, source: str | bytes, steps: Any, kind: type, real: Any):
        vars(self).update(_deferral=deferral, _source=source, _steps=steps, _kind=kind, _real=real)
        deferral.images.append(self)

    def ppa_recipe(self) -> tuple[str | bytes, tuple[DecodingStep, ...]]:
        return self._source, self._steps

    def _load(self) -> None:
        if self._real is FileDamage.CUT_SHORT:
            self._deferral.fail(OSError("image file is truncated"))

    def ppa_then(self, name: str, /, *arguments: Any, **keywords: Any) -> "PendingImage":
        step = DecodingStep(name, arguments, tuple(keywords.items()))
        if not _is_constant((arguments, step.keywords)):
            self._deferral.refuse()
        self._load()
        steps = self._steps
        if name == "convert" and steps[-1] == MODE_ASKED and arguments == ("RGB",):
            steps = steps[:-1]
        real, kind = step(self._real) if self._deferral.decodes else None, CONVERTERS.get(name)
        return PendingImage(self._deferral, self._source, (*steps, step), kind or self._kind, real)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by. torch's C++ would believe `Tensor` too, and crash."""
        kind: type = self._kind
        if kind is not torch.Tensor:
            return kind
        self._deferral.refused |= not _is_ppas(sys._getframe(1))
        return PendingImage

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS and hasattr(self._kind, name):
            return functools.partial(self.ppa_then, name)
        if self._kind is Image.Image and name in ("load", "close"):
            return getattr(self._real, name, self._load if name == "load" else lambda: None)
        if self._deferral.decodes and name in _SIZES:
            return getattr(self._real, name)
        if self._kind is Image.Image and name == "mode":
            vars(self)["_steps"] = (*self._steps, MODE_ASKED)
            return _UnknownMode(self._deferral)
        return self._deferral.refuse()

    def __enter__(self) -> "PendingImage":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def _refuse(self, *_: Any, **__: Any) -> Any:
        self._deferral.refuse()

    __eq__ = __bool__ = __hash__ = __setattr__ = __reduce_ex__ = _refuse


for _name in OPERATOR_METHODS:
    setattr(PendingImage, _name, PendingImage._refuse)
for _name in _OPERATORS:
    setattr(PendingImage, _name, functools.partialmethod(PendingImage.ppa_then, _name))


def _absolute(path: Any) -> str:
    """`abspath` alone would take `link/..` for the link's own folder."""
    return str(os.path.realpath(path) if ".." in str(path) else os.path.abspath(path))


def _file_or_bytes(given: Any) -> str | bytes | None:
    """The path or the contents of what an opener was given. None if it has neither."""
    if isinstance(given, str | os.PathLike):
        return _absolute(given)
    if type(given) is io.BytesIO and not given.tell():
        return given.getvalue()
    is_file = type(given) is io.BufferedReader and type(given.raw) is io.FileIO
    is_file = is_file and isinstance(given.name, str | os.PathLike) and not given.tell()
    return _absolute(given.name) if is_file else None


def _opened_damaged(deferral: Deferral, step: DecodingStep, source: str | bytes) -> Any:
    """What an opener gives or raises for a bad file."""
    if step.name == IMREAD:
        deferral.has_failed = True
        return None
    if step.name != OPEN:
        deferral.fail(RuntimeError("Unsupported image file"))
    if deferral.damage is FileDamage.NO_IMAGE:
        deferral.fail(UnidentifiedImageError("cannot identify image file"))
    if deferral.damage is FileDamage.MISSING and isinstance(source, str):
        deferral.fail(FileNotFoundError(source))
    return PendingImage(deferral, source, (step,), Image.Image, FileDamage.CUT_SHORT)


def _opened(deferral: Deferral, name: str, given: Any, *arguments: Any, **keywords: Any) -> Any:
    step, number = DecodingStep(name, arguments, tuple(keywords.items())), deferral.opened
    deferral.opened += 1
    source = _file_or_bytes(given) if deferral.chosen in (None, number) else None
    if source is None or not _is_constant((arguments, step.keywords)):
        return step(given)
    if deferral.fails and number == deferral.damaged_file:
        return _opened_damaged(deferral, step, source)
    if deferral.decodes and (real := step(given)) is None:
        return None
    return PendingImage(
        deferral, source, (step,), OPENERS[name], real if deferral.decodes else None
    )


def _intercepting(deferral: Deferral, name: str, original: Any) -> Any:
    def intercept(*arguments: Any, **keywords: Any) -> Any:
        if arguments and type(arguments[0]) is PendingImage and name in CONVERTERS:
            return arguments[0].ppa_then(name, *arguments[1:], **keywords)
        if arguments and name in OPENERS and deferral.thread == threading.get_ident():
            return _opened(deferral, name, *arguments, **keywords)
        return original(*arguments, **keywords)

    intercept.ppa_original = original  # type: ignore[attr-defined]
    return intercept


@contextlib.contextmanager
def deferring(
    deferral: Deferral, names: Collection[str], namespaces: Sequence[dict[str, Any]]
) -> Iterator[None]:
    """Intercepts these functions, in their modules and in namespaces that have imported them."""
    replaced = list[tuple[dict[str, Any], str, Any]]()
    try:
        for name in names:
            module, _, own = name.rpartition(".")
            if original := getattr(sys.modules.get(module), own, None):
                intercept = _intercepting(deferral, name, original)
                for namespace in (vars(sys.modules[module]), *namespaces):
                    if namespace.get(own) is original:
                        replaced.append((namespace, own, original))
                        namespace[own] = intercept
        yield
    finally:
        deferral.thread = 0  # for a module that has imported a stand-in meanwhile
        for namespace, own, original in replaced:
            namespace[own] = original
