"""MixUp, which blends the samples of a batch in pairs (Zhang et al., 2018)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field

from ppa.errors import BadValueError
from ppa.pipeline.definitions import Count, Positive
from ppa.pipeline.fields import ImageTensor, describe
from ppa.pipeline.kinds import BatchMap


class MixUp(BatchMap):
    """Blends each sample with the one before it in the batch, and makes the labels soft.

    As in torchvision, the whole batch has one weight, drawn from Beta(`alpha`, `alpha`).
    """

    key = "mixup"
    work = "augment"
    accepts = (ImageTensor,)

    classes: Count
    alpha: Positive = Field(1.0, description="a number above zero")

    @property
    def declared_random(self) -> bool:
        return True

    def apply(self, batch: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        images, labels = batch.get(str(self.field)), batch.get("label")
        if not isinstance(images, np.ndarray) or images.dtype.kind != "f":
            raise BadValueError(f"it needs an array of floats, but got {describe(images)}")
        if f"{self.field}_length" in batch:
            raise BadValueError("its images differ in size; crop or resize them first")
        if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu" or labels.ndim != 1:
            raise BadValueError('it needs a class number in the "label" of each sample')
        if not 0 <= labels.min() <= labels.max() < self.classes:
            worst = labels.max() if labels.min() >= 0 else labels.min()
            raise BadValueError(f"there is a label {worst}, but classes is {self.classes}")
        weight = rng.beta(self.alpha, self.alpha)
        soft = np.zeros((len(labels), self.classes), np.float32)
        soft[np.arange(len(labels)), labels] = 1
        for array in (images, soft):
            _blend_with_previous(array, weight)
        return {"label": soft}


def _blend_with_previous(array: Any, weight: float) -> None:
    """In place, and a sample at a time, so that no second batch is needed."""
    last, part = array[-1].copy(), np.empty_like(array[0])
    for slot in reversed(range(len(array))):
        np.multiply(array[slot - 1] if slot else last, 1 - weight, out=part)
        array[slot] *= weight
        array[slot] += part
