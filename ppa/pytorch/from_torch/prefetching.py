"""Turns the work of timm's `PrefetchLoader` and of its collate functions into stages.

Normalising, and erasing that comes straight after it, join the dataset's transforms. Mixing, and
erasing that follows it or spares a part of the batch, become batch stages.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torchvision import transforms

from ppa.ops.erasing import RandomErasing
from ppa.pipeline.definitions import Stage
from ppa.pipeline.kinds import BatchMap
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch.from_torch import libraries
from ppa.pytorch.from_torch.libraries import timm
from ppa.pytorch.from_torch.libraries.timm_loader import Prefetcher, PrefetchingCollate
from ppa.pytorch.from_torch.libraries.torchvision import update_joint_transform
from ppa.pytorch.from_torch.stand_ins import agree

_HALF_PRECISION = 2**-6
"""The relative error of three steps in bfloat16."""


class BatchErasing(BatchMap, in_specs=False):
    """Erases in each image of a batch apart. With `splits`, it spares the first such part."""

    key = "batch_erasing"
    work = "augment"

    erasing: RandomErasing
    splits: int = 0

    @property
    def declared_random(self) -> bool:
        return True

    def apply(self, batch: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        images = batch[str(self.field)]
        for image in images[len(images) // self.splits if self.splits > 1 else 0 :]:
            self.erasing.apply_in_place(image, rng.random(self.erasing.draws))
        return {}


@dataclass(frozen=True)
class PrefetcherStages:
    """What gives a `PrefetchLoader`'s batches without it and its collate function."""

    dataset: Any
    """It gives normalised images."""
    batch_stages: Mapping[str, Stage]
    """By the name of the class that each replaces."""

    def added_to(self, pipeline: Pipeline) -> Pipeline:
        """The pipeline of `dataset`, with the batch stages."""
        assert pipeline.origin is not None
        said = "The PrefetchLoader's work is done by stages"
        said += (
            f", with ppa's ops for {', '.join(self.batch_stages)}." if self.batch_stages else "."
        )
        origin = replace(
            pipeline.origin,
            collate=None,
            batch_container=tuple,
            swapped=(*pipeline.origin.swapped, *self.batch_stages),
            summary=f"{pipeline.origin.summary} {said}".lstrip(),
        )
        return replace(
            pipeline, stages=(*pipeline.stages, *self.batch_stages.values()), origin=origin
        )


def _are_close(ours: Any, theirs: Any, needs_classes: bool) -> bool:
    (images, labels), (wanted, wanted_labels) = ours, theirs
    error = 1e-5 if wanted.dtype == torch.float32 else _HALF_PRECISION
    return (
        (images.shape, labels.dtype) == (wanted.shape, wanted_labels.dtype)
        and torch.allclose(images, wanted.float(), rtol=error, atol=error)
        and torch.equal(labels, wanted_labels)
        and (labels.ndim == 1 or not needs_classes)
    )


def prefetcher_stages(
    prefetcher: Prefetcher, dataset: Any, compares: bool
) -> PrefetcherStages | None:
    """The stages that do what the prefetcher does, if any can. With `compares`, that is checked."""
    from timm.data.loader import fast_collate

    collate, reference = prefetcher.timm_loader.loader.collate_fn, prefetcher.on_cpu(None)
    mixes = timm.class_name(collate) == "FastCollateMixup" and libraries.mixing_op(collate)
    transform = prefetcher.normalizing(vars(dataset).get("transform") or [])
    if transform is None or not (mixes or collate is fast_collate):
        return None
    stages = {"FastCollateMixup": mixes} if mixes else {}
    if (erasing := reference.random_erasing) and (mixes or erasing.num_splits > 1):
        if not (swap := libraries.swap_for([erasing], torch.zeros(3, 1, 1))):
            return None
        stages["RandomErasing"] = BatchErasing(erasing=swap.op, splits=erasing.num_splits)
        reference.random_erasing = None
    elif erasing:
        transform = transforms.Compose([transform, erasing])
    normalized = copy.copy(dataset)
    normalized.transform = transform
    update_joint_transform(normalized, transform)
    is_same = not compares or agree(
        dataset,
        lambda index: data.default_collate([normalized[index]]),
        lambda index: PrefetchingCollate(fast_collate, reference)([dataset[index]]),
        lambda ours, theirs: _are_close(ours, theirs, bool(mixes)),
    )
    return PrefetcherStages(normalized, stages) if is_same else None
