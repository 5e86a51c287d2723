"""Image programs: the lists of pixel kernels that ops ask for, once their draws are known."""

from ppa.errors import BadValueError
from ppa.native import FunctionPointer
from ppa.ops.kernels.windows import MAX_PIXELS
from ppa.ops.kernels.write import CALL_HEADER


class ImageProgram:
    """The kernel calls for some images, as a flat list of numbers that native code runs.

    Python only picks the kernels and their parameters. One native call then does the work for
    several images, without the GIL and with their pixels in the core's cache.
    """

    def __init__(self) -> None:
        self.numbers: list[float] = []
        self.height = self.width = self.channels = 0
        """Of the current image, after the calls so far."""
        self.image_bytes = self.work_bytes = 0
        """The most that any call writes, and the most scratch memory that any needs."""

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def begin(self, height: int, width: int, channels: int) -> int:
        """Start on another image. Returns where its calls will start."""
        self.height, self.width, self.channels = height, width, channels
        return len(self.numbers)

    def end(self) -> None:
        self.numbers.append(0)

    def reshape(self, height: int, width: int, channels: int | None = None) -> None:
        """Say that the next call's output has another shape than its input."""
        if height * width > max(MAX_PIXELS, self.height * self.width):
            before = f"{self.width}×{self.height}"
            raise BadValueError(f"its {before} pixels would grow to {width}×{height}")
        self.height, self.width, self.channels = height, width, channels or self.channels
        self.image_bytes = max(self.image_bytes, height * width * self.channels)

    def reserve(self, work_bytes: int) -> None:
        """Ask for scratch memory for the next call. Every call has 4 kB without asking."""
        self.work_bytes = max(self.work_bytes, work_bytes)

    def call(self, kernel: FunctionPointer, *parameters: float) -> None:
        length = CALL_HEADER + len(parameters)
        self.numbers += (kernel.address, length, self.height, self.width, self.channels)
        self.numbers += parameters
