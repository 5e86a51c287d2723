"""A profile from start to end: groundwork, then rounds of trials until the budget is spent."""

import json
import random
from dataclasses import asdict, replace
from pathlib import Path

from ppa.engine.exif_check import find_ignored_rotations
from ppa.engine.inspection import inspect_stages, inspection_warnings
from ppa.engine.sample_index import SampleIndex
from ppa.engine.workers import watchdog
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, ORIGINAL
from ppa.profiling import findings
from ppa.profiling.options import ProfileOptions
from ppa.profiling.planner import MAX_ROUNDS, SCREENING_ROUNDS, PlannedTrial, TrialPlanner
from ppa.profiling.preparation import ProfileSetup, set_up_profile, write_rate
from ppa.profiling.run_log import ProfileRunLog
from ppa.profiling.trial import TrialConfig
from ppa.profiling.trial_runner import TrialRunner, free_bytes, open_workspace
from ppa.progress import Progress
from ppa.results.run import Run
from ppa.sources.dispatch import list_source

GRACE_S = 8.0
"""How far the first round may run past the budget, for trials beyond each split's first."""

_ROUND_S, _TRIAL_OVERHEAD_S, _USUAL_BATCHES = 1.0, 0.12, 9


@watchdog.time_limit(watchdog.TRIAL_LIMIT_S)
def profile(pipeline: Pipeline, options: ProfileOptions, db: Path, progress: Progress) -> Run:
    progress.begin("Listing the source")
    listing = list_source(pipeline)
    for note in listing.notes:
        progress.note(note)
    journal = ProfileRunLog(db, "profile", pipeline, options)
    progress.begin("Starting", options.budget_s, timed=True)
    pipeline = inspect_stages(pipeline, SampleIndex.from_source(pipeline, listing), reruns=True)
    options = options.with_known(pipeline)
    with open_workspace(options.scratch, pipeline) as space:
        ground = set_up_profile(pipeline, listing, options, space, progress)
        failures, sampled = ground.survey.failures, len(ground.sample)
        with journal.running(
            *ground.stages,
            *ground.splits,
            *ground.probes,
            *ground.findings,
            findings.bad_samples(failures, sampled + len(failures)),
            *findings.of_pipeline(
                pipeline,
                inspection_warnings(pipeline) | find_ignored_rotations(pipeline, ground.near),
            ),
            options=json.dumps(asdict(options)),
            source_samples=len(listing),
            outputs_per_sample=ground.survey.outputs_per_sample,
            sampled=sampled,
            bad_samples=len(failures),
            same_disk=ground.same_disk,
        ):
            bench = TrialRunner(
                pipeline, ground.sample, ground.near, space,
                cores=options.cores, batch_size=options.batch_size,
                trial_s=options.trial_s, seed=options.seed,
                outputs_per_sample=ground.survey.outputs_per_sample,
            )  # fmt: skip
            rounds = _Rounds(options, ground, bench, space.folder, journal, progress)
            try:
                rounds.run()
            finally:
                journal.recorder.save(*findings.judge(journal.recorder.run(), rounds.untimed()))
    return journal.recorder.run()


class _Rounds:
    def __init__(
        self,
        options: ProfileOptions,
        ground: ProfileSetup,
        bench: TrialRunner,
        folder: Path,
        journal: ProfileRunLog,
        progress: Progress,
    ) -> None:
        self._options, self._bench, self._folder = options, bench, folder
        self._journal, self._progress = journal, progress
        self._samples = len(ground.sample) * ground.survey.outputs_per_sample
        self._output_bytes = ground.stages[-1].bytes_out
        self._cold_source = ground.sample.records is None
        self._splits = {record.variant: record for record in ground.splits}
        self._write_bytes_per_s = write_rate(ground.probes, options)
        self._screening: list[TrialConfig] = []
        self._needed: dict[str, TrialConfig] = {}
        """Each split's first cell. No answer can do without them, so no budget holds them back."""
        self._took_s: dict[TrialConfig, float] = {}
        self._gil_timed: set[tuple[int, str]] = set()

    def untimed(self) -> list[str]:
        return [str(cell) for cell in self._screening if cell not in self._took_s]

    def run(self) -> None:
        shuffler = random.Random(self._options.seed)
        for number in range(MAX_ROUNDS):
            planned = TrialPlanner(
                self._options, self._journal.recorder.run(), self._cold_source
            ).round(number)
            self._screening = self._screening or [plan.cell for plan in planned]
            chosen = self._prepare(planned, number)
            if not chosen:
                return
            if number:
                self._bench.new_round()
            shuffler.shuffle(chosen)  # so that drift favours no strategy
            needed = [] if number else list(self._needed.values())
            if not number:  # should time run out, it is the cells that decide nothing that go
                chosen.sort(key=lambda plan: plan.cell.cache != planned[0].cell.cache)
                chosen.sort(key=lambda plan: plan.cell not in needed)
            for plan in chosen:
                if plan.cell not in needed and self._left_s(number) <= 0:
                    return
                self._time(plan.cell, number)

    def _left_s(self, number: int) -> float:
        return self._options.budget_s + (0 if number else GRACE_S) - self._journal.elapsed_s

    def _prepare(self, planned: list[PlannedTrial], number: int) -> list[PlannedTrial]:
        """Those cells that there is time and room for, made ready."""
        chosen: list[PlannedTrial] = []
        booked_s, rounds_due = 0.0, max(1, SCREENING_ROUNDS - number) if number else 1
        for plan in planned:
            if cramped := findings.shared_memory(
                plan.cell, self._batch_size(plan) * self._output_bytes
            ):
                self._journal.recorder.save(cramped)
                continue
            trial_s, bytes_due = self._trial_s(plan), self._bytes_due(plan.cell)
            building_s = self._building_s(plan.cell, bytes_due)
            # The first cells of a round leave time to be repeated in the rounds that are still due.
            fits = rounds_due * (_ROUND_S + booked_s + trial_s) + building_s <= self._left_s(number)
            # One slow cell must not use up the time of all the others.
            modest = trial_s <= max(self._options.budget_s / 8, 2)
            strategy = plan.cell.strategy
            needed = not (number or strategy.rewrites or strategy.split in self._needed)
            if not (needed or (fits and modest)) or bytes_due > free_bytes(self._folder):
                continue
            self._progress.describe(f"Preparing {plan.cell}")
            self._build(plan.cell)
            if self._bench.prepare(plan.cell, plan.rate):
                chosen.append(plan)
                booked_s += trial_s
                if needed:
                    self._needed[strategy.split] = plan.cell
        return chosen

    def _batch_size(self, plan: PlannedTrial) -> int:
        stored = self._splits[plan.cell.strategy.variant]
        largest = max(stored.raw_bytes_per_sample, self._output_bytes)
        return self._bench.batch_size(plan.cell, plan.rate, largest)

    def _trial_s(self, plan: PlannedTrial) -> float:
        batches = _USUAL_BATCHES if plan.cell.executor == "threads" else 8 * plan.cell.workers
        guess = max(self._options.trial_s, batches * self._batch_size(plan) / plan.rate)
        return self._took_s.get(plan.cell, guess) + _TRIAL_OVERHEAD_S

    def _bytes_due(self, cell: TrialConfig) -> float:
        if cell.strategy.split in (NONE, ORIGINAL) or self._bench.is_built(cell.strategy):
            return 0
        return self._samples * self._splits[cell.strategy.variant].bytes_per_sample

    def _building_s(self, cell: TrialConfig, bytes_due: float) -> float:
        cpu_us = self._splits[cell.strategy.variant].build_cpu_us if bytes_due else 0
        return (
            self._samples * cpu_us / 1e6 / self._options.cores + bytes_due / self._write_bytes_per_s
        )

    def _build(self, cell: TrialConfig) -> None:
        """Materialise the cell's store, whose size and cost then replace those estimated."""
        key = cell.strategy.variant
        built = self._bench.build(cell.strategy)
        if self._splits[key].build_s is None:
            measured = replace(self._splits[key], build_s=0.0)
            if built.bytes_total:
                measured = replace(
                    measured,
                    bytes_per_sample=built.bytes_total / self._samples,
                    build_cpu_us=1e6 * built.cpu_s / self._samples,
                    build_s=built.seconds,
                )
            self._splits[key] = measured
            self._journal.recorder.save(measured)

    def _time(self, cell: TrialConfig, number: int) -> None:
        self._progress.describe(f"Round {number + 1}: {cell}")
        work = self._splits[cell.strategy.variant].offline_stages, cell.strategy.rewrites
        first = cell not in self._took_s
        plain = (
            cell.cache != "cold" and cell.strategy.codec == "none" and cell.executor == "threads"
        )
        gil = plain and work not in self._gil_timed
        tries = 2 if self._journal.elapsed_s < self._options.budget_s else 1
        *disturbed, record = self._bench.time(cell, number, storage=first, gil=gil, tries=tries)
        warmup_s = record.warmup_batches * record.batch_size / record.samples_per_s
        forking_s = 0 if cell.executor == "threads" else record.first_batch_s
        self._took_s[cell] = forking_s + warmup_s + record.seconds
        self._gil_timed |= {work} if gil else set()
        self._journal.recorder.save(*disturbed, record)
