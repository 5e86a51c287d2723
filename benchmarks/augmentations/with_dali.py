"""The recipes in DALI on the CPU. A step that a sample doesn't draw is skipped, not masked."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from epochs import MEAN, STD, Epochs, dali_epochs
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug import rand_augment, trivial_augment
from stored_pixels import StoredPixels

from .definitions import BLUR_SIGMA, SOLARIZE_THRESHOLD, Recipe, View

LINEAR = types.INTERP_LINEAR


def _around(middle: float, reach: float) -> Any:
    return fn.random.uniform(range=(middle - reach, middle + reach))


def _chance(p: float) -> Any:
    return True if p == 1 else p > 0 and fn.random.coin_flip(probability=p, dtype=types.BOOL)


def _crop(images: Any, view: View) -> Any:
    size = (view.size, view.size)
    if view.rotation:  # it computes only the centre crop
        angle = _around(0, view.rotation)
        return fn.rotate(images, angle=angle, size=size, fill_value=0, interp_type=LINEAR)
    interpolation = types.INTERP_CUBIC if view.bicubic else LINEAR
    return fn.random_resized_crop(
        images, size=size, random_area=view.scale, interp_type=interpolation, antialias=True
    )


def _policy(images: Any, view: View) -> Any:
    if view.policy == "trivial_augment":
        return trivial_augment.trivial_augment_wide(images, fill_value=0, interp_type=LINEAR)
    # timm applies each of two ops half of the time, so one on average. DALI has no bicubic warp.
    return rand_augment.rand_augment(images, n=1, m=27, interp_type=LINEAR)


def _jitter(images: Any, view: View) -> Any:
    """All four changes as one matrix, where the original makes a pass for each."""
    brightness, contrast, saturation, hue = view.jitter
    return fn.color_twist(
        images,
        brightness=_around(1, brightness),
        contrast=_around(1, contrast),
        saturation=_around(1, saturation),
        hue=_around(0, 360 * hue) if hue else 0,
    )


def _gray(images: Any) -> Any:
    gray = fn.color_space_conversion(images, image_type=types.RGB, output_type=types.GRAY)
    return fn.color_space_conversion(gray, image_type=types.GRAY, output_type=types.RGB)


def _solarize(images: Any) -> Any:
    table = [float(it if it < SOLARIZE_THRESHOLD else 255 - it) for it in range(256)]
    return fn.lookup_table(images, keys=list(range(256)), values=table, dtype=types.UINT8)


def _erase(images: Any) -> Any:
    """On bytes, and never with noise, both of which are cheaper than the original."""
    return fn.erase(
        images,
        anchor=fn.random.uniform(range=(0, 0.5), shape=2),
        shape=fn.random.uniform(range=(0.15, 0.6), shape=2),
        axis_names="HW",
        normalized=True,
    )


def _view(images: Any, view: View) -> Any:
    images = _crop(images, view)
    if view.policy:
        images = _policy(images, view)
    if view.jitter and _chance(view.jitter_p):
        images = _jitter(images, view)
    if _chance(view.gray_p):
        images = _gray(images)
    if _chance(view.blur_p):  # with as many taps as each sigma needs, which is fewer on average
        images = fn.gaussian_blur(images, sigma=fn.random.uniform(range=BLUR_SIGMA))
    if _chance(view.solarize_p):
        images = _solarize(images)
    if _chance(view.erase_p):
        images = _erase(images)
    return fn.crop_mirror_normalize(
        images,
        mean=[255 * value for value in MEAN],
        std=[255 * value for value in STD],
        mirror=0 if view.rotation else fn.random.coin_flip(),
        dtype=types.FLOAT,
        output_layout="CHW",
    )


def _shuffled_batches(pixels: StoredPixels, batch_size: int) -> Iterator[list[np.ndarray]]:
    random = np.random.default_rng(0)
    order = itertools.chain.from_iterable(
        random.permutation(len(pixels)) for _ in itertools.count()
    )
    while True:
        yield [pixels[position][0] for position in itertools.islice(order, batch_size)]


def on_pixels(recipe: Recipe, folder: Path, batch_size: int, workers: int, passes: int) -> Epochs:
    pixels = StoredPixels(folder, lambda array: array)
    source = _shuffled_batches(pixels, batch_size)

    @pipeline_def(
        batch_size=batch_size, num_threads=workers, device_id=None, seed=0, enable_conditionals=True
    )
    def define() -> Any:
        # Views of the mapped file, with no copy: faster than its reader of NumPy files.
        images = fn.external_source(source, no_copy=True, layout="HWC", dtype=types.UINT8)
        return tuple([_view(images, view) for view in recipe.views])

    steps = passes * len(pixels) // batch_size
    return dali_epochs(define(), steps, lambda views: views if len(views) > 1 else views[0])
