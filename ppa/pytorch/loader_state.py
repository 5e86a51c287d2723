"""A loader's `state_dict`, which resumes an epoch, also with another world size or batch size."""

import base64
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ppa.engine.batcher import EpochCursor
from ppa.engine.sampler import EpochPart
from ppa.errors import InputError, require_int
from ppa.pytorch.epoch_order import EpochHistory, EpochOrder
from ppa.pytorch.epoch_progress import EpochPosition, known_length
from ppa.pytorch.samplers import START_AN_EPOCH, DistributedOrder
from ppa.store.values import deserialize_value, serialize_value

State = Mapping[str, Any]
_SHARING = ("world_size", "batch_size", "in_batches")
"""The settings that only cut an epoch up, and so may change within it."""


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
    """`counted` says that each row gives one sample, so that any rank's state serves for all."""
    history = position.history
    shuffle = history.shuffle if history else epochs.shuffle
    state = {"epoch": position.epoch, "batches": position.batches, **position.cursor._asdict()}
    state |= epochs.settings(counted) | {"length": position.length, "order": epochs.digest(shuffle)}
    if history:
        state["earlier"] = {"shuffle": shuffle, "parts": list(map(asdict, history.parts))}
    if shuffle is None:
        at_start = position.sampler_epoch
        distributed = history.distributed if history else position.distributed
        state["sampler"] = {
            "rank": epochs.ranks.rank,
            "epoch": epochs.sampler_epoch if at_start is None else at_start,
            "distributed": distributed and list(distributed),
            "checksum": position.checksum,
            "generators_at_start": _encoded(position.generators),
            "generators": _encoded(epochs.sampler_generators.states(held_only=True)),
        }
    return state


def from_state_dict(state: State, epochs: EpochOrder, counted: bool) -> EpochPosition:
    """The position that a state holds. A DataLoader's sampler is put back as it then was."""
    state = {"in_batches": False, **state}
    changed = _changed_sharing(state, epochs, counted)
    keys = ("epoch", "batches", *EpochCursor._fields)
    epoch, batches, *cursor = (require_int(key, state.get(key), least=0) for key in keys)
    begun = _history(state)
    history = begun if begun.parts else None
    position = EpochPosition(epoch, batches, EpochCursor(*cursor), state.get("length"), history)
    if position.steps and "order" in state and state["order"] != epochs.digest(begun.shuffle):
        raise InputError(
            "the state was saved with other samples, weights or shards, so this epoch has another "
            f"order, and samples would be lost and repeated. {START_AN_EPOCH}"
        )
    position = _with_sampler_restored(position, state.get("sampler"), epochs)
    if not changed:
        return replace(position, distributed=begun.distributed)
    fresh = EpochPosition(epoch, checksum=None, generators=position.generators)
    if not position.steps:
        return fresh
    if position.is_at_end and counted and (epochs.even or state["world_size"] == 1):
        length = epochs.count_batches(epochs.order())
        return replace(fresh, batches=length, cursor=EpochCursor(epochs.samples), length=length)
    _require_resharable(state, begun, epochs, counted)
    if not counted:  # its cursor counts this rank's samples, whatever batches they were in
        return position
    if batches:
        sampler = state.get("sampler") or {}
        given = {name: state[name] for name in _SHARING}
        part = EpochPart(batches, **given, rank=sampler.get("rank", 0))
        begun = replace(
            begun, parts=(*begun.parts, replace(part, checksum=sampler.get("checksum")))
        )
    return replace(fresh, history=begun, length=known_length(epochs.order(epoch, begun), epochs))


def _changed_sharing(state: State, epochs: EpochOrder, counted: bool) -> bool:
    """Whether the epoch is now cut up in another way. Any other change of settings is refused."""
    settings = epochs.settings(counted)
    changed = [name for name, value in settings.items() if state.get(name) != value]
    allowed = {name for name in _SHARING if name in state}
    # Many scripts have a DistributedSampler only while there are several ranks.
    is_either_torchs = None in (state.get("shuffle"), settings["shuffle"])
    if "world_size" in changed and is_either_torchs and epochs.has_plain_sampler:
        allowed.add("shuffle")
    if state.get("batches") == 0 or "world_size" in changed:
        allowed |= {"rank"} if not counted and state.get("rank") is not None else set()
    if refused := [name for name in changed if name not in allowed]:
        name = refused[0]
        raise InputError(
            f"the state was saved with {name}={state.get(name)!r}, and this loader has "
            f"{settings[name]!r}. {START_AN_EPOCH}"
        )
    return bool(changed)


def _history(state: State) -> EpochHistory:
    earlier = state.get("earlier") or {"shuffle": state.get("shuffle"), "parts": []}
    distributed = (state.get("sampler") or {}).get("distributed")
    parts = tuple(EpochPart(**part) for part in earlier["parts"])
    return EpochHistory(earlier["shuffle"], distributed and DistributedOrder(*distributed), parts)


def _with_sampler_restored(
    position: EpochPosition, saved: State | None, epochs: EpochOrder
) -> EpochPosition:
    position = replace(position, checksum=None)
    if not (saved and (sampling := epochs.sampling)):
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


def _require_resharable(
    state: State, begun: EpochHistory, epochs: EpochOrder, counted: bool
) -> None:
    """Refuses a change after which nothing could tell what is left of the epoch."""
    other_ranks, sampling = state["world_size"] != epochs.ranks.world_size, epochs.sampling
    if not counted and (other_ranks or begun.shuffle is None):
        reason = "a filter or an expansion runs online, so only each rank knows how far it had got"
    elif begun.shuffle is not None or sampling is None:
        return
    elif begun.distributed:
        if epochs.has_plain_sampler:
            return
        reason = "the epoch began with a DistributedSampler, and this loader has another sampler"
    elif other_ranks and sampling.own_ranks():
        name = type(sampling.sampler).__name__
        reason = f"the DataLoader's {name} takes each rank's share in a way of its own"
    elif sampling.gives_batches and (state["batch_size"] is None) != (epochs.batch_size is None):
        reason = "only one of the two loaders keeps the batch sampler's own batches"
    else:
        return
    raise InputError(
        f"the state was saved within an epoch with world_size={state['world_size']} and "
        f"batch_size={state['batch_size']}, and ppa can't share out the rest anew: {reason}. "
        f"{START_AN_EPOCH}"
    )
