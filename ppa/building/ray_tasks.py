"""Building shards as Ray tasks. A shard's name is its checksum, so a task may well run twice."""

import contextlib
import itertools
import pickle
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np

from ppa import machine
from ppa.building import ray_user_code
from ppa.building.sharding import BuildTally, ShardBuilder, ShardPlan
from ppa.engine.draws import UInt64s
from ppa.errors import Error, InputError
from ppa.ops.decoders.pillow_settings import WithPillowSettings
from ppa.progress import Progress
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.storage import durable
from ppa.storage.locations import Location, Url, storage_path

RETRIES = 5
_TASKS_PER_CPU, _POLL_S, _STOP_S = 2, 1.0, 5.0

_builder_by_token: dict[Location, ShardBuilder] = {}
"""In a worker, the latest build's, by its token."""


@dataclass(frozen=True)
class _TaskInput:
    """What one task is sent of the source. Its records stay behind, and only their rows go."""

    listing: SourceListing
    rows: Positions | None
    stamps: UInt64s
    cuts: Positions

    @classmethod
    def of(cls, sharder: ShardBuilder, lot: ShardPlan) -> "_TaskInput":
        own = sharder.listing.take(lot.positions)
        rows = own.records.rows if own.records else None
        return cls(replace(own, records=None), rows, sharder.stamps[lot.positions], lot.cuts)


class _CancellableProgress(Progress):
    """Ends a task once the driver has removed the token."""

    def __init__(self, token: Location) -> None:
        self._token, self._look_at = token, 0.0

    def advance(self, amount: float) -> None:
        if time.monotonic() >= self._look_at:
            if not self._token.exists():
                raise Error(f"{self._token} was removed during the build. Build again.")
            self._look_at = time.monotonic() + _POLL_S


def _return_errors(work: Callable[..., Any], *arguments: Any) -> Any:
    """Returns a foreseen error, since Ray prints any raised one that nobody has asked for."""
    try:
        return work(*arguments)
    except (Error, OSError) as error:
        return error


def _require_shared_paths(token: Location, source: str | None = None) -> None:
    """Refuse if this node does not have what the driver has."""
    node = f"the Ray node {platform.node()}"
    try:
        if not token.exists():
            remedy = (
                "Give every node the same endpoint, such as AWS_ENDPOINT_URL."
                if isinstance(token, Url)
                else "Name a folder that all nodes mount at that path, or a URL."
            )
            raise InputError(f"it does not share --out {token.parent}. {remedy}")
        if source and not storage_path(source).exists():
            raise InputError(f"it can't find {source}. Put the source where all nodes can.")
    except InputError as error:
        raise InputError(f"{node} can't take part: {error}") from None


def _check_node(token: Location, source: str | None) -> dict[str, str]:
    _require_shared_paths(token, source)
    return machine.library_versions()


def _build_shard(
    token: Location,
    sent: tuple[ray_user_code.PackageSources, bytes],
    share: _TaskInput,
    max_rejects: int | None,
) -> tuple[list[Location], BuildTally]:
    if token not in _builder_by_token:
        _require_shared_paths(token)  # a node may have joined since the check
        _builder_by_token.clear()
        ray_user_code.make_importable(sent[0])
        _builder_by_token[token] = pickle.loads(sent[1])
    whole, tally = _builder_by_token[token], BuildTally(max_rejects, _CancellableProgress(token))
    records = whole.listing.records and replace(whole.listing.records, rows=share.rows)  # type: ignore[arg-type]
    own = replace(whole, listing=replace(share.listing, records=records), stamps=share.stamps)
    lot = ShardPlan(np.arange(len(share.listing)), share.cuts)
    # One thread, in a process that is Ray's own, so users' stages need none apart.
    return own.write([lot], (), tally, workers=1, in_processes=False), tally


class RayShardScheduler:
    def __init__(self, ray: Any, progress: Progress) -> None:
        self._ray, self._progress = ray, progress

    def write(
        self, sharder: ShardBuilder, lots: Sequence[ShardPlan], tally: BuildTally
    ) -> list[Location]:
        # Named as something half written, so that it is cleared away even after a kill.
        (token := sharder.folder / durable.partial_name("shard")).write_bytes(b"")
        self._check_nodes(token, next(iter(sharder.listing.paths(lots[0].positions[:1])), None))
        sent = self._ray.put(self._packed(sharder))
        task = self._ray.remote(num_cpus=1, max_retries=RETRIES)(_return_errors)
        build = WithPillowSettings(_build_shard)
        waiting, shards = iter(lots), list[Location]()
        with self._watched(token) as running:
            while True:
                cpus = max(int(self._ray.cluster_resources().get("CPU", 0)), 1)
                for lot in itertools.islice(waiting, max(_TASKS_PER_CPU * cpus - len(running), 0)):
                    share = _TaskInput.of(sharder, lot)
                    running[task.remote(build, token, sent, share, tally.max_rejects)] = lot
                if not running:
                    return shards
                for done in self._ray.wait(list(running), timeout=_POLL_S)[0]:
                    made, theirs = self._result(done)
                    positions = running.pop(done).positions
                    tally.add(theirs.built, {positions[n]: e for n, e in theirs.rejects.items()})
                    tally.inputs += theirs.inputs
                    shards += made

    @contextlib.contextmanager
    def _watched(self, token: Location) -> Iterator[dict[Any, ShardPlan]]:
        """Tasks that are still running at the end are told to stop.

        `ray.cancel` won't do: it aborts this whole process if the task is just finishing.
        """
        running: dict[Any, ShardPlan] = {}
        try:
            yield running
        finally:
            if running:
                with contextlib.suppress(Error, OSError):  # the first error is the one to tell
                    token.unlink()
                self._ray.wait(list(running), num_returns=len(running), timeout=_STOP_S)

    def _packed(self, sharder: ShardBuilder) -> tuple[ray_user_code.PackageSources, bytes]:
        none = np.arange(0)
        bare = replace(sharder, listing=sharder.listing.take(none), stamps=sharder.stamps[none])
        packages = (
            ray_user_code.collect_user_packages() if sharder.pipeline.runs_users_code() else {}
        )
        try:
            return packages, cloudpickle.dumps(bare)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"the pipeline can't be sent to Ray's workers: {error}. Open such things on first "
                "use, or build without --ray."
            ) from None

    def _check_nodes(self, token: Location, source: str | None) -> None:
        on_node = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        check, own = self._ray.remote(num_cpus=0)(_return_errors), machine.library_versions()
        nodes = [it for it in self._ray.nodes() if it["Alive"] and it["Resources"].get("CPU")]
        if not nodes:
            self._progress.note("The Ray cluster has no cores yet. Waiting for some.")
        checks = [
            check.options(scheduling_strategy=on_node(it["NodeID"], soft=True)).remote(
                _check_node, token, source
            )
            for it in nodes
        ]
        differing = {
            f"{name} {version} (here {own[name]})"
            for theirs in map(self._result, checks)
            for name, version in theirs.items()
            if own.get(name, version) != version
        }
        if differing:
            said = f"Some Ray nodes have {', '.join(sorted(differing))}"
            if any(it.startswith("ppa ") for it in differing):
                raise InputError(f"{said.lower()}. Install the same ppa on all.")
            self._progress.note(f"{said}, so their bits may differ from a local build's.")

    def _result(self, task: Any) -> Any:
        kinds = self._ray.exceptions
        try:
            result = self._ray.get(task)
        except kinds.RayTaskError as error:
            raise Error(
                "a Ray task failed. Check that every node has ppa, and all that the stages "
                f"import.\n{error.traceback_str}"
            ) from None
        except kinds.RayError as error:
            raise Error(
                f"Ray gave a shard up: {str(error).splitlines()[0].rstrip('.')}. Build again, "
                "which keeps the shards that are finished."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result
