"""MixUp (Zhang et al., 2018) and CutMix (Yun et al., 2019), which mix samples in pairs."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ppa.errors import BadValueError
from ppa.ops.kernels import mixing
from ppa.pipeline.definitions import Count, Positive, Probability
from ppa.pipeline.fields import ImageTensor, describe
from ppa.pipeline.kinds import BatchMap
from ppa.pipeline.video import VideoTensor

Floats = NDArray[np.float32]


def _blend(images: Floats, alpha: float, rng: np.random.Generator) -> float:
    """Blend each image with the one before it. Returns the weight of its own."""
    weight = rng.beta(alpha, alpha)
    rows = images.reshape(len(images), -1)
    mixing.blend_with_previous(
        rows, np.float32(weight), np.float32(1 - weight), mixing.spare_block()
    )
    return weight


def _paste(images: Floats, alpha: float, rng: np.random.Generator) -> float:
    """Paste into each image a box from the one before it. Returns the share that is its own."""
    half, spans = math.sqrt(1 - rng.beta(alpha, alpha)) / 2, []
    for side in images.shape[-2:]:
        centre, reach = int(rng.integers(side)), int(half * side)
        spans.append(slice(max(centre - reach, 0), min(centre + reach, side)))
    boxes = images[..., spans[0], spans[1]]
    last = boxes[-1].copy()
    for slot in reversed(range(len(boxes))):
        boxes[slot] = boxes[slot - 1] if slot else last
    return float(1 - last.size / images[0].size)


class _Mixing(BatchMap):
    """The base of the ops that mix each sample with the one before it, and make the labels soft.

    As in torchvision, one draw serves the whole batch.
    """

    work = "augment"
    accepts = (ImageTensor, VideoTensor)
    misaligns = "mixes images and their labels only. Mix both in a batch stage of your own"

    classes: Count
    alpha: Positive = Field(1.0, description="a number above zero")
    """Each sample's own share is drawn from Beta(`alpha`, `alpha`)."""
    p: Probability = 1.0
    """The chance that a batch is mixed. Its labels are soft either way."""
    smoothing: Probability = Field(0.0, description="a number from 0 to 1")
    """The share of each label that is spread evenly over all classes."""

    @property
    def declared_random(self) -> bool:
        return True

    @abstractmethod
    def _mix(self, images: Floats, rng: np.random.Generator) -> float:
        """Mix the images in place. Returns the weight of each one's own label."""

    def apply(self, batch: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        images, labels = batch.get(str(self.field)), batch.get("label")
        if not isinstance(images, np.ndarray) or images.dtype.kind != "f" or images.ndim < 3:
            raise BadValueError(f"it needs images of floats, but got {describe(images)}")
        if f"{self.field}_length" in batch:
            raise BadValueError("its images differ in size; crop or resize them first")
        if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu" or labels.ndim != 1:
            raise BadValueError('it needs a class number in the "label" of each sample')
        if not 0 <= labels.min() <= labels.max() < self.classes:
            worst = labels.max() if labels.min() >= 0 else labels.min()
            raise BadValueError(f"there is a label {worst}, but classes is {self.classes}")
        images = np.require(images, np.float32, ["C", "W"])
        weight = self._mix(images, rng) if self.p == 1 or rng.random() < self.p else 1.0
        soft = np.full((len(labels), self.classes), self.smoothing / self.classes, np.float32)
        for share, own in ((weight, labels), (1 - weight, np.roll(labels, 1))):
            soft[np.arange(len(labels)), own] += share * (1 - self.smoothing)
        return {str(self.field): images, "label": soft}


class MixUp(_Mixing):
    """Blends each image with the one before it in the batch, and makes the labels soft.

    With `cutmix_alpha`, a share `switch_p` of the batches get CutMix instead, as in timm.
    """

    key = "mixup"

    cutmix_alpha: Positive | None = Field(None, description="a number above zero")
    switch_p: Probability = 0.5

    def _mix(self, images: Floats, rng: np.random.Generator) -> float:
        if self.cutmix_alpha and rng.random() < self.switch_p:
            return _paste(images, self.cutmix_alpha, rng)
        return _blend(images, self.alpha, rng)


class CutMix(_Mixing):
    """Pastes into each image a box from the one before it, and makes the labels soft."""

    key = "cutmix"

    def _mix(self, images: Floats, rng: np.random.Generator) -> float:
        return _paste(images, self.alpha, rng)
