"""A loader's position in its epochs, and the `state_dict` that saves and resumes it."""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from ppa.engine.batcher import EpochCursor
from ppa.engine.draws import UInt64s
from ppa.engine.sampler import BatchTask
from ppa.errors import InputError, require_int
from ppa.pytorch.epoch_order import EpochOrder
from ppa.store.values import deserialize_value, serialize_value

_START_AN_EPOCH = "Make the loader as it was, or start an epoch with set_epoch."


@dataclass(frozen=True)
class EpochPosition:
    """An epoch, and how far into it a loader has got."""

    epoch: int = 0
    batches: int = 0
    cursor: EpochCursor = field(default_factory=EpochCursor)
    checksum: int | None = 0
    """A hash of the samples that a DataLoader's sampler has given so far. None if not known."""
    generators: list[Any] | None = None
    """The states of that sampler's own generators at the epoch's start."""

    def after(self, cursor: EpochCursor, ids: UInt64s) -> "EpochPosition":
        """The position one batch further on."""
        checksum = None if self.checksum is None else _checksum(self.checksum, ids)
        return EpochPosition(self.epoch, self.batches + 1, cursor, checksum, self.generators)


def _checksum(before: int, ids: UInt64s) -> int:
    return xxhash.xxh32_intdigest(ids.tobytes(), before)


def skip_done_batches(
    tasks: Iterator[BatchTask], start: EpochPosition, ids: UInt64s
) -> tuple[Iterator[BatchTask], int]:
    """Skips a torch sampler's tasks up to `start`. Returns the rest, and the skipped ones' hash."""
    checksum = 0
    for _, task in zip(range(start.batches), tasks, strict=False):
        checksum = _checksum(checksum, ids[task.rows])
    if start.checksum not in (None, checksum):
        raise InputError(
            "the DataLoader's sampler does not give the order that it gave when the state was "
            f"saved, so samples would be lost and repeated. {_START_AN_EPOCH}"
        )
    return tasks, checksum


def _encoded(states: list[Any] | None) -> list[str] | None:
    if not states:
        return None
    flat, dtype, _ = serialize_value(states)
    return [dtype, base64.b64encode(flat.data).decode()]


def _decoded(saved: list[str] | None) -> list[Any] | None:
    return saved and deserialize_value(
        np.frombuffer(base64.b64decode(saved[1]), np.uint8), saved[0], ()
    )


def to_state_dict(position: EpochPosition, epochs: EpochOrder, counted: bool) -> dict[str, Any]:
    state = {"epoch": position.epoch, "batches": position.batches, **position.cursor._asdict()}
    state |= epochs.settings(counted) | {"order": epochs.digest()}
    if epochs.sampling and epochs.shuffle is None:
        state["sampler"] = {
            "rank": epochs.ranks.rank,
            "epoch": epochs.sampler_epoch,
            "checksum": position.checksum,
            "generators_at_start": _encoded(position.generators),
            "generators": _encoded(epochs.sampler_generators.states(held_only=True)),
        }
    return state


def from_state_dict(state: Mapping[str, Any], epochs: EpochOrder, counted: bool) -> EpochPosition:
    """The position that a state holds. A DataLoader's sampler is put back as it then was."""
    for name, value in epochs.settings(counted).items():
        if state.get(name) != value:
            raise InputError(
                f"the state was saved with {name}={state.get(name)!r}, and this loader has "
                f"{value!r}. {_START_AN_EPOCH}"
            )
    keys = ("epoch", "batches", *EpochCursor._fields)
    epoch, batches, *cursor = (require_int(key, state.get(key), least=0) for key in keys)
    if batches and state.get("order", epochs.digest()) != epochs.digest():
        raise InputError(
            "the state was saved with other samples, weights or shards, so this epoch has another "
            f"order, and samples would be lost and repeated. {_START_AN_EPOCH}"
        )
    position = EpochPosition(epoch, batches, EpochCursor(*cursor), checksum=None)
    if not ((saved := state.get("sampler")) and (sampling := epochs.sampling)):
        return position
    if saved["epoch"] not in (None, sampling.own_epoch()):
        sampling.set_epoch(saved["epoch"])
    # Frameworks give every rank the state of the first.
    if saved["rank"] == epochs.ranks.rank:
        position = replace(position, checksum=saved["checksum"])
    elif sampling.own_ranks():  # whose generators may be seeded apart
        return position
    epochs.sampler_generators.restore(_decoded(saved["generators"]) or [])
    return replace(position, generators=_decoded(saved["generators_at_start"]))
