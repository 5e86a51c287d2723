"""Wording advice for the user: the answer first, then its reasons, then what to type next."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

from ppa.advice.advice import Advice
from ppa.advice.candidate import Candidate, first_per_split
from ppa.pipeline.strategy import NONE, ORIGINAL, PACKED, SHARD_BYTES
from ppa.reporting import labels
from ppa.reporting.labels import candidate_label, format_interval
from ppa.reporting.next_steps import format_load_call
from ppa.units import format_count, format_number, format_rate, format_size, format_time
from ppa.wording import spell_command, translate


@dataclass(frozen=True)
class AdviceSummary:
    """Advice as sentences and table rows, ready for the terminal or the HTML report."""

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
        details=list(map(translate, _details(advice))),
        rows=[row for row in rows if row.eligible or row.basis == "measured"],
        exclusions=list(map(translate, _exclusions(rows))),
        asides=list(map(translate, _asides(advice))),
        next_steps=list(_next_steps(advice)),
    )


def _has_other_worker_count(advice: Advice) -> bool:
    """Whether the user's DataLoader was rated with another `num_workers` than its own."""
    baseline, options = advice.baseline, advice.run.options
    if not baseline or baseline.split != ORIGINAL or options.get("inline"):
        return False
    return options["own_workers"] not in (None, baseline.workers)


def _headline(advice: Advice) -> str:
    best, baseline = advice.best, advice.baseline
    rate = f"{format_number(best.samples_per_s)} samples/s"
    today = "your DataLoader" if baseline and baseline.split == ORIGINAL else "reading the source"
    if best is baseline and _has_other_worker_count(advice):
        return f"Keep your DataLoader, with num_workers={best.workers}: {rate}."
    if best is baseline:
        return f"Change nothing: {today} gives {rate}."
    if baseline and _has_other_worker_count(advice):
        today += f" with {format_count(baseline.workers, 'worker')}"
    if baseline:
        rate += f", {best.samples_per_s / baseline.samples_per_s:.1f}× as fast as {today}"
    what = "Store the source" if best.split == PACKED else "Store the output of"
    choice = f"{'Store the mix' if len(best.shares) > 1 else what} {candidate_label(best)}"
    if best.split == NONE:
        choice = f"Store nothing, and use ppa's loader{candidate_label(best).removeprefix(NONE)}"
    return f"{choice}: {rate}."


def _details(advice: Advice) -> Iterator[str]:
    best = advice.best
    spread = f" ({format_interval(best.low, best.high)})" if best.low < best.high else ""
    conditions = f"{labels.describe_cache(best)}, with {format_count(best.workers, 'worker')}"
    limit = labels.BOTTLENECK_NAMES[best.bottleneck]
    yield f"That is {best.basis}{spread}, {conditions}. The limit is {limit}."
    if advice.run.options.get("inline"):
        yield "Your dataset works in no worker, so reading it can use only one core."
    elif _has_other_worker_count(advice):
        own = advice.run.options["own_workers"]
        yield f"Your DataLoader has num_workers={own}. Here it gets the cores that ppa gets."
    if best.bytes_total:
        size, took = format_size(best.bytes_total), format_time(best.build_s)
        line = f"It takes {size}, and about {took} to build"
        if (epochs := best.break_even_epochs) is not None:
            later = f"after {format_count(math.ceil(epochs), 'epoch')}"
            line += f", which pays off {'in the first epoch' if epochs <= 1 else later}"
        yield f"{line}."
    if best.rewrites:
        distance = labels.describe_inexactness(best)
        yield f"Its output is not exact ({distance}); --exact gives the best that is."
    rivals = " and ".join(f'"{candidate_label(rival)}"' for rival in first_per_split(advice.rivals))
    if advice.verdict == "tie":
        yield f"It ties with {rivals}, and the smaller store wins."
    elif advice.verdict == "undecided":
        yield f"The verdict is undecided: {rivals} may be as good."
    if (confirmed := advice.confirmation) and confirmed.rate:
        value, low, high = confirmed.rate
        timed = f"{format_number(value)} samples/s ({format_interval(low, high)})"
        yield f"Timed under these limits, in run {confirmed.run_id}: {timed}."
    elif confirmed:
        yield f"It was not confirmed: {confirmed.reason}."


def _rows(advice: Advice) -> list[Candidate]:
    rows = []
    for key in dict.fromkeys((c.split, c.rewrites) for c in advice.candidates):
        first, *others = (c for c in advice.candidates if (c.split, c.rewrites) == key)
        fastest = max([first, *others], key=lambda c: (c.eligible, c.samples_per_s))
        gains = fastest.eligible > first.eligible or fastest.ratio_to(first).low > 1
        notable = (advice.best, fastest if gains else None)
        rows += [first, *(c for c in others if c.basis == "measured" or c in notable)]
    return rows


def _with_rewrites(split: str, rewrites: str) -> str:
    return f"{split} with {rewrites}" if rewrites else split


def _exclusions(rows: list[Candidate]) -> Iterator[str]:
    for reason in dict.fromkeys(row.reason for row in rows if not row.eligible):
        splits = (_with_rewrites(row.split, row.rewrites) for row in rows if row.reason == reason)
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
    winners = []
    for it in advice.flips:
        low, high = it.from_bytes_per_s, it.to_bytes_per_s
        split = "your DataLoader" if it.split == ORIGINAL else _with_rewrites(it.split, it.rewrites)
        if high is None:
            winners.append(f"above that, {split}" if low else f"{split} wins at any speed")
        else:
            rate = format_rate(float(f"{high:.2g}"))
            winners.append(f"up to {rate}, {split}" if low else f"below {rate}, {split} wins")
    if winners:
        yield f"By disk speed, when reads are cold: {'; '.join(winners)}."
    for finding in advice.findings:
        if finding.remedy and finding.status != "fired":
            yield f"{finding.message} {finding.remedy}"


def _short_path(path: str) -> str:
    relative = os.path.relpath(path) if os.path.isabs(path) else path  # else it is a URL
    shorter = relative if len(relative) < len(path) else path
    return f"./{shorter}" if shorter.startswith("-") else shorter


def _next_steps(advice: Advice) -> Iterator[str]:
    if advice.best.split != ORIGINAL:
        yield from _build_and_load_steps(advice)
    elif not _has_other_worker_count(advice):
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
    arguments.append(f"batch_size={options['batch_size']}")
    arguments.append(f"shuffle={'block' if best.shuffle == 'block' else True!r}")
    arguments.append(f"workers={best.workers}")
    if "," in next(s.executors for s in advice.run.splits if s.split in best.shares):
        arguments.append(f"executor={best.executor!r}")
    arguments += ["cache='memory'"] if best.cache == "memory" else []
    arguments += ["on_error='skip'"] if about.bad_samples else []
    yield f"ppa.Loader({', '.join(arguments)})"
