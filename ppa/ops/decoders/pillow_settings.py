"""Copies Pillow's process-wide settings to another process, and lifts its pixel limit."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from PIL import Image, ImageFile, PngImagePlugin

R = TypeVar("R")

_SETTINGS = {
    "LOAD_TRUNCATED_IMAGES": ImageFile,
    "MAX_IMAGE_PIXELS": Image,
    "MAX_TEXT_CHUNK": PngImagePlugin,
    "MAX_TEXT_MEMORY": PngImagePlugin,
}

_limit_lock = threading.Lock()
# A fork must inherit neither a held lock nor a lifted limit.
os.register_at_fork(
    before=_limit_lock.acquire,
    after_in_parent=_limit_lock.release,
    after_in_child=_limit_lock.release,
)


@contextlib.contextmanager
def pixel_limit(pixels: int) -> Iterator[None]:
    """Let Pillow decode up to `pixels`. It has no limit but a global one, so threads take turns."""
    with _limit_lock:
        if (before := Image.MAX_IMAGE_PIXELS) is not None:
            Image.MAX_IMAGE_PIXELS = max(before, pixels)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def _is_plugin(factory: Any) -> bool:
    return not getattr(factory, "__module__", "").startswith("PIL.")


class PillowSettings:
    """A snapshot of how this process reads images: Pillow's limits, flags and registered plugins.

    A spawned worker does not run the user's script, so it would otherwise have Pillow's defaults.
    """

    def __init__(self) -> None:
        with _limit_lock:
            self._values = {name: getattr(module, name) for name, module in _SETTINGS.items()}
        self._openers = {name: it for name, it in Image.OPEN.items() if _is_plugin(it[0])}
        self._decoders = {name: it for name, it in Image.DECODERS.items() if _is_plugin(it)}
        self._order = list(Image.ID)

    def apply(self) -> None:
        for name, value in self._values.items():
            setattr(_SETTINGS[name], name, value)
        Image.DECODERS.update(self._decoders)
        if self._openers:
            Image.init()  # first, since a plugin may take the place of one of Pillow's own
            for name, (factory, accept) in self._openers.items():
                Image.register_open(name, factory, accept)
            Image.ID[:] = dict.fromkeys(it for it in self._order + Image.ID if it in Image.OPEN)


class WithPillowSettings(Generic[R]):
    """Wraps a function for another process, where it first applies this one's Pillow settings."""

    def __init__(self, function: Callable[..., R]) -> None:
        self._settings, self._function = PillowSettings(), function

    def __call__(self, *arguments: Any) -> R:
        self._settings.apply()
        return self._function(*arguments)
