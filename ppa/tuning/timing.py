"""Timing the user's own DataLoader, and ppa's loader in turns with it."""

import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ppa import machine
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.errors import InputError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import BATCH_SIZE
from ppa.progress import Progress
from ppa.pytorch.distributed import local_world_size
from ppa.pytorch.frameworks.prepared import PREPARED
from ppa.pytorch.from_torch.streams.webdataset import loader_in
from ppa.pytorch.loader import Loader
from ppa.stats import median_with_interval
from ppa.tuning.decisions import MIN_GAIN, LoaderGain
from ppa.tuning.stand_in import StandIn

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 7
_TURN_SHARE = 0.03
"""Of the budget, how long one loader is timed at a time."""
_STUCK_S, _MOST_MISSES = 600.0, 5


def cores_of_rank() -> int | None:
    """This rank's share of the cores, if other ranks take some and it can be kept to its own."""
    share = machine.cpus_for_rank(local_world_size())
    return share if share < machine.usable_cpus() and machine.can_pin() else None


def _epochs(loader: Iterable[Any]) -> Iterator[None]:
    """A None for each batch, epoch after epoch. A bad sample is left for the script to meet."""
    batches, misses = iter(loader), 0
    while misses < _MOST_MISSES:
        try:
            next(batches)
        except StopIteration:
            batches, misses = iter(loader), misses + 1
        except Exception:
            if (misses := misses + 1) == _MOST_MISSES:
                raise
        else:
            misses = 0
            yield None
    raise InputError("the loader gives no batch.")


def _batches_per_s(loader: Iterable[Any], workers: int, seconds: float) -> float:
    """The rate after the workers' first batches. Workers finish together, so it counts waves."""
    batches, wave, count = _epochs(loader), max(workers, 1), 0
    list(itertools.islice(batches, wave))
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or not count:
        count += len(list(itertools.islice(batches, wave)))
    return count / elapsed


def _mean_batch_size(dataloader: Any) -> float:
    if dataloader.batch_size or dataloader.batch_sampler is None:
        return dataloader.batch_size or 1
    with RandomGenerators(dataloader.batch_sampler).borrowed():
        first = itertools.islice(dataloader.batch_sampler, BATCH_SIZE)
        return statistics.fmean([len(list(batch)) for batch in first] or [1])


@dataclass(frozen=True)
class LoaderTimer:
    """Times whole loaders on the whole dataset, in subprocesses that leave the user's as it was."""

    pipeline: Pipeline
    stand_in: StandIn
    budget_s: float

    def original(self) -> float:
        """The samples a second of the user's DataLoader, with its own workers and sampler."""

        def make() -> tuple[Iterable[Any], int]:
            origin = self.pipeline.origin
            assert origin is not None
            if self.stand_in.is_stream:  # this is a fork, so the user's own is not changed
                loader, inner = self.stand_in.original, loader_in(self.stand_in.original)
            else:
                # What accelerate has wrapped around it would start a collective in the fork.
                loader = inner = copy.copy(getattr(origin.loader, "base_dataloader", origin.loader))
            if inner is not None:
                inner._iterator, inner.pin_memory = None, False  # CUDA fails in a fork
            timed = origin.prefetcher.as_timed(loader) if origin.prefetcher else loader
            return timed, origin.loader.num_workers

        return self._time(make)

    def against_original(self, open_loader: Callable[[], Loader], progress: Progress) -> LoaderGain:
        """Time both in paired rounds, and in more of those while the gain is in doubt."""

        def make() -> tuple[Iterable[Any], int]:
            PREPARED.pop(loader := open_loader(), None)  # or its batches would go to a GPU
            return loader, loader.workers

        progress.begin("Timing it against your DataLoader", _FEWEST_ROUNDS)
        ours, theirs = list[float](), list[float]()
        timed: Callable[[], float] = functools.partial(self._time, make)
        turns = [(ours, timed), (theirs, self.original)]
        for number in range(1, _MOST_ROUNDS + 1):
            for rates, timed in turns if number % 2 else reversed(turns):
                rates.append(timed())
            progress.advance(1)
            ratio = median_with_interval([a / b for a, b in zip(ours, theirs, strict=True)])
            if number >= _FEWEST_ROUNDS and (ratio.low > MIN_GAIN or ratio.high < MIN_GAIN):
                break
        return LoaderGain(
            samples_per_s=statistics.median(ours),
            original_samples_per_s=statistics.median(theirs),
            ratio=ratio,
            basis="measured",
        )

    def _time(self, make: Callable[[], tuple[Iterable[Any], int]]) -> float:
        assert self.pipeline.origin is not None
        dataloader, cores = self.pipeline.origin.loader, cores_of_rank()
        seconds = _TURN_SHARE * self.budget_s

        def run() -> float:
            loader, workers = make()
            with machine.pin_to_cpus(cores):
                return _batches_per_s(loader, workers, seconds) * _mean_batch_size(dataloader)

        return run_in_subprocess(run, self.pipeline.start_method, seconds + _STUCK_S)
