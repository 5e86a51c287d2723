"""Diagnostics of a profile itself: bad samples, cache states, noise, budget and sample size."""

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
_SHM = "/dev/shm"


def judge_samples(failures: Sequence[SampleError], tried: int, packs: bool = False) -> Finding:
    """Name the samples on which a stage failed. Those of a pipeline that `packs` are documents."""
    samples = format_count(tried, "document" if packs else "sample")
    if not failures:
        return Finding("bad_samples", "passed", f"All {samples} tried were good.")
    named = "; ".join(f"{f.sample}: {f.stage} failed: {f.reason}" for f in failures[:5])
    more = f"; and {len(failures) - 5} more" if len(failures) > 5 else ""
    message = f"{len(failures)} of {samples} failed and were left out. {named}{more}."
    return Finding("bad_samples", "fired", message, "Fix them, or build with --on-error skip.")


def judge_pipeline(pipeline: Pipeline, warnings: Mapping[str, tuple[str, str]]) -> list[Finding]:
    """Findings from the warnings, each a message and a remedy, and from swapped transforms."""
    found = [Finding(rule, "fired", *said) for rule, said in warnings.items()]
    if pipeline.origin and pipeline.origin.summary:
        found.append(Finding("transforms", "passed", pipeline.origin.summary))
    return found


def judge_shared_memory(config: TrialConfig, batch_bytes: float) -> Finding | None:
    """A finding if a DataLoader's batches would fill shared memory, which kills its workers."""
    needed = batch_bytes * (2 * config.workers + 2)
    if config.executor != "dataloader" or not os.path.isdir(_SHM):
        return None
    if (free := shutil.disk_usage(_SHM).free) >= needed:
        return None
    message = (
        f"torch's DataLoader was not timed: it needs {format_size(needed)} in {_SHM}, which has "
        f"{format_size(free)} free. ppa.Loader needs none of it."
    )
    return Finding("shared_memory", "fired", message, "Enlarge it, as with docker run --shm-size.")


def _cache(run: Run, cache: str, fault: str, remedy: str) -> Finding:
    rule, trials = f"{cache}_cache", [trial for trial in run.trials if trial.cache == cache]
    if not trials:
        return Finding(rule, "not_applicable", f"No {cache} trial ran.")
    if splits := ", ".join(dict.fromkeys(t.split for t in trials if not t.cache_verified)):
        return Finding(rule, "fired", f"The {cache} trials of {splits} {fault}", remedy)
    message = f"The bytes read from storage show that every {cache} trial was {cache}."
    return Finding(rule, "passed", message)


def _noise(run: Run) -> Finding:
    repeated = [row for row in run.strategies if row["trials"] >= 3]
    if not repeated:
        return Finding("noise", "not_applicable", "No strategy was timed three times.")
    reach = statistics.median(math.sqrt(row["high"] / row["low"]) - 1 for row in repeated)
    message = f"A typical interval reaches ±{reach:.0%}."
    if reach <= NOISY:
        return Finding("noise", "passed", message)
    remedy = "Stop other work, or raise --budget."
    return Finding("noise", "fired", f"The timings are noisy. {message}", remedy)


def _budget(run: Run, untimed: Sequence[str]) -> Finding:
    budget, rounds = format_time(run.options["budget_s"]), len({it.round for it in run.trials})
    if untimed:
        message = f"Time or scratch space was too short for: {'; '.join(untimed)}."
    elif rounds < 3:
        only = format_count(rounds, "round")
        message = f"{budget} allowed only {only}, so the intervals are wide."
    else:
        return Finding("budget", "passed", f"{budget} allowed {rounds} rounds.")
    return Finding("budget", "fired", message, "Raise --budget, or name fewer --splits.")


def _sample_size(run: Run) -> Finding:
    about, costs = run.about, [cost for cost in run.costs if cost["eligible"]]
    count, source = about.sampled_documents or about.sampled, about.source_rows
    kinds = ("bytes", "cpu")
    spreads = ((it[f"{of}_variation"], it[f"{of}_residual"]) for it in costs for of in kinds)
    margin = max(sampling_margin(*it, about.sampled, source, source) for it in spreads)
    reach = math.expm1(margin)
    message = f"The {count:,} {about.noun}s give the source's mean costs to ±{reach:.0%}."
    if margin <= 0.1:
        return Finding("sample_size", "passed", message)
    remedy = "Raise --samples; four times as many halve that."
    return Finding("sample_size", "fired", message, remedy)


def judge_trials(run: Run, untimed: Sequence[str]) -> list[Finding]:
    """Whether the cache states held, and whether noise, budget and sample allow an answer."""
    not_cold = (
        "were not cold: their bytes did not come from storage. That happens on tmpfs, outside "
        "Linux, and to a source of only a few batches."
    )
    use_a_disk = "Keep the source and --scratch on a real disk, or use `ppa recommend --disk RATE`."
    not_warm = "read from storage, so the sample does not fit in memory."
    return [
        _cache(run, "cold", not_cold, use_a_disk),
        _cache(run, "warm", not_warm, "Pass fewer --samples."),
        _noise(run),
        _budget(run, untimed),
        _sample_size(run),
    ]
