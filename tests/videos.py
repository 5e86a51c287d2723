"""Videos for tests, encoded with PyAV, and their frames as a plain sequential decode gives them."""

import io
from fractions import Fraction

import av
import numpy as np

import ppa

SIZE = 48, 64
CLIP = {"random_clip": {"frames": 4, "stride": 3}}
VIDEO_STAGES = [
    "decode_video",
    {"resize": {"size": 36}},
    CLIP,
    {"random_resized_crop": {"size": 32}},
    "random_flip",
    {"normalize": {"mean": [0.45, 0.4, 0.35], "std": [0.22, 0.23, 0.24]}},
]


def scene(seed, count, size=SIZE):
    """Frames that pan over a texture, so that codecs predict them from each other."""
    height, width = size
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4 + 1, 96, 3), np.uint8)
    texture = coarse.repeat(4, 0).repeat(4, 1)[:height]
    for number in range(count):
        frame = texture.take(np.arange(number, number + width), 1, mode="wrap")
        frame[:8, :8] = number * 7 % 256
        yield frame


def encode_video(
    frames,
    container="mp4",
    codec="libx264",
    options=None,
    *,
    times=None,
    display=None,
    muxing=None,
    pixel_format="yuv420p",
):
    """`times` are in 25ths of a second. `display` is degrees, and whether to mirror."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, container_options=muxing or {}) as output:
        stream = output.add_stream(codec, 25, {"g": "12", "threads": "1", **(options or {})})
        stream.codec_context.pix_fmt = pixel_format
        if display:
            stream.set_display_rotation(*display)
        for number, pixels in enumerate(frames):
            if not number:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number if times is None else int(times[number])
            frame.time_base = Fraction(1, 25)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def sequential(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([it.to_ndarray(format="rgb24") for it in container.decode(video=0)])


def write_videos(folder, count=8):
    """Of several lengths and sizes. The first is shorter than `CLIP`."""
    for number in range(count):
        path = folder / ("walk", "run")[number % 2] / f"{number:02d}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        size = (48, 64) if number % 3 else (70, 44)
        path.write_bytes(encode_video(scene(number, 7 + 9 * number, size)))
    return folder


def video_pipeline(folder, stages=VIDEO_STAGES):
    source = {"path": folder, "field": "video", "labels": "folders"}
    return ppa.Pipeline(name="clips", source=source, stages=stages)
