"""Opening a video file with PyAV, and turning its frames into upright RGB pixels."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ppa.errors import BadValueError, import_extra
from ppa.ops.decoders.image_files import Pixels
from ppa.pipeline.lazy import StreamedFile

_OPEN_OPTIONS = {
    # Playlists are left out, since they would have FFmpeg open other files and URLs.
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,ivf,gif,dv,"
    "yuv4mpegpipe,h264,hevc,m4v,mpegvideo",
    "protocol_whitelist": "none",
}
_READ_BYTES = 2**16


class _FileCursor:
    """A file object for PyAV. A failed read ends the file, and is kept for `check` to raise."""

    def __init__(self, file: StreamedFile) -> None:
        self._file, self._at = file, 0
        self._error: BaseException | None = None

    def read(self, length: int) -> bytes:
        try:
            data = b"" if self._error else self._file.read(self._at, length)
        except BaseException as error:
            data, self._error = b"", error
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (place := offset + (0, self._at, self._file.size)[whence]) < 0:
            return -1
        self._at = place
        return place

    def tell(self) -> int:
        return self._at

    def check(self) -> None:
        if self._error:
            raise self._error from None


class OpenVideo:
    """The first video stream of an open file. It decodes on the calling thread."""

    def __init__(self, container: Any, cursor: _FileCursor, strict: bool) -> None:
        self.container, self._cursor = container, cursor
        streams = (it for it in container.streams.video if "attached_pic" not in _flags(it))
        self.stream: Any = next(streams, None)
        if self.stream is None:
            raise BadValueError("it has no video stream")
        if (codec := self.stream.codec_context) is None:
            raise BadValueError("FFmpeg has no decoder for its codec")
        self.codec = codec
        codec.thread_count = 1  # workers fill the cores
        codec.options = {"err_detect": "crccheck+explode"} if strict else {}

    def packets(self) -> Iterator[Any]:
        """The stream's packets from where it stands, without the empty ones."""
        for packet in self.container.demux(self.stream):
            self._cursor.check()
            if packet.is_corrupt:
                raise BadValueError("it is damaged, or ends early")
            if packet.size:
                yield packet
        self._cursor.check()

    def decode(self, packets: Iterator[Any]) -> Iterator[Any]:
        """The frames of these packets, in the order in which they are shown."""
        for packet in packets:
            yield from map(_intact, self.codec.decode(packet))
        yield from map(_intact, self.codec.decode(None))


def _flags(stream: Any) -> list[str]:
    return [flag.name for flag in stream.disposition]


def _intact(frame: Any) -> Any:
    if frame.is_corrupt:
        raise BadValueError("it has a damaged frame")
    return frame


@contextlib.contextmanager
def open_video(file: StreamedFile, strict: bool = True) -> Iterator[OpenVideo]:
    """Open a file, and turn FFmpeg's errors into `BadValueError`s while it is open.

    Unless it is `strict`, the decoder paints over damage.
    """
    av, cursor, reason = (
        import_extra("av", "video"),
        _FileCursor(file),
        "it is no video, or damaged",
    )
    try:
        with av.open(
            cursor, "r", container_options=_OPEN_OPTIONS, buffer_size=_READ_BYTES
        ) as container:
            reason = "it is damaged"
            yield OpenVideo(container, cursor, strict)
    except (av.FFmpegError, BadValueError) as error:
        cursor.check()
        if isinstance(error, BadValueError):
            raise
        raise BadValueError(f"{reason} ({error.strerror})") from None


def display_orientation(frame: Any) -> tuple[bool, bool, bool]:
    """How a player shows a frame: whether transposed, then upside down, and then mirrored."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    # A pixel at x, y is shown at ax + cy, bx + dy.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)


class RgbConverter:
    """Converts frames to RGB of one size, and turns them upright."""

    def __init__(self, height: int, width: int, orientation: tuple[bool, bool, bool]) -> None:
        """The size is that of the result. A frame of another size is scaled to it."""
        self._reformatter = import_extra("av.video.reformatter", "video").VideoReformatter()
        self._size = (height, width) if orientation[0] else (width, height)
        self._orientation = orientation

    def __call__(self, frame: Any) -> Pixels:
        rgb = self._reformatter.reformat(frame, *self._size, "rgb24", threads=1)
        pixels, (transposed, upside_down, mirrored) = rgb.to_ndarray(), self._orientation
        if any(self._orientation):
            pixels = pixels.view("V3")  # NumPy then moves a whole pixel at a time
            pixels = pixels.swapaxes(0, 1) if transposed else pixels
            pixels = pixels[:: -1 if upside_down else 1, :: -1 if mirrored else 1]
        return np.ascontiguousarray(pixels).view(np.uint8)
