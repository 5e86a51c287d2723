"""The public function that swaps a DataLoader for the fastest loader that can stand in for it."""

import functools
from pathlib import Path
from typing import Any

from ppa import flags
from ppa.api.pipelines import from_torch
from ppa.errors import InputError
from ppa.flags import Quantity, StrPath
from ppa.reporting.console import make_console, print_line
from ppa.reporting.progress import show_progress
from ppa.tuning.collector import garbage_collection
from ppa.units import parse_size, parse_time


def tune(
    dataloader: Any,
    store: StrPath = "store",
    *,
    storage: Quantity | None = None,
    budget: Quantity = "60s",
    swap: bool = True,
    quiet: bool = False,
    **options: Any,
) -> Any:
    """The fastest loader that gives what a DataLoader gives, or that itself if none is 10% faster.

    The first run profiles the dataset and builds what pays. Later runs reuse that, and bring it up
    to date. With several ranks, one for each file system builds while the others wait.

    Args:
        dataloader: A torch DataLoader. It is left as it is.
        store: A local folder for all that is kept. Several datasets can share it.
        storage: The most that its stores may take together, such as "200GB".
        budget: About how long to profile. Building takes what it takes.
        swap: With False, your own transforms run in place of ppa's ops for them.
        quiet: Print nothing.
        **options: Those of `Loader`, such as `seed` and `device`. With one that changes the
            batches, as `device` does, the result is always a `Loader`.
    """
    with garbage_collection(enabled=False):
        from ppa.reporting.tuning import describe_tuning
        from ppa.storage.locations import parse_location
        from ppa.tuning.ranks import is_first_rank
        from ppa.tuning.stand_in import StandIn
        from ppa.tuning.tune import tune
        from ppa.tuning.tuner import TuneRequest

        if not isinstance(folder := parse_location(store), Path) or store is None:
            raise InputError(f"store must be a local folder, not {store}. ppa.build takes a URL.")
        request = TuneRequest(
            StandIn(dataloader, {name: it for name, it in options.items() if it is not None}),
            functools.partial(from_torch, dataloader, swap=swap, quiet=True),
            folder.expanduser(),
            0 if storage == 0 else flags.parse_optional("storage", parse_size, storage),
            flags.parse_value("budget", parse_time, budget),
            functools.partial(show_progress, quiet),
        )
        outcome = tune(request)
        if is_first_rank() and not quiet:
            for line in describe_tuning(outcome):
                print_line(make_console(), line)
        return dataloader if outcome.loader is None else outcome.loader
