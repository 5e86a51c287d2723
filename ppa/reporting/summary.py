"""Advice in the user's words: the answer first, then its reasons, then what to type."""

import math
import os
import shlex
from dataclasses import dataclass

from ppa.advice.advice import Advice
from ppa.advice.candidate import Candidate, first_per_split
from ppa.pipeline.strategy import NONE, ORIGINAL, PACKED, SHARD_BYTES
from ppa.reporting.next_steps import format_load_call
from ppa.units import format_count, format_number, format_rate, format_size, format_time

BOTTLENECK_NAMES = {
    "cpu": "the CPU",
    "bandwidth": "the disk's bandwidth",
    "iops": "the disk's reads a second",
    "serial": "work that one process can't share out (the GIL, or memory bandwidth)",
    "target": "the target",
}


@dataclass(frozen=True)
class AdviceSummary:
    headline: str
    details: list[str]
    rows: list[Candidate]
    """The candidates worth a line: every split, and a codec only where it beats the others."""
    exclusions: list[str]
    asides: list[str]
    next_steps: list[str]


def summarize_advice(advice: Advice) -> AdviceSummary:
    rows = _rows(advice)
    return AdviceSummary(
        headline=_headline(advice),
        details=_details(advice),
        rows=[row for row in rows if row.eligible or row.basis == "measured"],
        exclusions=_exclusions(rows),
        asides=_asides(advice),
        next_steps=_next_steps(advice),
    )


def candidate_label(candidate: Candidate) -> str:
    if candidate.split == ORIGINAL:
        return "your DataLoader"
    extras = [
        candidate.rewrites,
        candidate.codec != "none" and candidate.codec,
        candidate.shuffle != "full" and f"{candidate.shuffle} shuffle",
        candidate.shard_bytes != SHARD_BYTES and f"{format_size(candidate.shard_bytes)} shards",
        candidate.cache == "memory" and "in memory",
        candidate.executor != "threads" and candidate.executor,
    ]
    return ", ".join([candidate.split, *(extra for extra in extras if extra)])


def format_interval(low: float, high: float) -> str:
    return f"{format_number(low)}–{format_number(high)}"


def describe_cache(candidate: Candidate) -> str:
    partial = candidate.cache == "partial"
    return f"{candidate.cached_share:.0%} cached" if partial else candidate.cache


def describe_inexactness(candidate: Candidate) -> str:
    if candidate.psnr_db is None:
        return "no difference was seen"
    worst = f"{100 * (candidate.worst_error or 0):.2g}"
    return f"PSNR {candidate.psnr_db:.0f} dB, and at worst {float(worst):g}% of the values' range"


def _has_other_worker_count(advice: Advice) -> bool:
    """Whether the figure for the user's DataLoader is for other workers than it has."""
    plain, options = advice.baseline, advice.run.options
    if not plain or plain.split != ORIGINAL or options.get("inline"):
        return False
    return options["own_workers"] not in (None, plain.workers)


def _headline(advice: Advice) -> str:
    best, plain = advice.best, advice.baseline
    rate = f"{format_number(best.samples_per_s)} samples/s"
    today = "your DataLoader" if plain and plain.split == ORIGINAL else "reading the source"
    if best is plain and _has_other_worker_count(advice):
        return f"Keep your DataLoader, with num_workers={best.workers}: {rate}."
    if best is plain:
        return f"Change nothing: {today} gives {rate}."
    if plain and _has_other_worker_count(advice):
        today += f" with {format_count(plain.workers, 'worker')}"
    gain = f", {best.samples_per_s / plain.samples_per_s:.1f}× as fast as {today}" if plain else ""
    what = "Store the source" if best.split == PACKED else "Store the output of"
    choice = f"{'Store the mix' if len(best.shares) > 1 else what} {candidate_label(best)}"
    if best.split == NONE:
        choice = f"Store nothing, and use ppa's loader{candidate_label(best).removeprefix(NONE)}"
    return f"{choice}: {rate}{gain}."


def _details(advice: Advice) -> list[str]:
    best = advice.best
    spread = f" ({format_interval(best.low, best.high)})" if best.low < best.high else ""
    lines = [
        f"That is {best.basis}{spread}, {describe_cache(best)}, with "
        f"{format_count(best.workers, 'worker')}. The limit is {BOTTLENECK_NAMES[best.bottleneck]}."
    ]
    if advice.run.options.get("inline"):
        lines.append("Your dataset works in no worker, so reading it can use only one core.")
    elif _has_other_worker_count(advice):
        own = advice.run.options["own_workers"]
        lines.append(
            f"Your DataLoader has num_workers={own}. Here it gets the cores that ppa gets."
        )
    if best.bytes_total:
        size, took = format_size(best.bytes_total), format_time(best.build_s)
        line = f"It takes {size}, and about {took} to build"
        if best.break_even_epochs is not None:
            epochs = best.break_even_epochs
            line += ", which pays off " + (
                "in the first epoch"
                if epochs <= 1
                else f"after {format_count(math.ceil(epochs), 'epoch')}"
            )
        lines.append(f"{line}.")
    if best.rewrites:
        lines.append(
            f"Its output is not exact ({describe_inexactness(best)}); --exact gives the best that is."
        )
    rivals = " and ".join(f'"{candidate_label(rival)}"' for rival in first_per_split(advice.rivals))
    if advice.verdict == "tie":
        lines.append(f"It ties with {rivals}, and the smaller store wins.")
    elif advice.verdict == "undecided":
        lines.append(f"The verdict is undecided: {rivals} may be as good.")
    if confirmed := advice.confirmation:
        if confirmed.rate:
            value, low, high = confirmed.rate
            timed = f"{format_number(value)} samples/s ({format_interval(low, high)})"
            lines.append(f"Timed under these limits, in run {confirmed.run_id}: {timed}.")
        else:
            lines.append(f"It was not confirmed: {confirmed.reason}.")
    return lines


def _rows(advice: Advice) -> list[Candidate]:
    rows = []
    for key in dict.fromkeys((c.split, c.rewrites) for c in advice.candidates):
        first, *others = (c for c in advice.candidates if (c.split, c.rewrites) == key)
        fastest = max([first, *others], key=lambda c: (c.eligible, c.samples_per_s))
        gains = fastest.eligible > first.eligible or fastest.ratio_to(first).low > 1
        rows += [
            first,
            *(
                c
                for c in others
                if c is advice.best or c.basis == "measured" or (gains and c is fastest)
            ),
        ]
    return rows


def _exclusions(rows: list[Candidate]) -> list[str]:
    lines = []
    for reason in dict.fromkeys(row.reason for row in rows if not row.eligible):
        splits = dict.fromkeys(
            f"{row.split} with {row.rewrites}" if row.rewrites else row.split
            for row in rows
            if row.reason == reason
        )
        lines.append(f"Not eligible: {', '.join(splits)}, since {reason}.")
    return lines


def _asides(advice: Advice) -> list[str]:
    lines, best = [], advice.best
    all_timed = all(rival.basis != "untimed" for rival in advice.rivals)
    if advice.mix and len(best.shares) == 1 and advice.mix.samples_per_s > best.samples_per_s:
        gain = advice.mix.samples_per_s / best.samples_per_s
        hint = "" if advice.question.mix else "; --mix considers it"
        lines.append(f"The mix {candidate_label(advice.mix)} would be {gain:.2f}× as fast{hint}.")
    elif len(best.shares) == 1 and best.bottleneck != "target" and all_timed:
        lines.append("No mix of splits would be faster.")
    bands = []
    for band in advice.flips:
        low, high = band.from_bytes_per_s, band.to_bytes_per_s
        split = "your DataLoader" if band.split == ORIGINAL else band.split
        split += f" with {band.rewrites}" if band.rewrites else ""
        if high is None:
            bands.append(f"above that, {split}" if low else f"{split} wins at any speed")
        else:
            rate = format_rate(float(f"{high:.2g}"))
            bands.append(f"up to {rate}, {split}" if low else f"below {rate}, {split} wins")
    if bands:
        lines.append(f"By disk speed, when reads are cold: {'; '.join(bands)}.")
    hints = (it for it in advice.findings if it.remedy and it.status != "fired")
    return lines + [f"{hint.message} {hint.remedy}" for hint in hints]


def _short_path(path: str) -> str:
    relative = os.path.relpath(path) if os.path.isabs(path) else path  # else it is a URL
    shorter = relative if len(relative) < len(path) else path
    return f"./{shorter}" if shorter.startswith("-") else shorter


def _next_steps(advice: Advice) -> list[str]:
    best, about = advice.best, advice.run.about
    if best.split == ORIGINAL and _has_other_worker_count(advice):
        step = f"Give your DataLoader num_workers={best.workers}."
        if advice.run.options["own_workers"]:
            return [step]
        return [step, "If your dataset keeps a file open, let each worker open its own."]
    if best.split == ORIGINAL:
        return ["Keep your DataLoader."]
    spec, swap = _short_path(about.spec_path or "."), advice.run.options["swap"]
    data = about.data_path and _short_path(about.data_path)
    arguments = [format_load_call(spec, data, swap) if about.spec_path else "pipeline"]
    scratch = advice.run.options["scratch"]
    steps, out = [], f"{scratch}/store" if advice.setting.store.latency_s else "store"
    if best.split != NONE or best.rewrites:
        options = {
            "--data": data,
            "--out": out,
            "--split": best.split,
            "--rewrites": best.rewrites,
            "--codec": best.codec != "none" and best.codec,
            "--shuffle": best.shuffle != "full" and best.shuffle,
            "--shard-size": best.shard_bytes != SHARD_BYTES and f"{best.shard_bytes}B",
            "--on-error": about.bad_samples and "skip",
        }
        words = [str(word) for pair in options.items() if pair[1] for word in pair]
        command = shlex.join(["ppa", "build", spec, *words, *["--no-swap"] * (not swap)])
        call = f"ppa.build(pipeline, {out!r}, strategy=advice.best)"
        steps.append(command if about.spec_path else call)
        arguments.append(f"store={out!r}")
    if best.executor == "dataloader":
        return [
            *steps,
            f"DataLoader(ppa.Dataset({', '.join(arguments)}), num_workers={best.workers})",
        ]
    arguments.append(f"batch_size={advice.run.options['batch_size']}")
    arguments.append(f"shuffle={'block' if best.shuffle == 'block' else True!r}")
    arguments.append(f"workers={best.workers}")
    if "," in next(s.executors for s in advice.run.splits if s.split in best.shares):
        arguments.append(f"executor={best.executor!r}")
    arguments += ["cache='memory'"] if best.cache == "memory" else []
    arguments += ["on_error='skip'"] if about.bad_samples else []
    return [*steps, f"ppa.Loader({', '.join(arguments)})"]
