"""The `Loader` that `tune` returns, which behaves as its DataLoader does where the two differ."""

import contextlib
import functools
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppa.errors import StoreError
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch.distributed import RankInfo, UnknownRankError
from ppa.pytorch.loader import Loader
from ppa.pytorch.options import Sharding
from ppa.tuning.stand_in import StandIn, has_several_ranks, next_seed


class TunedLoader(Loader):
    """A `Loader` that stands in for a DataLoader in a script that knows nothing of ppa.

    It shards only by the DataLoader's sampler, or when a framework would have sharded that. It goes
    on without its store once the dataset has changed, and it has the DataLoader's other attributes.
    """

    def __init__(
        self, pipeline: Pipeline, store: Path | None, stand_in: StandIn, **defaults: Any
    ) -> None:
        self._is_seed_given = "seed" in stand_in.options
        self._shared_seed: int | None = None
        """The one to take when the ranks share the samples. None once that has been settled."""
        # A stream's store holds every rank's share, so that is left to `Loader` to divide.
        self._is_unsharded = not stand_in.is_stream
        defaults["seed"] = stand_in.own_seed
        super().__init__(pipeline, store, **defaults | stand_in.options)

    def _start(self, pipeline: Pipeline) -> None:
        if self._is_unsharded:
            self._is_unsharded = False  # for a copy, which has any framework's sharding already
            self._change("order", sharding=Sharding(RankInfo()))
        super()._start(pipeline)

    def _change(self, options: str, **changes: Any) -> None:
        """Change some of the `order` or `reading` options with which the pipeline is opened."""
        changed = {options: replace(self._open.keywords[options], **changes)}
        self._open = functools.partial(self._open, **changed)

    def share_seed(self, seed: int) -> None:
        """Set the seed for as soon as the ranks share the samples, and so need the same order."""
        self._shared_seed = None if self._is_seed_given else seed
        with contextlib.suppress(UnknownRankError):  # then a framework will say
            self._follow_shared_seed()

    def _shard(self, sharding: Sharding) -> None:
        super()._shard(sharding)
        self._follow_shared_seed()

    def _follow_shared_seed(self) -> None:
        if self._shared_seed is not None and self.world_size > 1:
            self._settle_seed(next_seed(self._shared_seed, self.rank))

    def _settle_seed(self, seed: int) -> None:
        self._shared_seed = None
        if seed != self.seed:
            self.seed = seed
            self._change("order", seed=seed)
            self._opened.close()
            self._opened = self._open(self._pipeline)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state` with its seed, unless one was given or each rank needs its own."""
        needs_own = self.world_size == 1 and has_several_ranks()
        if isinstance(seed := state.get("seed"), int) and not (self._is_seed_given or needs_own):
            self._settle_seed(seed)
        super().load_state_dict(state)

    def _refresh(self) -> None:
        try:
            super()._refresh()
        except StoreError as error:
            reading = self._open
            self._change("reading", store=None)
            try:
                super()._refresh()
            except Exception:  # such as a stream, which needs its store
                self._open = reading
                raise error from None
            cause = str(error).split(". ")[0]
            warnings.warn(f"{cause}. So the loader goes on without it.", stacklevel=2)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        return getattr(self._dataloader, name)
