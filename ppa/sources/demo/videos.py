"""Generating videos for the demo: a camera pans over a scene, through which a patch moves."""

import io

import numpy as np
from PIL import Image

from ppa.errors import import_extra
from ppa.sources.demo.images import photo

_HEIGHT, _WIDTH, _PATCH = 288, 352, 64
_RATE, _FRAMES = 25, 100


def video(random: np.random.Generator) -> bytes:
    """Four seconds of H.264 in an MP4, with B-frames and a keyframe every two seconds."""
    av, file = import_extra("av", "video"), io.BytesIO()
    scene = np.asarray(Image.open(io.BytesIO(photo(random))))
    room = np.subtract(scene.shape[:2], (_HEIGHT, _WIDTH))
    camera = np.linspace(random.uniform(0, room), random.uniform(0, room), _FRAMES).astype(int)
    ends = random.uniform(0, (_HEIGHT - _PATCH, _WIDTH - _PATCH), (2, 2))
    path = np.linspace(ends[0], ends[1], _FRAMES).astype(int)
    with av.open(file, "w", format="mp4") as container:
        options = {"preset": "veryfast", "g": str(2 * _RATE), "threads": "1"}
        stream = container.add_stream("libx264", _RATE, options, height=_HEIGHT, width=_WIDTH)
        for (top, left), (y, x) in zip(camera, path, strict=True):
            pixels = scene[top : top + _HEIGHT, left : left + _WIDTH].copy()
            pixels[y : y + _PATCH, x : x + _PATCH] = 255 - scene[:_PATCH, :_PATCH]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
