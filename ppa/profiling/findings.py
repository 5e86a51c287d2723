"""The rules that judge a profile's own trustworthiness."""

import math
import os
import shutil
import statistics
from collections.abc import Mapping, Sequence

from ppa.errors import SampleError
from ppa.pipeline.pipeline import Pipeline
from ppa.profiling.trial import TrialConfig
from ppa.results.records import Finding
from ppa.results.run import Run
from ppa.stats import sampling_margin
from ppa.units import format_count, format_size, format_time

NOISY = 0.15
"""A typical strategy's interval may reach this far each way before a run is called noisy."""


def bad_samples(failures: Sequence[SampleError], tried: int) -> Finding:
    if not failures:
        return Finding(
            "bad_samples", "passed", f"All {format_count(tried, 'sample')} tried were good."
        )
    named = "; ".join(f"{f.sample}: {f.stage} failed: {f.reason}" for f in failures[:5])
    more = f"; and {len(failures) - 5} more" if len(failures) > 5 else ""
    message = f"{len(failures)} of {format_count(tried, 'sample')} failed and were left out. {named}{more}."
    return Finding("bad_samples", "fired", message, "Fix them, or build with --on-error skip.")


def of_pipeline(pipeline: Pipeline, remarks: Mapping[str, tuple[str, str]]) -> list[Finding]:
    found = [Finding(rule, "fired", *said) for rule, said in remarks.items()]
    if pipeline.origin and pipeline.origin.summary:
        found.append(Finding("transforms", "passed", pipeline.origin.summary))
    return found


def shared_memory(
    cell: TrialConfig, batch_bytes: float, folder: str = "/dev/shm"
) -> Finding | None:
    """torch's workers pass batches through that folder, and die of a bus error if it is full."""
    needed = batch_bytes * (2 * cell.workers + 2)
    if cell.executor != "dataloader" or not os.path.isdir(folder):
        return None
    if (free := shutil.disk_usage(folder).free) >= needed:
        return None
    message = (
        f"torch's DataLoader was not timed: it needs {format_size(needed)} in {folder}, which has "
        f"{format_size(free)} free. ppa.Loader needs none of it."
    )
    return Finding("shared_memory", "fired", message, "Enlarge it, as with docker run --shm-size.")


def _cache(run: Run, cache: str, fault: str, remedy: str) -> Finding:
    trials = [trial for trial in run.trials if trial.cache == cache]
    if not trials:
        return Finding(f"{cache}_cache", "not_applicable", f"No {cache} trial ran.")
    if splits := ", ".join(dict.fromkeys(t.split for t in trials if not t.cache_verified)):
        return Finding(f"{cache}_cache", "fired", f"The {cache} trials of {splits} {fault}", remedy)
    return Finding(
        f"{cache}_cache",
        "passed",
        f"The bytes read from storage show that every {cache} trial was {cache}.",
    )


def _noise(run: Run) -> Finding:
    repeated = [row for row in run.strategies if row["trials"] >= 3]
    if not repeated:
        return Finding("noise", "not_applicable", "No strategy was timed three times.")
    reach = statistics.median(math.sqrt(row["high"] / row["low"]) - 1 for row in repeated)
    message = f"A typical interval reaches ±{reach:.0%}."
    if reach <= NOISY:
        return Finding("noise", "passed", message)
    return Finding(
        "noise", "fired", f"The timings are noisy. {message}", "Stop other work, or raise --budget."
    )


def _budget(run: Run, untimed: Sequence[str]) -> Finding:
    budget, rounds = (
        format_time(run.options["budget_s"]),
        len({trial.round for trial in run.trials}),
    )
    if untimed:
        message = f"Time or scratch space was too short for: {'; '.join(untimed)}."
    elif rounds < 3:
        message = (
            f"{budget} allowed only {format_count(rounds, 'round')}, so the intervals are wide."
        )
    else:
        return Finding("budget", "passed", f"{budget} allowed {rounds} rounds.")
    return Finding("budget", "fired", message, "Raise --budget, or name fewer --splits.")


def _sample_size(run: Run) -> Finding:
    about = run.about
    variation = max(
        max(cost["bytes_variation"], cost["cpu_variation"])
        for cost in run.costs
        if cost["eligible"]
    )
    margin = sampling_margin(variation, about.sampled, about.source_samples - about.bad_samples)
    message = (
        f"The {about.sampled:,} samples give the source's mean costs to ±{math.expm1(margin):.0%}."
    )
    if margin <= 0.1:
        return Finding("sample_size", "passed", message)
    return Finding(
        "sample_size", "fired", message, "Raise --samples; four times as many halve that."
    )


def judge(run: Run, untimed: Sequence[str]) -> list[Finding]:
    return [
        _cache(
            run,
            "cold",
            "were not cold: their bytes did not come from storage. That happens on tmpfs, outside "
            "Linux, and to a source of only a few batches.",
            "Keep the source and --scratch on a real disk, or use `ppa recommend --disk RATE`.",
        ),
        _cache(
            run,
            "warm",
            "read from storage, so the sample does not fit in memory.",
            "Pass fewer --samples.",
        ),
        _noise(run),
        _budget(run, untimed),
        _sample_size(run),
    ]
