"""A loader's position in its epochs: where it has got to, and where its next pass starts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ppa.engine.batcher import EpochCursor
from ppa.engine.draws import UInt64s
from ppa.engine.grouped_sampler import GroupedSampler
from ppa.engine.sampler import BatchTask, EpochSampler
from ppa.errors import InputError, UncountedError
from ppa.pytorch.epoch_order import EpochHistory, EpochOrder, Order
from ppa.pytorch.opened_pipeline import OpenedPipeline
from ppa.pytorch.samplers import (
    START_AN_EPOCH,
    DistributedOrder,
    TorchSamplerOrder,
    chain_checksum,
    require_same_order,
)


@dataclass(frozen=True)
class EpochPosition:
    """An epoch, and how far into it a loader has got."""

    epoch: int = 0
    batches: int = 0
    """How many have been given, since any change that `history` holds."""
    cursor: EpochCursor = field(default_factory=EpochCursor)
    length: int | None = None
    """What `batches` is at the epoch's end, if that is known."""
    history: EpochHistory | None = None
    checksum: int | None = 0
    """A hash of the samples that a DataLoader's sampler has given so far. None if not known."""
    generators: list[Any] | None = None
    """The states of that sampler's own generators at the epoch's start."""
    sampler_epoch: int | None = None
    """What its `set_epoch` had been given by then. Some samplers count on by themselves."""
    distributed: DistributedOrder | None = None
    """Its order, if it is a `DistributedSampler`."""

    @property
    def steps(self) -> int:
        """How many batches the epoch has given, of any size."""
        return self.batches + sum(it.batches for it in (self.history.parts if self.history else ()))

    @property
    def is_at_end(self) -> bool:
        return self.length is not None and self.steps > 0 and self.batches >= self.length

    def after(self, cursor: EpochCursor, ids: UInt64s) -> "EpochPosition":
        """The position one batch further on."""
        checksum = None if self.checksum is None else chain_checksum(self.checksum, ids)
        return replace(self, batches=self.batches + 1, cursor=cursor, checksum=checksum)


class EpochProgress:
    """Keeps a loader's position from batch to batch, and from pass to pass."""

    def __init__(self) -> None:
        self.next = EpochPosition()
        """Where the next pass starts."""
        self.reached = self.previous = self.next
        """The positions after the last batch handed over, and before it."""
        self.looks_ahead = False
        """Whether the last batch handed over is held by a framework, and not yet trained on."""
        self.is_epoch_set = False
        """Whether the next pass's epoch has been asked for, and not just counted or restored."""
        self._sampler_epoch: int | None = 0

    @property
    def position(self) -> EpochPosition:
        """The one to save."""
        return self.previous if self.looks_ahead else self.reached

    def start_from(self, position: EpochPosition) -> None:
        self.next = self.reached = self.previous = position
        self.looks_ahead = False

    def restore(self, position: EpochPosition, epochs: EpochOrder) -> None:
        self.start_from(position)
        self.is_epoch_set, self._sampler_epoch = False, epochs.sampler_epoch

    def set_epoch(self, epoch: int, epochs: EpochOrder) -> None:
        self._go_to(epoch)
        if sampling := epochs.sampling:
            sampling.set_epoch(epoch)
            self._sampler_epoch = sampling.own_epoch()

    def _go_to(self, epoch: int) -> None:
        self.start_from(self.next if epoch == self.next.epoch else EpochPosition(epoch))
        self.is_epoch_set = True

    def follow_sampler(self, epochs: EpochOrder) -> None:
        """A script may call `set_epoch` on its sampler, and not on the loader."""
        if (epoch := epochs.sampler_epoch) != self._sampler_epoch:
            self._sampler_epoch = epoch
            if epoch is not None and epoch >= 0:
                self._go_to(epoch)

    def counted_batches(self, epochs: EpochOrder) -> int:
        """The next batch's number, for a framework that ends an epoch at `len(loader)`."""
        start = self.next
        if start.history is None:
            return start.batches
        whole = epochs.count_batches(epochs.order())
        left = epochs.count_batches(epochs.order(start.epoch, start.history)) - start.batches
        if left > whole:
            raise InputError(
                f"what is left of the epoch needs {left} batches, and the framework would stop "
                f"after the {whole} of a whole epoch. {START_AN_EPOCH}"
            )
        return whole - left

    def begin_pass(self, opened: OpenedPipeline) -> tuple[Iterator[BatchTask], EpochPosition]:
        """The tasks that are left of the next epoch, and all that is known of where they start."""
        epochs, stream = opened.epochs, opened.stream
        self.follow_sampler(epochs)
        origin = opened.pipeline.origin  # timm's `MultiEpochsDataLoader` sets the epoch by itself
        if getattr(origin and origin.loader, "sets_sampler_epoch", False):
            self.set_epoch(self.next.epoch, epochs)
        order = epochs.order(self.next.epoch, self.next.history)
        start = replace(self.next, length=known_length(order, epochs))
        if isinstance(order, EpochSampler):
            whole = order.drop_last and stream.engine.is_one_to_one
            whole &= not stream.engine.batcher.only_stacks  # whose tasks hold several batches
            tasks = order.tasks(start.epoch, stream.task_size, start.cursor.rows, whole)
        elif isinstance(order, GroupedSampler):  # by batches, which all ranks have as many of
            tasks = order.tasks(start.epoch, start.batches)
        else:
            tasks, start = _sampler_tasks(order, start, epochs)
        self.reached, self.next, self.is_epoch_set = start, EpochPosition(start.epoch + 1), False
        return tasks, start


def known_length(order: Order, epochs: EpochOrder) -> int | None:
    """How many batches this rank gets, if that is known without running a sampler."""
    if isinstance(order, TorchSamplerOrder) and order.sampling.gives_batches and order.batch_size:
        return None
    with contextlib.suppress(UncountedError):
        return epochs.count_batches(order)
    return None


def _sampler_tasks(
    order: TorchSamplerOrder, start: EpochPosition, epochs: EpochOrder
) -> tuple[Iterator[BatchTask], EpochPosition]:
    """A DataLoader's sampler is run from the epoch's start, and must give what it gave before."""
    epochs.sampler_generators.restore(start.generators or [])
    start = replace(
        start,
        generators=epochs.sampler_generators.states(held_only=True),
        sampler_epoch=epochs.sampler_epoch,
        distributed=epochs.distributed,
    )
    tasks, checksum = order.tasks(start.epoch), 0
    for _, task in zip(range(start.batches), tasks, strict=False):
        checksum = chain_checksum(checksum, order.ids[task.rows])
    require_same_order(checksum, start.checksum)
    return tasks, replace(start, checksum=checksum)
