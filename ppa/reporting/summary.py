"""Wording advice for the user: the answer first, then its reasons, then what to type next."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

from ppa.advice.advice import Advice
from ppa.advice.candidate import Candidate, first_per_split
from ppa.advice.crossovers import DiskSpeedRange
from ppa.pipeline.strategy import BATCH_SIZE, NONE, ORIGINAL, SHARD_BYTES
from ppa.reporting import labels
from ppa.reporting.labels import candidate_label, format_interval
from ppa.reporting.lead import (
    Lead,
    RemedyRow,
    describe_remaining,
    has_other_worker_count,
    lead_of,
    remedy_rows,
    should_split_first,
)
from ppa.reporting.next_steps import format_load_call
from ppa.units import format_count, format_number, format_rate
from ppa.wording import spell_command, translate


@dataclass(frozen=True)
class AdviceSummary:
    """Advice as sentences and table rows, ready for the terminal or the HTML report."""

    lead: Lead
    details: list[str]
    remedies: list[RemedyRow]
    rows: list[Candidate]
    """The candidates worth a line: every split, and a codec only where it beats the others."""
    exclusions: list[str]
    asides: list[str]
    next_steps: list[str]


def summarize_advice(advice: Advice) -> AdviceSummary:
    rows = _rows(advice)
    return AdviceSummary(
        lead=lead_of(advice),
        details=list(map(translate, _details(advice))),
        remedies=remedy_rows(advice),
        rows=[row for row in rows if row.eligible or row.basis == "measured"],
        exclusions=list(map(translate, _exclusions(rows))),
        asides=list(map(translate, _asides(advice))),
        next_steps=list(_next_steps(advice)),
    )


def _details(advice: Advice) -> Iterator[str]:
    """What qualifies the lead, the weightiest first."""
    best = advice.best
    if best.rewrites:
        distance = labels.describe_inexactness(best)
        yield f"Its output is not exact ({distance}); --exact gives the best that is."
    if (confirmed := advice.confirmation) and confirmed.rate:
        value, low, high = confirmed.rate
        timed = f"{format_number(value)} samples/s ({format_interval(low, high)})"
        yield f"Timed under these limits, in run {confirmed.run_id}: {timed}."
    elif confirmed:
        yield f"It was not confirmed: {confirmed.reason}."
    spread = f" ({format_interval(best.low, best.high)})" if best.low < best.high else ""
    conditions = f"{labels.describe_cache(best)}, with {format_count(best.workers, 'worker')}"
    line = f"That rate is {best.basis}{spread}, {conditions}."
    if best.stores and (epochs := best.break_even_epochs) is not None:
        later = f"after {format_count(math.ceil(epochs), 'epoch')}"
        line += f" The store pays off {'in the first epoch' if epochs <= 1 else later}."
    yield line
    if remaining := describe_remaining(advice):
        yield remaining
    if advice.run.options.get("inline"):
        yield "Your dataset works in no worker, so reading it can use only one core."
    elif advice.baseline and has_other_worker_count(advice):
        own, given = advice.run.options["own_workers"], advice.baseline.workers
        yield f"Your DataLoader has num_workers={own}. These figures give it {given}, like ppa."
    rivals = labels.format_list(
        [f'"{candidate_label(it)}"' for it in first_per_split(advice.rivals)]
    )
    if advice.verdict == "tie":
        yield f"It ties with {rivals}{', and the smaller store wins' if best.stores else ''}."


def _rows(advice: Advice) -> list[Candidate]:
    rows = []
    for key in dict.fromkeys((c.split, c.rewrites) for c in advice.candidates):
        first, *others = (c for c in advice.candidates if (c.split, c.rewrites) == key)
        fastest = max([first, *others], key=lambda c: (c.eligible, c.samples_per_s))
        gains = fastest.eligible > first.eligible or fastest.ratio_to(first).low > 1
        notable = (advice.best, fastest if gains else None)
        rows += [first, *(c for c in others if c.basis == "measured" or c in notable)]
    return rows


def _exclusions(rows: list[Candidate]) -> Iterator[str]:
    for reason in dict.fromkeys(row.reason for row in rows if not row.eligible):
        splits = (
            labels.split_label(row.split, row.rewrites) for row in rows if row.reason == reason
        )
        yield f"Not eligible: {', '.join(dict.fromkeys(splits))}, since {reason}."


def _asides(advice: Advice) -> Iterator[str]:
    best, mix = advice.best, advice.mix
    all_timed = all(rival.basis != "untimed" for rival in advice.rivals)
    if mix and len(best.shares) == 1 and mix.samples_per_s > best.samples_per_s:
        gain = mix.samples_per_s / best.samples_per_s
        hint = "" if advice.question.mix else "; --mix considers it"
        yield f"The mix {candidate_label(mix)} would be {gain:.2f}× as fast{hint}."
    elif len(best.shares) == 1 and not best.meets_target and all_timed:
        yield "No mix of splits would be faster."
    if advice.flips:
        yield f"By disk speed, when reads are cold: {'; '.join(map(_band, advice.flips))}."
    for finding in advice.findings:
        if finding.remedy and finding.status != "fired":
            yield f"{finding.message} {finding.remedy}"


def _band(it: DiskSpeedRange) -> str:
    low, high = it.from_bytes_per_s, it.to_bytes_per_s
    speeds = "above that" if low else "at any speed"
    if high:
        speeds = f"{'up to' if low else 'below'} {format_rate(float(f'{high:.2g}'))}"
    names = [labels.split_label(it.split, it.rewrites), *map(labels.split_label, it.ties)]
    tie = " tie" if it.verdict == "tie" else " can't be told apart"
    return f"{speeds}, {labels.format_list(names)}{tie if it.ties else ''}"


def _short_path(path: str) -> str:
    relative = os.path.relpath(path) if os.path.isabs(path) else path  # else it is a URL
    shorter = relative if len(relative) < len(path) else path
    return f"./{shorter}" if shorter.startswith("-") else shorter


def _next_steps(advice: Advice) -> Iterator[str]:
    if should_split_first(advice):
        yield "Change the dataset's code as suggested, and profile again."
    elif advice.best.split != ORIGINAL:
        yield from _build_and_load_steps(advice)
    elif not has_other_worker_count(advice):
        yield "Keep your DataLoader."
    else:
        yield f"Give your DataLoader num_workers={advice.best.workers}."
        if not advice.run.options["own_workers"]:
            yield "If your dataset keeps a file open, let each worker open its own."


def _build_and_load_steps(advice: Advice) -> Iterator[str]:
    best, about, options = advice.best, advice.run.about, advice.run.options
    spec, swap = _short_path(about.spec_path or "."), options["swap"]
    data = about.data_path and _short_path(about.data_path)
    arguments = [format_load_call(spec, data, swap) if about.spec_path else "pipeline"]
    if best.split != NONE or best.rewrites:
        out = f"{options['scratch']}/store" if advice.setting.store.latency_s else "store"
        flags = {
            "--data": data,
            "--out": out,
            "--split": best.split,
            "--rewrites": best.rewrites,
            "--codec": best.codec != "none" and best.codec,
            "--shuffle": best.shuffle != "full" and best.shuffle,
            "--shard-size": best.shard_bytes != SHARD_BYTES and f"{best.shard_bytes}B",
            "--on-error": about.bad_samples and "skip",
        }
        words = [str(word) for pair in flags.items() if pair[1] for word in pair]
        command = spell_command("ppa", "build", spec, *words, *([] if swap else ["--no-swap"]))
        yield command if about.spec_path else f"ppa.build(pipeline, {out!r}, strategy=advice.best)"
        arguments.append(f"store={out!r}")
    if best.executor == "dataloader":
        yield f"DataLoader(ppa.Dataset({', '.join(arguments)}), num_workers={best.workers})"
        return
    # A default that is spelled out would replace the batches and order of the user's DataLoader.
    arguments += [f"batch_size={size}"] if (size := options["batch_size"]) != BATCH_SIZE else []
    arguments += ["shuffle='block'"] if best.shuffle == "block" else []
    arguments.append(f"workers={best.workers}")
    if "," in next(s.executors for s in advice.run.splits if s.split in best.shares):
        arguments.append(f"executor={best.executor!r}")
    arguments += ["cache='memory'"] if best.cache == "memory" else []
    arguments += ["on_error='skip'"] if about.bad_samples else []
    yield f"ppa.Loader({', '.join(arguments)})"
