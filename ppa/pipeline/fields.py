"""The types of a sample's fields, which are known before any stage runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ppa.errors import BadValueError
from ppa.pipeline.lazy import StreamedFile


@dataclass(frozen=True)
class FieldType:
    """The type of a field at one point of a pipeline. Each subclass is a kind of value."""

    description: ClassVar[str] = "any value"
    made_by: ClassVar[str] = ""
    """The op that gives such values, for an error to suggest."""
    ndim: ClassVar[int] = 0
    """How many axes every value has, or 0 if that is not fixed."""
    is_sequence: ClassVar[bool] = False
    """Whether its values differ in length by nature, wherever they come from."""

    shape: tuple[int | None, ...] = ()
    """None stands for an axis whose length differs between samples."""
    guessed: bool = False
    """It descends from a value of unknown type, so None may also be a length that is fixed."""

    def __str__(self) -> str:
        """As `describe` gives a value, with ? for a length that varies."""
        shape = "×".join(str(length or "?") for length in self.shape)
        return f"{getattr(self, 'dtype', None) or self.description} {shape}".rstrip()

    @classmethod
    def convert(cls, value: Any) -> Any:
        """The value as ops of this type take it, or None if it is of another type."""
        return value

    @property
    def batch_dtype(self) -> str | None:
        """The wider dtype that its values are given as they are loaded, if any."""
        return None

    @property
    def padding(self) -> int:
        """What fills up its shorter values in a batch. A dtype that can't hold that gets 0."""
        return 0

    @property
    def ragged_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.shape) if length is None]

    @property
    def ragged_axes_are_known(self) -> bool:
        return not self.guessed or self.is_sequence

    def check(self, value: Any) -> Any:
        """A value from a user's code, converted. Raises `BadValueError` if it has another type."""
        if type(self) is Unknown:
            return value
        converted = coerce(value, [type(self)])
        lengths = zip(self.shape, np.shape(converted) if self.shape else (), strict=False)
        if any(declared not in (None, length) for declared, length in lengths):
            shape = "×".join(str(length or "?") for length in self.shape)
            raise BadValueError(f"it needs the shape {shape}, but got {describe(value)}")
        return converted


class Unknown(FieldType):
    """The type of a field that is not known until run time, as from a table or a user's function.

    An op checks each one as it takes it.
    """


class Bytes(FieldType):
    """The contents of a file."""

    description = "encoded bytes"

    @classmethod
    def convert(cls, value: Any) -> Any:
        return value if isinstance(value, bytes | memoryview | StreamedFile) else None


class Text(FieldType):
    """A string."""

    description, made_by = "text", "html_text or decode_text"

    @classmethod
    def convert(cls, value: Any) -> Any:
        return value if isinstance(value, str) else None


class Array(FieldType):
    """A C-contiguous NumPy array of numbers. Subclasses fix its dtype and its axes."""

    description = "an array"
    dtype: ClassVar[str | None] = None
    convertible: ClassVar[str] = "biuf"
    """NumPy's letters for the kinds of dtype that are converted to `dtype`."""

    @classmethod
    def convert(cls, value: Any) -> Any:
        array = as_array(value)
        if array is None or array.dtype.kind not in cls.convertible:
            return None
        if cls.ndim not in (0, array.ndim):
            return None
        if cls.dtype and array.dtype != cls.dtype:
            require_exact(array, cls.dtype)
        # Writeable too, or numba would compile each kernel a second time.
        return np.require(array, cls.dtype, ["C", "W"])


class Raster(Array):
    """An image in either layout: the base of `Image` and `ImageTensor`."""

    description, ndim = "an image", 3
    channel_axis: ClassVar[int]

    @property
    def channels(self) -> int | None:
        return self.shape[self.channel_axis]

    @property
    def size(self) -> tuple[int | None, int | None]:
        """Height and width."""
        height, width = (n for axis, n in enumerate(self.shape) if axis != self.channel_axis)
        return height, width

    def with_size(self, height: int | None, width: int | None) -> Self:
        shape = [height, width]
        shape.insert(self.channel_axis, self.channels)
        return replace(self, shape=tuple(shape))


class Image(Raster):
    """8-bit pixels: height × width × channels, with one channel or three."""

    description, made_by, dtype, channel_axis = "8-bit pixels", "decode_image", "uint8", 2

    @classmethod
    def convert(cls, value: Any) -> Any:
        if getattr(value, "mode", "L") not in ("RGB", "L") and hasattr(value, "getpixel"):
            return None
        array = as_array(value)
        if array is None or array.dtype != np.uint8 or not array.size:
            return None
        array = array[:, :, None] if array.ndim == 2 else array
        return super().convert(array) if array.shape[2:] in ((1,), (3,)) else None


class ImageTensor(Raster):
    """An image of float32: channels × height × width."""

    description, made_by, dtype, channel_axis = "a normalised tensor", "normalize", "float32", 0
    convertible = "f"

    @classmethod
    def convert(cls, value: Any) -> Any:
        array = super().convert(value)
        if array is not None and array.shape[2] in (1, 3) and array.shape[0] > 4:
            raise BadValueError(f"floats need their channels first, but it got {describe(value)}")
        return array


@dataclass(frozen=True)
class Audio(Array):
    """A waveform of one channel."""

    description, made_by, dtype, ndim = "a waveform", "decode_audio", "float32", 1
    convertible, is_sequence = "f", True

    rate: int | None = None
    """Samples a second."""


class Spectrogram(Array):
    """Frames × frequency bins."""

    description, made_by, dtype, ndim = "a spectrogram", "log_mel", "float32", 2
    convertible, is_sequence = "f", True


class Tokens(Array):
    """A text's token numbers."""

    description, made_by, dtype, ndim = "token numbers", "tokenize", "int32", 1
    convertible, is_sequence = "iu", True

    @property
    def batch_dtype(self) -> str:
        return "int64"


class Embeddings(Array):
    """A vector for each token."""

    description, made_by, dtype, ndim = "embeddings", "embed", "float32", 2
    convertible, is_sequence = "f", True


class Signal(Array):
    """Measurements over time: channels × samples."""

    description, made_by, dtype, ndim = "channels of samples", "decode_hdf5", "float64", 2
    convertible = "iuf"


class ImageWindow(NamedTuple):
    """What a crop, resize or flip does to one image: it cuts a window, resizes it, and flips it."""

    image_size: tuple[int, int]
    """Sizes are height and width."""
    corner: tuple[int, int]
    """The window's top and left. Where it lies outside the image, the image is padded."""
    size: tuple[int, int]
    output_size: tuple[int, int]
    flipped_axis: int | None = None
    padding_mode: str = "constant"
    """As `numpy.pad` names it."""

    @classmethod
    def whole(cls, size: tuple[int, int]) -> "ImageWindow":
        """The window that changes nothing."""
        return cls(size, (0, 0), size, size)


class ImageWarp(NamedTuple):
    """What a rotation, an affine or a perspective op does to one image."""

    image_size: tuple[int, int]
    output_size: tuple[int, int]
    matrix: tuple[float, ...]
    """a to h: the output's point x, y shows the image's (ax + by + c, dx + ey + f) ÷ (gx + hy + 1).

    The first pixel's centre is at 0.5, 0.5.
    """


ImageMove = ImageWindow | ImageWarp


@dataclass(frozen=True)
class Annotation(Array, ABC):
    """A field that describes an image, such as a mask. Crops, resizes and flips move it too."""

    image: str | None = None
    """The field that it describes. By default, the source's."""

    @abstractmethod
    def move(self, value: Any, window: ImageWindow) -> Any:
        """The value that describes the image once `window` has been applied to that."""

    def warp(self, value: Any, warp: ImageWarp) -> Any:
        """The same for a rotation, an affine or a perspective op."""
        raise BadValueError(f"{type(self).__name__} has no method warp, so it can't follow that")

    def follow(self, value: Any, moves: Sequence[ImageMove]) -> Any:
        """The value after several ops in a row. A subclass may do those in one pass."""
        for it in moves:
            value = self.warp(value, it) if isinstance(it, ImageWarp) else self.move(value, it)
        return value

    def for_image_size(self, height: int | None, width: int | None) -> Self:
        """Its type once the image has this size."""
        return self


Fields = Mapping[str, FieldType]
"""The type of each field of a sample."""

ANY = Unknown(guessed=True)

OTHER_FIELDS = "*"
"""Among a sample's fields, it stands for those that only running the pipeline will show."""


def image_size(image: NDArray[Any]) -> tuple[int, int]:
    """The height and width of an `Image`'s or an `ImageTensor`'s value, or of a video's frames."""
    height, width = image.shape[-3:-1] if image.dtype == np.uint8 else image.shape[-2:]
    return height, width


def as_array(value: Any) -> NDArray[Any] | None:
    try:
        return None if isinstance(value, bytes | memoryview | str) else np.asarray(value)
    except (TypeError, ValueError):
        return None


def coerce(value: Any, types: Sequence[type[FieldType]]) -> Any:
    """The value converted to the first of `types` that fits. Raises `BadValueError` if none."""
    for kind in types:
        if (converted := kind.convert(value)) is not None or kind is FieldType:
            return converted
    needs = " or ".join(kind.description for kind in types)
    raise BadValueError(f"it needs {needs}, but got {describe(value)}")


def require_exact(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """The array, if `dtype` can hold its integers. Floats may be rounded."""
    if array.dtype.kind in "iu" and array.size:
        is_float = np.dtype(dtype).kind == "f"
        most = 2 ** (np.finfo(dtype).nmant + 1) if is_float else np.iinfo(dtype).max
        if abs(worst := max(int(array.min()), int(array.max()), key=abs)) > most:
            raise BadValueError(f"it has the number {worst}, which {dtype} can't hold exactly")
    return array


def describe(value: Any) -> str:
    """A value's type and shape in a few words, as in `uint8 224×224×3`."""
    if isinstance(value, StreamedFile):
        return "bytes"
    if hasattr(value, "getpixel"):
        return f"PIL {value.mode} {value.height}×{value.width}"
    if isinstance(value, memoryview) or not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return "bytes" if isinstance(value, memoryview) else type(value).__name__
    return f"{value.dtype} {'×'.join(map(str, value.shape))}".rstrip()
