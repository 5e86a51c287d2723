"""How far ppa's nearest op is from each transform that `from_torch` does not swap."""

import os

import numpy as np
import torch
from common import arguments, jpegs_in, log, save
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import InterpolationMode, v2

import ppa

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the internet
PHOTOS, ANGLE = 100, (17, 17)


def on_tensors(transform):
    return lambda image: transform(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0)


def on_arrays(transform):
    return lambda image: transform(image=image)["image"]


def cases() -> dict[str, tuple]:
    import albumentations as album
    import cv2

    found = {}
    for name in ("nearest", "bicubic"):
        theirs = v2.Resize((224, 224), InterpolationMode(name))
        found[f"tensors: Resize, {name}"] = (
            ppa.Resize(size=(224, 224), interpolation=name),
            on_tensors(theirs),
        )
    for name in ("nearest", "bilinear"):
        theirs = v2.RandomRotation(ANGLE, InterpolationMode(name))
        found[f"tensors: RandomRotation, {name}"] = (
            ppa.RandomRotation(degrees=ANGLE, interpolation=name),
            on_tensors(theirs),
        )
    theirs = {
        "Resize, cubic": (
            ppa.Resize(size=(224, 224), interpolation="bicubic"),
            album.Resize(224, 224, cv2.INTER_CUBIC),
        ),
        "CenterCrop": (ppa.CenterCrop(size=64), album.CenterCrop(64, 64)),
        "Rotate": (
            ppa.RandomRotation(degrees=ANGLE, interpolation="bilinear"),
            album.Rotate(ANGLE, p=1),
        ),
        "hue 0.1": (ppa.Hue(factor=0.1), album.ColorJitter(0, 0, 0, (0.1, 0.1), p=1)),
        "saturation 0.2": (ppa.Saturation(factor=0.2), album.ColorJitter(0, 0, (0.2, 0.2), 0, p=1)),
        "Equalize": (ppa.Equalize(), album.Equalize(p=1)),
    }
    return found | {
        f"albumentations: {name}": (op, on_arrays(it)) for name, (op, it) in theirs.items()
    }


def main() -> None:
    args, results = arguments(__doc__, "differences").parse_args(), {}
    images = [np.array(pil_loader(path)) for path in jpegs_in(args.data)[:PHOTOS]]
    for name, (op, original) in cases().items():
        levels = [
            np.abs(op.apply(it, np.zeros(op.draws)).astype(int) - np.asarray(original(it)))
            for it in images
        ]
        share = float(np.mean([(it > 1).mean() for it in levels]))
        results[name] = {
            "largest": int(max(it.max() for it in levels)),
            "share_past_one_level": share,
        }
        log(f"{name}: up to {results[name]['largest']} levels; {share:.4%} of values past one")
    save(args.out, {"photos": len(images), "transforms": results})


if __name__ == "__main__":
    main()
