"""A saved profile whose true costs are known, so that the right advice can be worked out."""

import dataclasses
import itertools
import random

import pyarrow

import ppa
from ppa.profiling.options import ProfileOptions
from ppa.profiling.run_log import ProfileRunLog
from ppa.results import database
from ppa.results.records import ProbeRecord, SplitRecord, StageRecord, TrialRecord
from ppa.results.run import Run

SAMPLES = 100_000
SPLITS = {
    # offline stages, bytes a sample, core-µs a sample online, and to build
    "none": (0, 100_000, 2000, 0),
    "packed": (0, 100_000, 2000, 50),
    "decode_image": (1, 600_000, 500, 1500),
    "resize": (2, 250_000, 100, 1900),
}
DISK = (
    ProbeRecord("store", "sequential", 1, 2e9, 2000, True),
    ProbeRecord("store", "random", 1, 4e8, 1e5, True),
)
_BLANK_TRIAL = dict.fromkeys((field.name for field in dataclasses.fields(TrialRecord)), 0)


def _executor(split):
    return "dataloader" if split == "original" else "threads"


def plant(
    db,
    splits=SPLITS,
    *,
    noise=0.01,
    rounds=5,
    efficiency=1.0,
    gil_us=1.0,
    more=(),
    seed=0,
    size=8,
    store=DISK,
    untimed=(),
    own_workers=None,
    **about,
):
    """Save a profile of `splits` in `db`, with `more` records, and return it."""
    stages = ["decode_image", {"resize": {"size": size}}]
    pipeline = ppa.Pipeline(source={"path": "."}, stages=stages)
    options = ProfileOptions.of(
        pipeline, workers="1,2", codecs="none", budget="60s", batch_size=64, seed=0
    )
    options = dataclasses.replace(options, own_workers=own_workers)
    log, jitter = ProfileRunLog(db, "profile", pipeline, options), random.Random(seed)
    records = [
        StageRecord(0, "source", "storage", False, 10, 100_000, "bytes"),
        StageRecord(1, "decode_image", "decode", False, 1500, 600_000, "uint8"),
        StageRecord(2, "resize", "transform", False, 400, 250_000, "uint8"),
        *store,
        ProbeRecord("store", "write", 1, 1e9, 1000, True),
        ProbeRecord("source", "small_files", 1, 2e8, 5e4, True),
        ProbeRecord("memory", "copy", 1, 2e10, 1, True),
        ProbeRecord("memory", "copy", 2, 4e10, 1, True),
    ]
    for ordinal, (split, (done, stored, _, build_us)) in enumerate(splits.items()):
        record = SplitRecord(
            split, "none", ordinal, done, True, None, stored, stored, 0, 0, 0, build_us, 1
        )
        records.append(dataclasses.replace(record, executors=_executor(split)))
    timed = [(split, "", *it[1:3]) for split, it in splits.items() if split not in untimed]
    rewritten = (it for it in more if isinstance(it, SplitRecord) and it.rewrites)
    timed += [(it.split, it.rewrites, it.bytes_per_sample, it.online_us) for it in rewritten]
    cells = itertools.product(range(rounds), timed, [(1, "warm"), (2, "warm"), (2, "cold")])
    trials = []
    for number, (round_, (split, rewrites, stored, core_us), (workers, cache)) in enumerate(cells):
        core_us *= jitter.lognormvariate(0, noise) / (efficiency if workers == 2 else 1)
        rate = min(workers * 1e6 / core_us, 2e9 / stored if cache == "cold" else 1e9)
        strategy = ppa.Strategy.at(
            split, workers=workers, executor=_executor(split), rewrites=rewrites
        )
        parts = {key: value for key, value in strategy.to_dict().items() if key != "shares"}
        figures = {
            "trial": number,
            "round": round_,
            "strategy_id": strategy.strategy_id,
            "split": split,
            "cache": cache,
            "samples_per_s": rate,
            "cpu_us": core_us,
            "storage_us": 10,
            "cache_verified": True,
            "disturbed": False,
            "gil_us": gil_us,
            "cpus_limit": None,
            "disk_limit": None,
        }
        trials.append(_BLANK_TRIAL | parts | figures)
    about = {"source_samples": SAMPLES, "sampled": 1000, "cpus": 2, "ram_bytes": 10**11} | about
    with log.running(*records, *more, **about):
        pass
    with database.open_for_writing(db) as connection:
        latest = "SELECT arg_max(run_id, started_at) FROM runs WHERE kind = 'profile'"
        [(run_id,)] = connection.execute(latest).fetchall()
        if trials:  # in one statement, which is ten times as fast as saving them as records
            connection.register("planted", pyarrow.Table.from_pylist(trials))
            insert = "INSERT INTO _trials BY NAME SELECT ? AS run_id, * FROM planted"
            connection.execute(insert, [run_id]).fetchall()
        return Run.read(connection, run_id, db)
