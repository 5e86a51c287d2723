"""Trying a grouping stage on a few samples, to refuse early what would fail during training."""

import numpy as np

from ppa.engine.grouped_sampler import GroupedSampler, oversized_samples
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sample_sizes import SampleSizes
from ppa.engine.sampler import BatchTask, EpochSampler
from ppa.errors import InputError
from ppa.pipeline.grouping import Grouping, Sizes, grouping_among
from ppa.pipeline.pipeline import Pipeline

_SAMPLES, _EPOCHS = 16, 3


def require_bounded_sizes(
    pipeline: Pipeline, stage: Grouping, index: SampleIndex, sizes: Sizes, start_method: str | None
) -> None:
    """Refuse random stages that make samples larger than a capped batch has room for."""
    drawn = [it.name for it in SampleSizes(pipeline, stage).stages if pipeline.is_random(it)]
    known = np.flatnonzero(~np.isnan(sizes))
    rows = known[np.argsort(index.catalog.ids[known])[:_SAMPLES]]
    for epoch in range(_EPOCHS) if drawn and stage.has_cap else ():
        found = SampleSizes(pipeline, stage, epoch).measure(index, 1, start_method, rows)
        for place in np.flatnonzero(found > stage.sort_keys(sizes[rows])):
            raise InputError(
                f"{' or '.join(drawn)} changes lengths at random: {index.catalog.key(rows[place])} "
                f"came out as {sizes[rows[place]]:,.0f} and as {found[place]:,.0f}. So that "
                f"max_total holds, give {stage.name} a stretch of the largest factor divided by "
                "the smallest."
            )


def tasks_to_check(pipeline: Pipeline, index: SampleIndex) -> list[BatchTask]:
    """A few samples as one batch, or as the batches that a grouping stage makes of them."""
    rows, stage = np.arange(len(index)), grouping_among(pipeline.batch_stages)
    if not stage:
        return [BatchTask(0, rows)]
    if pipeline.recounting(index.start):  # only a store can be grouped
        return []
    sizes = SampleSizes(pipeline, stage).measure(index, 1)
    for error in oversized_samples(stage, sizes, index, rows).values():
        raise error
    require_bounded_sizes(pipeline, stage, index, sizes, None)
    return list(GroupedSampler(EpochSampler(index.catalog.ids), stage, sizes, None).tasks(0))
