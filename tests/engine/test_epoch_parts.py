"""The samplers give what is left of an epoch once, whatever ranks and batch sizes came before."""

from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import ppa
from ppa.engine.grouped_sampler import GroupedSampler
from ppa.engine.mixture import MixtureSampler
from ppa.engine.sampler import EpochPart, EpochSampler

EPOCH = 3
PARTS = st.builds(EpochPart, st.integers(1, 4), st.integers(1, 5), st.integers(1, 6), st.booleans())
ORDERS = st.fixed_dictionaries(
    {"seed": st.integers(0, 99)} | dict.fromkeys(("shuffle", "even", "drop_last"), st.booleans())
)


def sampler_of(kind, count, in_blocks, order):
    rows = np.arange(count)
    ids, blocks = rows.astype(np.uint64), rows // 2 if in_blocks and order["shuffle"] else None
    if kind == "mixture":
        members, counts = (rows[:1], rows[1:]), np.array([count // 2, count - count // 2])
        return MixtureSampler(
            ids, blocks=blocks, members=members, counts=counts, firsts=rows[:2], **order
        )
    chosen = {"chosen": rows, "weights": (rows + 1) / (rows + 1).sum()} if kind == "weights" else {}
    return EpochSampler(ids, blocks=blocks, **chosen, **order)


def draws_of(tasks):
    """Each sample's row and repeat number, which together seed its random draws."""
    repeats = [np.zeros(len(it.rows), int) if it.repeats is None else it.repeats for it in tasks]
    pairs = zip(tasks, repeats, strict=True)
    return [draw for it, n in pairs for draw in zip(it.rows.tolist(), n.tolist(), strict=True)]


@settings(max_examples=300)
@given(
    kind=st.sampled_from(["plain", "weights", "mixture"]),
    count=st.integers(2, 90),
    in_blocks=st.booleans(),
    order=ORDERS,
    parts=st.lists(PARTS, min_size=2, max_size=4),
)
def test_each_sample_comes_once_with_its_own_draws(kind, count, in_blocks, order, parts):
    whole, seen, earlier = sampler_of(kind, count, in_blocks, order), Counter(), []
    expected, padding = set(draws_of(list(whole.tasks(EPOCH, 7)))), 0
    for number, part in enumerate(parts, start=1):
        size, shares = part.batch_size, []
        shared = replace(
            whole, world_size=part.world_size, dealt_batch=part.in_batches * size or None
        )
        for rank in range(part.world_size):
            sampler = replace(shared, rank=rank).after(EPOCH, earlier)
            shares.append(list(sampler.tasks(EPOCH, size, whole=whole.drop_last)))
            assert len(shares[-1]) == sampler.batches(size)
        assert not whole.even or len(set(map(len, shares))) == 1
        taken = None if number == len(parts) else min(part.batches, len(shares[-1]))
        seen.update(draw for tasks in shares for draw in draws_of(tasks[:taken]))
        earlier.append(replace(part, batches=taken))
        padding += sampler.padding()
    rows, expected_rows = (Counter(row for row, _ in it) for it in (seen.elements(), expected))
    assert (rows - expected_rows).total() <= padding <= sum(it.world_size - 1 for it in parts)
    dropped = part.world_size * size - 1 if whole.drop_last else 0
    assert (expected_rows - rows).total() <= dropped
    if not padding:
        assert set(seen) <= expected
        assert set(seen.values()) <= {1}


@given(
    lengths=st.lists(st.integers(1, 100), min_size=40, max_size=120),
    max_total=st.none() | st.integers(100, 900),
    in_blocks=st.booleans(),
    order=ORDERS,
    parts=st.lists(PARTS, min_size=2, max_size=3),
)
def test_batches_by_length_give_each_sample_once(lengths, max_total, in_blocks, order, parts):
    whole = sampler_of("plain", len(lengths), in_blocks, order)
    stage, sizes = ppa.BatchByLength(max_total=max_total), np.array(lengths, float)
    seen, earlier, may_repeat = Counter(), [], False
    for number, part in enumerate(parts, start=1):
        shares, left = [], len(lengths) - len(seen)
        for rank in range(part.world_size):
            own = replace(whole, rank=rank, world_size=part.world_size)
            sampler = GroupedSampler(own, stage, sizes, part.batch_size).after(EPOCH, earlier)
            shares.append([task.rows for task in sampler.tasks(EPOCH)])
            assert len(shares[-1]) == sampler.batches()
        assert not whole.even or len(set(map(len, shares))) == 1
        taken = None if number == len(parts) else min(part.batches, *map(len, shares))
        for batch in (batch for share in shares for batch in share[:taken]):
            assert len(batch) <= part.batch_size
            assert max_total is None or len(batch) * sizes[batch].max() <= max_total
            seen.update(batch.tolist())
        earlier += [replace(part, batches=taken)] if taken else []
        may_repeat |= sum(map(len, shares)) > left  # more steps than there are samples
    assert may_repeat or set(seen.values()) <= {1}
    assert whole.drop_last or len(seen) == len(lengths)
