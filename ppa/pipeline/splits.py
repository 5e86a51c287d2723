"""The places at which a pipeline can be split."""

from dataclasses import dataclass, replace

from ppa.errors import InputError, unknown_name_text
from ppa.pipeline.grouping import grouping_among
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, PACKED, SOURCE

UNPACKED = "only windows that are stored can be counted and fully shuffled"


@dataclass(frozen=True)
class Split:
    """A place in a pipeline at which offline work ends, and whose values a store keeps."""

    name: str
    offline_stages: int
    """How many of the first stages run once, at build time. See also `Pipeline.start`."""
    freezes: str | None = None
    """The first random stage among them, if there is one."""
    unstorable: str | None = None
    unpacked: bool = False
    """It keeps groups of documents, although the windows that they fill could be stored."""

    @property
    def objection(self) -> str | None:
        """Why the split is never recommended; None if it can be."""
        if self.unpacked and not self.unstorable:
            return UNPACKED
        if self.freezes is None:
            return self.unstorable
        return f"it would freeze {self.freezes}, so every epoch would get the same augmentation"

    def allowed(self, allow_frozen: bool) -> bool:
        return not self.unstorable and (allow_frozen or not self.freezes)


def splits_of(pipeline: Pipeline) -> list[Split]:
    """Every split of the pipeline, in order, whether or not it can be used."""
    source = pipeline.traits_of(SOURCE)
    freezes = source.randomness and f"the source (it {source.randomness})"
    splits = [Split(NONE, pipeline.start), Split(PACKED, 0, freezes, source.unstorable)]
    for done, stage in enumerate(pipeline.stages, start=1):
        traits = pipeline.traits_of(stage.name)
        if not freezes and pipeline.is_random(stage):
            freezes = stage.name + ("" if stage.declared_random else f" (it {traits.randomness})")
        moved = pipeline.rewritten
        end = moved.offline_stages if moved and moved.split == stage.name else done
        splits.append(Split(stage.name, end, freezes, traits.unstorable))
    grouping = grouping_among(pipeline.batch_stages)
    for n, split in enumerate(splits):
        if grouping and (online := pipeline.recounting(split.offline_stages)):
            why = f"{grouping.name} needs the number of samples, and {online[0]} would run online"
            splits[n] = replace(split, unstorable=split.unstorable or why)
    if pipeline.packing:
        place = [split.name for split in splits].index(pipeline.packing.name)
        if splits[place].objection is None:
            splits[1:place] = [replace(split, unpacked=True) for split in splits[1:place]]
    return splits


def find_split(pipeline: Pipeline, name: str, *, allow_frozen: bool = False) -> Split:
    """The split of this name. Raises `InputError` if it can't be used."""
    splits = {split.name: split for split in splits_of(pipeline)}
    if name not in splits:
        raise InputError(unknown_name_text("split", name, splits))
    split = splits[name]
    if split.unstorable:
        raise InputError(f'split "{name}" is not possible: {split.unstorable}. Split elsewhere.')
    if not split.allowed(allow_frozen):
        raise InputError(
            f'split "{name}" is not eligible: {split.objection}. '
            "Split earlier, or pass --allow-frozen if you mean that."
        )
    return split
