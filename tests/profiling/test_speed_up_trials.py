"""The trials with fewer workers, from which a split's speed-up curve comes."""

import pytest

import ppa
from planted import SPLITS, plant
from ppa.profiling.options import ProfileOptions
from ppa.profiling.planner import TrialPlanner
from ppa.profiling.trial import TrialConfig
from ppa.profiling.trial_runner import ProfiledSample, TrialRunner, open_workspace
from ppa.results import database
from ppa.results.run import Run
from ppa.sources.dispatch import list_source


def config(split, workers, cache="warm"):
    return TrialConfig(ppa.Strategy.at(split, workers=workers), cache)


def options(pipeline):
    return ProfileOptions.of(pipeline, budget="60s", batch_size=64, seed=0)


def test_a_split_whose_cold_reads_cost_most_is_timed_cold_with_fewer_workers(pipeline, tmp_path):
    run = plant(db := tmp_path / "ppa.duckdb", rounds=1)
    with database.open_for_writing(db) as connection:
        connection.execute(
            "UPDATE _trials SET cpu_us = 4 * cpu_us, samples_per_s = 2e6 / (4 * cpu_us) "
            "WHERE split = 'resize' AND cache = 'cold'"
        )
        run = Run.read(connection, run.run_id, db)
    cells = [(1, "warm"), (2, "warm"), (2, "cold")]
    timed = [config(split, *cell) for split in SPLITS for cell in cells]
    planned = TrialPlanner(options(pipeline), run, True).plan_cold_curves(timed)
    assert list(planned) == [config("resize", 1, "cold")]


@pytest.mark.parametrize(("rate", "size"), [(400, 64), (100, 8)])
def test_fewer_workers_keep_the_batch_size_unless_that_is_far_too_slow(pipeline, rate, size):
    listing = list_source(pipeline)
    with open_workspace(".", pipeline) as space:
        runner = TrialRunner(space, ProfiledSample(listing, listing), options(pipeline), 0.1)
        assert runner.batch_size(config("none", 8), 800) == 64
        assert runner.batch_size(config("none", 1), rate) == size
