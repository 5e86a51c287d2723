"""Detects code that seeds a generator for a later transform, so the two can't be separated.

ppa seeds each stage apart. So a dataset must run whole if it seeds a generator before its
transform, as one does that crops an image and its mask alike.
"""

from collections.abc import Callable, Sequence

from ppa.engine.inspection import digest_samples
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.steps import Sample
from ppa.pytorch.from_torch.probe import temporary_seed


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
        used, ends, digests = set[int](), [], []
        for seed in range(2):
            with temporary_seed(generators, seed):
                before, result = generators.snapshot(), stage(sample)
                ends.append(after := generators.snapshot())
            used |= {it for it, state in enumerate(after) if state != before[it]}
            digests.append(digest_samples([result]))
        if used and (all_decided or used & decided):
            return True
        if starts_with_dataset and number == 0:
            decided, all_decided = used, not used and digests[0] != digests[1]
        else:  # a generator that ends in one state from both seeds has been seeded
            decided |= {it for it in used if ends[0][it] == ends[1][it]}
        sample = result
    return False
