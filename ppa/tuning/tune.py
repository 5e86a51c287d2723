"""`ppa.tune` from start to end, on each of a job's ranks."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from torchvision.datasets import DatasetFolder

from ppa.engine.random_generators import RandomGenerators
from ppa.errors import InputError
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch.from_torch.convert import from_torch
from ppa.tuning.identity import inner_datasets
from ppa.tuning.ranks import RankChoice, RankMeeting, has_several_nodes
from ppa.tuning.stand_in import StandIn
from ppa.tuning.tuner import TuneOutcome, Tuner, TuneRequest, first_sentence

_LATE = "this rank called ppa.tune after the others had gone on, and would keep them waiting"
_OTHER_RANK = "another rank keeps its own, and all must load alike"
_UNREACHABLE = "the nodes have no process group yet through which to agree on keeping it"


def tune(request: TuneRequest) -> TuneOutcome:
    """Come to this rank's loader, and wait until the other ranks have theirs."""
    stand_in = request.stand_in
    name = type(getattr(stand_in.dataloader, "dataset", None)).__name__
    meeting = RankMeeting.join(name, stand_in.is_sharded)
    with meeting.working() if meeting else contextlib.nullcontext():
        # A first run does more than a second, and the script's draws must not show which it is.
        with RandomGenerators(None).borrowed():
            tuner, outcome = _tune_alone(request, bool(meeting and meeting.is_late))
    own = agreed = RankChoice(outcome.loader is None, stand_in.default_seed())
    if meeting:
        agreed = meeting.agree(own)
    elif stand_in.is_sharded_by_ppa and has_several_nodes():
        agreed = own._replace(keeps_original=False)
    if not stand_in.is_sharded:
        agreed = agreed._replace(seed=own.seed)
    if tuner is None or agreed == own:
        return outcome
    if agreed.keeps_original and not stand_in.demands:
        return replace(outcome, loader=None, reason=_OTHER_RANK) if outcome.loader else outcome
    loader = tuner.open(outcome.decision, outcome.store, seed=agreed.seed)
    return replace(outcome, loader=loader, reason=outcome.reason if meeting else _UNREACHABLE)


def _tune_alone(request: TuneRequest, is_late: bool) -> tuple[Tuner | None, TuneOutcome]:
    """This rank's own outcome, and its tuner unless ppa can't take the DataLoader."""
    try:
        pipeline = from_torch(request.stand_in.dataloader, swap=True, split=True, name=None)
        tuner = Tuner(pipeline, request)
    except Exception as error:  # a fault of the dataset's own will show in the original
        return None, _refused(request.stand_in, error)
    _refuse_folder_among_classes(request.folder, pipeline)
    if not is_late:
        return tuner, tuner.run()
    return tuner, tuner.reuse() or TuneOutcome(tuner.open(None, None), reason=_LATE)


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
