"""Finding code that sets a generator for later code, which a split would undo.

ppa seeds each stage apart. So a dataset must run whole if it seeds a generator before its
transform, as one does that crops an image and its mask alike.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ppa.engine.inspection import digest_samples
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.steps import Sample
from ppa.pytorch.from_torch.probe import temporary_seed


class _GeneratorUse(NamedTuple):
    """What a stage does with the generators, which are known by their numbers."""

    changed: set[int]
    reseeded: set[int]
    """Those that it leaves in one state, whichever they were in."""
    depends_on_them: bool


def _use_of(
    stage: Callable[[Sample], Sample], sample: Sample, generators: RandomGenerators
) -> tuple[_GeneratorUse, Sample]:
    """With what the stage made of the sample."""
    changed, ends, results = set[int](), [], []
    for seed in range(2):
        with temporary_seed(generators, seed):
            before, made = generators.snapshot(), stage(sample)
            ends.append(after := generators.snapshot())
        changed |= {number for number, state in enumerate(after) if state != before[number]}
        results.append(digest_samples([made]))
    reseeded = {number for number in changed if ends[0][number] == ends[1][number]}
    return _GeneratorUse(changed, reseeded, results[0] != results[1]), made


def seeds_later_stage(
    stages: Sequence[Callable[[Sample], Sample]],
    sample: Sample,
    generators: RandomGenerators,
    starts_with_dataset: bool,
) -> bool:
    """Whether a stage may decide what a later one draws.

    The dataset's own code counts if it uses that generator at all, since a seed that it has drawn
    looks like any other draw. So does code that varies and yet changes no generator: it has put
    one back, for its transform to draw the same.
    """
    decided, all_decided = set[int](), False
    for number, stage in enumerate(stages):
        use, sample = _use_of(stage, sample, generators)
        if use.changed and (all_decided or use.changed & decided):
            return True
        is_dataset = starts_with_dataset and number == 0
        decided |= use.changed if is_dataset else use.reseeded
        all_decided |= is_dataset and use.depends_on_them and not use.changed
    return False
