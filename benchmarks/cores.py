"""How loading scales with cores, and how well a profile on two predicts it. `gpu.py` runs this."""

import functools
import statistics
from pathlib import Path
from typing import Any

from common import PIPELINES, interleave, log, paired, spread

import ppa
from ppa import machine
from ppa.profiling.options import ProfileOptions, powers_of_two_up_to
from ppa.profiling.trial import TrialConfig
from ppa.profiling.trial_runner import ProfiledSample, TrialRunner, open_workspace
from ppa.sources.dispatch import list_source

SPLITS = {"images": ["packed", "decode_image", "resize"], "imagenet": ["packed", "decode_image"]}


def scale_with_cores(name: str, data: Path, rounds: int, scratch: Path) -> list[dict[str, Any]]:
    pipeline, counts = ppa.load(PIPELINES[name], data), powers_of_two_up_to(machine.usable_cpus())
    run = ppa.profile(
        pipeline,
        cpus=2,
        splits=SPLITS[name],
        codecs="none",
        cache="warm",
        budget="25s",
        scratch=scratch,
        db=scratch / "results.duckdb",
        quiet=True,
    )
    with open_workspace(str(scratch), pipeline) as space:
        listing = list_source(pipeline)
        options = ProfileOptions.of(pipeline, budget="60s", batch_size=64, seed=0)
        bench = TrialRunner(space, ProfiledSample(listing, listing), options, 0.4)

        def rate(split: str, cores: int, number: int, executor: str = "threads") -> float:
            cell = TrialConfig(
                ppa.Strategy.at(split, workers=cores, executor=executor), "warm", cpus=cores
            )
            return bench.time(cell, number)[-1].samples_per_s

        cells = {
            (split, n, 0): functools.partial(rate, split, n)
            for split in SPLITS[name]
            for n in counts
        }
        controls = {(split, counts[-1], 1): cells[split, counts[-1], 0] for split in SPLITS[name]}
        processes = {
            (split, counts[-1], 2): functools.partial(rate, split, counts[-1], executor="processes")
            for split in SPLITS[name]
        }
        rates = interleave(cells | controls | processes, range(rounds), bench.new_round)

    rows = []
    for split, cores, _ in cells:
        predicted = next(c for c in ppa.recommend(run, cpus=cores).candidates if c.split == split)
        measured = rates[split, cores, 0]
        rows.append(
            {
                "pipeline": name,
                "split": split,
                "cores": cores,
                "samples_per_s": spread(measured),
                "speed_up": paired(measured, rates[split, 1, 0])["median"],
                "predicted": {
                    key: getattr(predicted, key)
                    for key in ("samples_per_s", "low", "high", "bottleneck")
                },
                "error": predicted.samples_per_s / statistics.median(measured) - 1,
                "held": predicted.low <= statistics.median(measured) <= predicted.high,
            }
        )
        if (split, cores, 1) in rates:
            rows[-1]["control"] = paired(rates[split, cores, 1], measured)["median"]
            rows[-1]["processes_to_threads"] = paired(rates[split, cores, 2], measured)
        log(
            f"{name} {split} on {cores}: {statistics.median(measured):,.0f} measured, "
            f"{predicted.samples_per_s:,.0f} predicted ({predicted.low:,.0f} to "
            f"{predicted.high:,.0f}, {predicted.bottleneck})"
        )
    return rows
