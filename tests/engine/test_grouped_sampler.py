"""The sampler that groups samples by size, on generated lengths."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import ppa
from ppa.engine.grouped_sampler import GroupedSampler
from ppa.engine.sampler import EpochSampler


def samplers(lengths, stage, batch_size, world_size=1, **order):
    ids, sizes = np.arange(len(lengths), dtype=np.uint64), np.array(lengths, float)
    orders = [EpochSampler(ids, rank=n, world_size=world_size, **order) for n in range(world_size)]
    return [GroupedSampler(it, stage, sizes, batch_size) for it in orders]


@given(
    lengths=st.lists(st.integers(0, 100), min_size=1, max_size=120),
    max_total=st.none() | st.integers(100, 900),
    batch_size=st.integers(1, 20),
    world_size=st.integers(1, 5),
    order=st.fixed_dictionaries(
        {"seed": st.integers(0, 99)}
        | dict.fromkeys(("shuffle", "even", "drop_last"), st.booleans())
    ),
    in_blocks=st.booleans(),
    epoch=st.integers(0, 40),
)
def test_limits_counts_and_resuming_hold_for_any_lengths(
    lengths, max_total, batch_size, world_size, order, in_blocks, epoch
):
    lengths, stage = np.array(lengths), ppa.BatchByLength(max_total=max_total)
    blocks = np.arange(len(lengths)) // 3 if in_blocks and order["shuffle"] else None
    ranks = samplers(lengths, stage, batch_size, world_size, blocks=blocks, **order)
    tasks = [list(rank.tasks(epoch)) for rank in ranks]
    assert list(map(len, tasks)) == [rank.batches() for rank in ranks]
    assert not order["even"] or len(set(map(len, tasks))) == 1
    resumed = ranks[-1].tasks(epoch, skip=2)
    assert [it.rows.tolist() for it in resumed] == [it.rows.tolist() for it in tasks[-1][2:]]

    every = [task for own in tasks for task in own]
    totals = [len(task.rows) * lengths[task.rows].max() for task in every]
    assert all(1 <= len(task.rows) <= batch_size for task in every)
    assert max(totals, default=0) <= (max_total or np.inf)
    draws = Counter(
        (row, 0 if task.repeats is None else task.repeats[place])
        for task in every
        for place, row in enumerate(task.rows)
    )
    assert set(draws.values()) <= {1}
    if order["drop_last"]:
        assert max_total or all(len(task.rows) == batch_size for task in every)
        return
    assert {row for row, _ in draws} == set(range(len(lengths)))
    assert len(draws) == max(len(lengths), len(every))
    assert len(draws) > len(lengths) or lengths.sum() >= 0.9 * sum(totals) - 1e-9


def test_a_large_dataset_has_full_batches_that_no_epoch_repeats():
    lengths = np.random.default_rng(0).lognormal(6, 0.6, 50_000).astype(int)
    (sampler,) = samplers(lengths, ppa.BatchByLength(max_total=20_000), None)
    first, second = ([task.rows for task in sampler.tasks(epoch)] for epoch in (0, 1))
    padded = sum(len(rows) * lengths[rows].max() for rows in first)
    assert lengths.sum() / padded > 0.95
    assert padded / len(first) > 0.95 * 20_000
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.01 * len(first)
    longest = [lengths[rows].max() for rows in first]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.1


def test_samples_of_one_length_are_batched_as_without_the_stage():
    (sampler,) = samplers([7] * 100, ppa.BatchByLength(), 32, shuffle=False)
    batches = [task.rows.tolist() for task in sampler.tasks(0)]
    assert batches == [list(range(100))[first : first + 32] for first in range(0, 100, 32)]


def test_weighted_epochs_have_one_length_and_keep_their_chances():
    lengths = np.random.default_rng(0).integers(10, 100, 2000)
    weights = np.where(lengths > 55, 3.0, 1.0)
    weights /= weights.sum()
    stage = ppa.BatchByLength(max_total=800)
    (sampler,) = samplers(lengths, stage, None, chosen=np.arange(2000), weights=weights)
    epochs = [[task.rows for task in sampler.tasks(epoch)] for epoch in range(8)]
    assert set(map(len, epochs)) == {sampler.batches()}
    drawn = np.concatenate([rows for epoch in epochs for rows in epoch])
    assert abs(np.mean(lengths[drawn] > 55) - weights[lengths > 55].sum()) < 0.015
