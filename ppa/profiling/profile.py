"""A profile from start to end: its setup, then rounds of trials until the budget is spent."""

import contextlib
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from ppa.engine.document_groups import documents_of
from ppa.engine.exif_check import find_ignored_rotations
from ppa.engine.inspection import inspect_stages, inspection_warnings
from ppa.engine.sample_index import SampleIndex
from ppa.engine.spooling import preview_samples, source_size
from ppa.engine.video import excerpt_share
from ppa.engine.workers import watchdog
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, ORIGINAL, Strategy
from ppa.profiling import findings
from ppa.profiling.core_timing import CoreTimer
from ppa.profiling.lines.findings import is_worth_timing, judge_lines
from ppa.profiling.loader_stages import time_loader_stages
from ppa.profiling.options import ProfileOptions
from ppa.profiling.planner import MAX_ROUNDS, SCREENING_ROUNDS, TrialPlanner
from ppa.profiling.preparation import ProfileSetup, set_up_profile, write_rate
from ppa.profiling.run_log import ProfileRunLog
from ppa.profiling.trial import TrialConfig
from ppa.profiling.trial_runner import ProfileWorkspace, TrialRunner, open_workspace
from ppa.progress import Progress
from ppa.results.records import TableRecord
from ppa.results.run import Run
from ppa.sources.listing import SourceListing

GRACE_S = 8.0
"""How far the first round may run past the budget, for trials beyond each split's first."""

_LINES_S = 2.0
_ROUND_S, _TRIAL_OVERHEAD_S, _USUAL_BATCHES = 1.0, 0.12, 9


@watchdog.time_limit(watchdog.TRIAL_LIMIT_S)
def run_profile(
    pipeline: Pipeline,
    options: ProfileOptions,
    db: Path,
    progress: Progress,
    draw: Callable[[Pipeline, SourceListing], Sequence[TableRecord]] | None = None,
    gated: bool = False,
) -> Run:
    """Profile a pipeline, saving to the results file `db` as it goes.

    `draw` makes the report's pictures, and `gated` adds the timings for `ppa compare`.
    """
    progress.begin("Listing the source")
    listing = preview_samples(pipeline)
    for note in listing.notes:
        progress.note(note)
    with contextlib.ExitStack() as stack:
        log = ProfileRunLog(db, "profile", pipeline, options)
        stack.callback(log.close)
        progress.begin("Starting", options.budget_s, timed=True)
        pipeline = inspect_stages(pipeline, SampleIndex.from_source(pipeline, listing), reruns=True)
        options = options.with_eligible_split(pipeline)
        space = stack.enter_context(open_workspace(options.scratch, pipeline))
        setup = set_up_profile(space, listing, options, progress)
        sample, failures = setup.sample, setup.sample.failures
        warnings = inspection_warnings(pipeline) | find_ignored_rotations(pipeline, sample.local)
        records, good = len(documents_of(listing)), len(documents_of(sample.local))
        lines = []
        if is_worth_timing(pipeline, setup.stages):
            progress.describe("Timing the dataset's lines")
            given = setup.stages[0].random, min(options.budget_s / 40, _LINES_S), options.seed
            lines = space.process.run_stages(judge_lines, pipeline, *given)
        timing = pipeline, sample.local, setup.stages, min(options.budget_s / 30, _LINES_S)
        packs = pipeline.before_packing(0) is not None
        with log.running(
            *space.process.run_stages(time_loader_stages, *timing),
            *(space.process.run_stages(draw, pipeline, sample.local) if draw else ()),
            *setup.stages,
            *setup.splits,
            *setup.probes,
            *setup.findings,
            *lines,
            findings.judge_samples(failures, good + len(failures), packs),
            *findings.judge_pipeline(pipeline, warnings),
            options=json.dumps(asdict(options)),
            source_samples=source_size(listing),
            outputs_per_sample=sample.outputs_per_sample * (len(listing) / records),
            sampled=len(sample.local),
            sampled_documents=good if packs else None,
            bad_samples=len(failures),
            same_disk=setup.same_disk,
        ):
            scheduler = _TrialScheduler(space, options, setup, log, progress)
            try:
                scheduler.run(CoreTimer(space, listing, setup, options) if gated else None)
            finally:
                log.save(*findings.judge_trials(log.read(), scheduler.untimed()))
        return log.read()


class _TrialScheduler:
    """Runs the planner's trials round by round, as far as the budget and the disk allow."""

    def __init__(
        self,
        space: ProfileWorkspace,
        options: ProfileOptions,
        setup: ProfileSetup,
        log: ProfileRunLog,
        progress: Progress,
    ) -> None:
        self._space, self._options, self._log, self._progress = space, options, log, progress
        self._runner = TrialRunner(space, setup.sample, options, options.trial_s)
        self._samples = setup.sample.outputs
        self._output_bytes, self._pass_us = setup.stages[-1].bytes_out, setup.pass_us
        self._cold_source = setup.sample.original.records is None
        self._splits = {record.variant: record for record in setup.splits}
        self._write_bytes_per_s = write_rate(setup.probes, options)
        self._screening: list[TrialConfig] = []
        self._needed: dict[str, TrialConfig] = {}
        """Each split's first trial. No answer can do without them, so no budget holds them back."""
        self._took_s: dict[TrialConfig, float] = {}
        self._gil_timed: set[tuple[int, str]] = set()

    def untimed(self) -> list[str]:
        """The trials planned for the first round that never ran."""
        return [str(config) for config in self._screening if config not in self._took_s]

    def run(self, core_timer: CoreTimer | None) -> None:
        shuffler = random.Random(self._options.seed)
        for number in range(MAX_ROUNDS):
            planned = self._planner().plan_round(number)
            self._screening = self._screening or list(planned)
            if not (chosen := self._prepare(planned, number)):
                return
            shuffler.shuffle(chosen)  # so that drift favours no strategy
            needed = [] if number else list(self._needed.values())
            if number:
                self._runner.new_round()
            else:  # should time run out, it is the trials that decide nothing that go
                chosen.sort(key=lambda it: (it not in needed, it.cache != self._screening[0].cache))
            for config in chosen:
                if config not in needed and self._left_s(number) <= 0:
                    break
                self._time(config, number)
                if core_timer and (timed := core_timer.visit_if_due(it.strategy for it in chosen)):
                    self._log.save(*timed)
            if not number:
                self._time_cold_reads()
            if self._left_s(number) <= 0:
                return

    def _time_cold_reads(self) -> None:
        """Time what the first round has shown to be missing, as there may be no second one."""
        for config, rate in self._planner().plan_cold_leader(self._took_s).items():
            self._runner.batch_size(config, rate, self._largest_bytes(config.strategy))
            if self._runner.prepare(config, rate):  # whatever the budget
                self._time(config, 0)
        for config in self._prepare(self._planner().plan_cold_curves(self._took_s), 0):
            self._time(config, 0)

    def _largest_bytes(self, strategy: Strategy) -> float:
        """The size of a sample as it is read or as it is delivered, whichever is larger."""
        split = self._splits[strategy.variant]
        return max(split.raw_bytes_per_sample * split.read_share, self._output_bytes)

    def _planner(self) -> TrialPlanner:
        return TrialPlanner(self._options, self._log.read(), self._cold_source)

    def _left_s(self, number: int) -> float:
        return self._options.budget_s + (0 if number else GRACE_S) - self._log.elapsed_s

    def _prepare(self, planned: dict[TrialConfig, float], number: int) -> list[TrialConfig]:
        """Make ready those of the trials for which there is time and room."""
        chosen: list[TrialConfig] = []
        booked_s, rounds_due = 0.0, max(1, SCREENING_ROUNDS - number) if number else 1
        for config, rate in planned.items():
            strategy, split = config.strategy, self._splits[config.strategy.variant]
            batch_size = self._runner.batch_size(config, rate, self._largest_bytes(strategy))
            if cramped := findings.judge_shared_memory(config, batch_size * self._output_bytes):
                self._log.save(cramped)
                continue
            in_groups = self._space.pipeline.before_packing(split.offline_stages) is not None
            task_size = 1 / split.rows_per_sample if in_groups else batch_size
            trial_s = self._trial_s(config, task_size / rate)
            build_bytes, build_s = self._build_cost(strategy)
            # The first trials of a round leave time to be repeated in the rounds still due.
            fits = rounds_due * (_ROUND_S + booked_s + trial_s) + build_s <= self._left_s(number)
            # One slow trial must not use up the time of all the others.
            modest = trial_s <= max(self._options.budget_s / 8, 2)
            needed = not (number or strategy.rewrites or strategy.split in self._needed)
            if not (needed or (fits and modest)) or build_bytes > self._space.free_bytes():
                continue
            self._progress.describe(f"Preparing {config}")
            self._build(strategy)
            if self._runner.prepare(config, rate):
                chosen.append(config)
                booked_s += trial_s
                if needed:
                    self._needed[strategy.split] = config
        return chosen

    def _trial_s(self, config: TrialConfig, batch_s: float) -> float:
        batches = _USUAL_BATCHES if config.executor == "threads" else 8 * config.workers
        guess = max(self._options.trial_s, batches * batch_s)
        return self._took_s.get(config, guess) + _TRIAL_OVERHEAD_S

    def _build_cost(self, strategy: Strategy) -> tuple[float, float]:
        """The bytes and seconds that the strategy's scratch store has yet to take."""
        if strategy.split in (NONE, ORIGINAL) or self._runner.is_built(strategy):
            return 0, 0
        split = self._splits[strategy.variant]
        samples = self._samples * excerpt_share(split.read_share)
        size = samples * split.bytes_per_sample
        cpu_s = samples * split.build_cpu_us / 1e6
        return size, cpu_s / self._options.cores + size / self._write_bytes_per_s

    def _build(self, strategy: Strategy) -> None:
        """Build the strategy's scratch store, whose size and cost then replace those estimated."""
        built, split = self._runner.build(strategy), self._splits[strategy.variant]
        if split.build_s is not None:
            return
        measured = replace(split, build_s=0.0)
        if built.bytes_total:
            samples = self._samples
            if split.read_share < 1:  # its videos were cut short, and count as parts of samples
                samples = built.bytes_total / split.bytes_per_sample
            measured = replace(
                split,
                bytes_per_sample=built.bytes_total / samples,
                build_cpu_us=1e6 * built.cpu_s / samples + self._pass_us,
                build_s=built.seconds,
            )
        self._splits[strategy.variant] = measured
        self._log.save(measured)

    def _time(self, config: TrialConfig, number: int) -> None:
        self._progress.describe(f"Round {number + 1}: {config}")
        work = self._splits[config.strategy.variant].offline_stages, config.strategy.rewrites
        plain = (config.strategy.codec, config.executor) == ("none", "threads")
        gil = plain and config.cache != "cold" and work not in self._gil_timed
        tries = 2 if self._log.elapsed_s < self._options.budget_s else 1
        *disturbed, record = self._runner.time(
            config, number, tries, time_storage=config not in self._took_s, time_gil=gil
        )
        warmup_s = record.warmup_batches * record.batch_size / record.samples_per_s
        forking_s = 0 if config.executor == "threads" else record.first_batch_s
        self._took_s[config] = forking_s + warmup_s + record.seconds
        if gil:
            self._gil_timed.add(work)
        self._log.save(*disturbed, record)
