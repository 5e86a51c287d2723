"""Building shards as Ray tasks. A shard's name is its checksum, so a task may well run twice.

The driver keeps a token, an empty file, in the store's folder. A node that sees it shares that
folder, and tasks stop once it is gone.
"""

import contextlib
import itertools
import pickle
import platform
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ppa import machine
from ppa.building.ray_user_code import PackageSources, collect_user_packages, make_importable
from ppa.building.sharding import BuildTally, ShardBuilder, ShardPlan
from ppa.engine.draws import UInt64s
from ppa.errors import Error, InputError
from ppa.ops.decoders.pillow_settings import WithPillowSettings
from ppa.progress import Progress
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.storage import durable
from ppa.storage.locations import Location, is_url, storage_path

_RETRIES = 5
_TASKS_PER_CPU, _POLL_S, _STOP_S = 2, 1.0, 5.0

_builder_by_token: dict[Location, ShardBuilder] = {}
"""In a worker, the latest build's builder, so that it is unpickled only once."""


class _TaskInput(NamedTuple):
    """The samples that one task builds."""

    listing: SourceListing
    stamps: UInt64s
    cuts: Positions


def _task_input(builder: ShardBuilder, plan: ShardPlan) -> _TaskInput:
    own = builder.offline.listing.take(plan.positions)
    return _TaskInput(own, builder.stamps[plan.positions], plan.cuts)


class _CancellableProgress(Progress):
    """A Ray task's progress reporter, which raises once the driver deletes the token file."""

    def __init__(self, token: Location) -> None:
        self._token, self._look_at = token, 0.0

    def advance(self, amount: float) -> None:
        if time.monotonic() >= self._look_at:
            if not self._token.exists():
                raise Error(f"{self._token} was removed during the build. Build again.")
            self._look_at = time.monotonic() + _POLL_S


def _return_errors(work: Callable[..., Any], *arguments: Any) -> Any:
    """Call `work`, and return a foreseen error: Ray prints any raised one that nobody fetches."""
    try:
        return work(*arguments)
    except (Error, OSError) as error:
        return error


def _require_shared_paths(token: Location, source: str | None = None) -> None:
    """Refuse if this node can't see the driver's output folder, or a file of the source."""
    try:
        if not token.exists():
            remedy = (
                "Give every node the same endpoint, such as AWS_ENDPOINT_URL."
                if is_url(token)
                else "Name a folder that all nodes mount at that path, or a URL."
            )
            raise InputError(f"it does not share --out {token.parent}. {remedy}")
        if source and not storage_path(source).exists():
            raise InputError(f"it can't find {source}. Put the source where all nodes can.")
    except InputError as error:
        reason = error.args[0]  # as it was written, since only the driver knows who reads it
        raise InputError(f"the Ray node {platform.node()} can't take part: {reason}") from None


def _check_node(token: Location, source: str | None) -> dict[str, str]:
    _require_shared_paths(token, source)
    return machine.library_versions()


def _build_shard(
    token: Location, sent: tuple[PackageSources, bytes], share: _TaskInput, max_rejects: int | None
) -> tuple[list[Location], BuildTally]:
    """One task. It runs on one thread: Ray's process already keeps users' stages apart."""
    if token not in _builder_by_token:
        _require_shared_paths(token)  # a node may have joined since the check
        _builder_by_token.clear()
        make_importable(sent[0])
        _builder_by_token[token] = pickle.loads(sent[1])
    whole, tally = _builder_by_token[token], BuildTally(max_rejects, _CancellableProgress(token))
    own = whole.on(share.listing, share.stamps)
    return own.write([ShardPlan(np.arange(len(share.listing)), share.cuts)], tally), tally


class RayShardScheduler:
    """Spreads the building of shards over a Ray cluster, as one task for each."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray

    def write(
        self, builder: ShardBuilder, plans: list[ShardPlan], tally: BuildTally
    ) -> list[Location]:
        """Build the planned shards, and return them in the order in which they finished."""
        # Named as something half written, so that it is cleared away even after a kill.
        (token := builder.folder / durable.partial_name("shard")).write_bytes(b"")
        source_file = next(iter(builder.offline.listing.paths(plans[0].positions[:1])), None)
        self._check_nodes(token, source_file, tally.progress)
        sent = self._ray.put(self._serialize(builder))
        task = self._ray.remote(num_cpus=1, max_retries=_RETRIES)(_return_errors)
        build = WithPillowSettings(_build_shard)
        waiting, shards = iter(plans), list[Location]()
        running: dict[Any, ShardPlan] = {}
        try:
            while True:
                cpus = max(int(self._ray.cluster_resources().get("CPU", 0)), 1)
                for plan in itertools.islice(waiting, max(_TASKS_PER_CPU * cpus - len(running), 0)):
                    share = _task_input(builder, plan)
                    running[task.remote(build, token, sent, share, tally.max_rejects)] = plan
                if not running:
                    return shards
                for done in self._ray.wait(list(running), timeout=_POLL_S)[0]:
                    made, theirs = self._result(done)
                    positions = running.pop(done).positions
                    rejects = {(positions[n], key): it for (n, key), it in theirs.rejects.items()}
                    tally.add(theirs.built, rejects)
                    tally.inputs += theirs.inputs
                    shards += made
        finally:
            if running:  # `ray.cancel` would abort this whole process if a task is just finishing
                with contextlib.suppress(Error, OSError):  # the first error is the one to tell
                    token.unlink()
                self._ray.wait(list(running), num_returns=len(running), timeout=_STOP_S)

    def _serialize(self, builder: ShardBuilder) -> tuple[PackageSources, bytes]:
        none = np.arange(0)
        bare = builder.on(builder.offline.listing.take(none), builder.stamps[none])
        packages = collect_user_packages() if builder.offline.pipeline.runs_users_code() else {}
        try:
            return packages, cloudpickle.dumps(bare)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"the pipeline can't be sent to Ray's workers: {error}. Open such things on first "
                "use, or build without --ray."
            ) from None

    def _check_nodes(self, token: Location, source: str | None, progress: Progress) -> None:
        on_node = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        check, own = self._ray.remote(num_cpus=0)(_return_errors), machine.library_versions()
        nodes = [n["NodeID"] for n in self._ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        if not nodes:
            progress.note("The Ray cluster has no cores yet. Waiting for some.")
        tasks = (check.options(scheduling_strategy=on_node(it, soft=True)) for it in nodes)
        checks = [task.remote(_check_node, token, source) for task in tasks]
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
            progress.note(f"{said}, so their bits may differ from a local build's.")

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
