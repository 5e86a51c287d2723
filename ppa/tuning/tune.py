"""`ppa.tune` from start to end, on each of a job's ranks."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from numba.core.registry import cpu_target
from torchvision.datasets import DatasetFolder

from ppa.engine.random_generators import RandomGenerators
from ppa.errors import InputError
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch.frameworks.wrapping import IN_USE, UNKNOWN
from ppa.pytorch.stream_ranks import OTHER_STREAMS
from ppa.tuning.identity import inner_datasets
from ppa.tuning.ranks import RankChoice, RankMeeting, has_several_nodes
from ppa.tuning.stand_in import (
    FRAMEWORKS,
    StandIn,
    has_several_ranks,
    launcher_seed,
    uses_framework,
)
from ppa.tuning.tuner import TuneOutcome, Tuner, TuneRequest, first_sentence

_LATE = "this rank called ppa.tune after the others had gone on, and would keep them waiting"
_OTHER_RANK = "another rank keeps its own, and all must load alike"
_UNREACHABLE = "the nodes have no process group yet in which to agree on keeping your DataLoader"


def tune(request: TuneRequest) -> TuneOutcome:
    """Come to this rank's loader, and wait until the other ranks have theirs."""
    IN_USE.set()
    stand_in = request.stand_in
    name = type(getattr(stand_in.original, "dataset", None)).__name__
    meeting = RankMeeting.join(name, stand_in.may_be_sharded)
    working = meeting.working() if meeting else contextlib.nullcontext()
    # A first run does more than a second, and the script's draws must not show which it is.
    with working, RandomGenerators(None).borrowed():
        tuner, outcome = _tune_alone(request, meeting)
    keeps_original, seed, reason = outcome.loader is None, launcher_seed(), _OTHER_RANK
    if meeting:
        keeps_original, seed = meeting.agree(RankChoice(keeps_original, stand_in.script_seed()))
    elif uses_framework() and has_several_nodes() and not stand_in.has_sharding_sampler:
        keeps_original, reason = False, _UNREACHABLE  # the two would be sharded differently
    if outcome.loader is not None and keeps_original and not stand_in.demands:
        return replace(outcome, loader=None, reason=reason)
    if tuner and outcome.loader is None and not keeps_original:
        reason = "the other ranks do" if meeting else reason
        outcome = replace(outcome, loader=tuner.open(outcome.decision, None), reason=reason)
    if outcome.loader is not None:
        outcome.loader.share_seed(seed)
    return outcome


def _tune_alone(
    request: TuneRequest, meeting: RankMeeting | None
) -> tuple[Tuner | None, TuneOutcome]:
    """This rank's own outcome, and its tuner unless ppa can't take the DataLoader."""
    stand_in, is_late = request.stand_in, bool(meeting and meeting.is_late)
    try:
        _refuse_if_sharding_is_unknown(stand_in)
        cpu_target.target_context.refresh()  # or numba sets itself up in each fork, for 0.2 s
        pipeline = request.convert()
        if pipeline.origin is None or pipeline.origin.loader is None:
            raise InputError(f"{type(stand_in.original).__name__} is no DataLoader.")
        tuner = Tuner(pipeline, request)
        is_shared_out = stand_in.is_stream and stand_in.options.get("world_size") != 1
        if meeting and is_shared_out and not is_late and meeting.has_other_mark(tuner.mark):
            raise InputError(OTHER_STREAMS)
    except Exception as error:  # a fault of the dataset's own will show in the original
        return None, _refused(stand_in, error)
    _refuse_folder_among_classes(request.folder, pipeline)
    if not is_late or stand_in.is_stream:  # which can't be loaded without a store
        return tuner, tuner.run()
    return tuner, tuner.reuse() or TuneOutcome(tuner.open(None, None), reason=_LATE)


def _refuse_if_sharding_is_unknown(stand_in: StandIn) -> None:
    for package in UNKNOWN.keys() & FRAMEWORKS:
        raise InputError(UNKNOWN[package])
    if stand_in.is_stream and has_several_ranks() and not stand_in.may_be_sharded:
        raise InputError(
            "whether a stream gives each rank its own share does not show, so pass world_size, "
            "or world_size=1 if each should get all of it."
        )


def _refused(stand_in: StandIn, error: Exception) -> TuneOutcome:
    if demands := stand_in.demands:
        raise InputError(
            f"ppa can't take this DataLoader: {first_sentence(error)}. It would be kept, but gives "
            f"no batches with {' and '.join(demands)}. Leave that out of the call."
        ) from error
    return TuneOutcome(None, reason=f"ppa can't take it: {first_sentence(error)}")


def _refuse_folder_among_classes(folder: Path, pipeline: Pipeline) -> None:
    for dataset in inner_datasets(pipeline):
        is_listed = isinstance(dataset, DatasetFolder)
        if is_listed and folder.resolve().is_relative_to(os.path.realpath(dataset.root)):
            raise InputError(
                f"store {folder} is inside {dataset.root}, where {type(dataset).__name__} would "
                "take it for a class. Name a folder elsewhere."
            )
