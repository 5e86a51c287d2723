"""Finding code that sets a generator for later code, which a split would undo.

ppa seeds each stage apart. So a dataset must run whole if it seeds a generator before its
transform, as one does that crops an image and its mask alike.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ppa.engine.generators import Generators
from ppa.engine.inspection import digest
from ppa.engine.steps import Sample
from ppa.loading.adopt.probe import seeded


class _Use(NamedTuple):
    """What a stage does with the generators, which are known by their numbers."""

    changed: set[int]
    reseeded: set[int]
    """Those that it leaves in one state, whichever they were in."""
    depends_on_them: bool


def _use_of(
    stage: Callable[[Sample], Sample], sample: Sample, generators: Generators
) -> tuple[_Use, Sample]:
    """With what the stage made of the sample."""
    changed, ends, results = set[int](), [], []
    for seed in range(2):
        with seeded(generators, seed):
            before, made = generators.snapshot(), stage(sample)
            ends.append(after := generators.snapshot())
        changed |= {number for number, state in enumerate(after) if state != before[number]}
        results.append(digest([made]))
    reseeded = {number for number in changed if ends[0][number] == ends[1][number]}
    return _Use(changed, reseeded, results[0] != results[1]), made


def sets_later_draws(
    stages: Sequence[Callable[[Sample], Sample]],
    sample: Sample,
    generators: Generators,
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
