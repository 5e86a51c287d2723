"""The video task: its dataset, and the stock loader that pipelines/video.yaml is compared with."""

import itertools
import random
from pathlib import Path

import av
import torch
from av.video.reformatter import VideoReformatter
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

VIDEOS, SECONDS, RATE = 32, 10, 30
FRAMES, STRIDE = 16, 4


def make_data(shared_data: Path, folder: Path, times: int = 1) -> Path:
    """Cut ten-second videos from the shared clips, into a class folder for each.

    They keep their clip's size, 640×360 or 768×432, and play at 30 frames a second. They are H.264
    with x264's default quality and B-frames, and a keyframe every two seconds, as streams have.
    """
    clips, count = sorted((shared_data / "video").glob("*.mp4")), SECONDS * RATE
    for number in range(VIDEOS):
        clip = clips[number % len(clips)]
        if (path := folder / clip.stem / f"{number:03d}.mp4").exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}")
        with av.open(clip) as source, av.open(partial, "w", format="mp4") as out:
            given = source.streams.video[0]
            start = number * (given.frames - count) // VIDEOS
            options = {"preset": "veryfast", "g": str(2 * RATE)}
            stream = out.add_stream(
                "libx264", RATE, options, width=given.width, height=given.height
            )
            for frame in itertools.islice(source.decode(given), start, start + count):
                # A new frame has neither the old one's time nor its picture type.
                copy = av.VideoFrame.from_ndarray(frame.to_ndarray(format="yuv420p"), "yuv420p")
                out.mux(stream.encode(copy))
            out.mux(stream.encode())
        partial.rename(path)
        for copy in range(1, times):
            path.with_stem(f"{number:03d}-{copy}").hardlink_to(path)
    return folder


class RandomClips(Dataset):
    """Seeks to the keyframe before a random clip, and converts only the clip's frames to RGB.

    It is spared the resize that pipelines/video.yaml has only so that its frames can be stored.
    """

    def __init__(self, data: Path) -> None:
        self.paths = sorted(data.glob("*/[!.]*.mp4"))
        self.classes = sorted({path.parent.name for path in self.paths})
        self.transform = v2.Compose(
            [
                v2.RandomResizedCrop(224),  # on uint8 with the channels last: torch's fastest path
                v2.RandomHorizontalFlip(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.45] * 3, [0.225] * 3, inplace=True),
            ]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def read_clip(self, path: Path) -> torch.Tensor:
        """Time × height × width × 3. The frame rate is taken to be constant."""
        with av.open(path) as container:
            stream, converter, frames = container.streams.video[0], VideoReformatter(), []
            stream.codec_context.thread_count = 1  # the workers fill the cores
            ticks = 1 / (stream.average_rate * stream.time_base)
            first = random.randint(0, max(stream.frames - (FRAMES - 1) * STRIDE - 1, 0))
            container.seek(stream.start_time + int(first * ticks), stream=stream)
            for frame in container.decode(stream):
                if round((frame.pts - stream.start_time) / ticks) >= first + len(frames) * STRIDE:
                    rgb = converter.reformat(frame, format="rgb24", threads=1)
                    frames.append(torch.from_numpy(rgb.to_ndarray()))
                    if len(frames) == FRAMES:
                        break
        return torch.stack(frames + frames[-1:] * (FRAMES - len(frames)))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.paths[index]
        clip = self.transform(tv_tensors.Video(self.read_clip(path).permute(0, 3, 1, 2)))
        return clip.as_subclass(torch.Tensor).transpose(0, 1), self.classes.index(path.parent.name)


def stock_loader(data: Path, batch_size: int, workers: int) -> DataLoader:
    """Batches of N×3×16×224×224 floats, and their labels."""
    return DataLoader(
        RandomClips(data),
        batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
