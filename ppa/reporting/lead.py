"""The three lines that advice leads with, and its remedies, in words."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ppa.advice.advice import Advice
from ppa.advice.breakdown import DISK_BOUNDS, StageShare, TimeBreakdown
from ppa.advice.candidate import Candidate
from ppa.advice.choice import MIN_GAIN
from ppa.advice.remedies import STEP, Remedy
from ppa.pipeline.strategy import ORIGINAL, PACKED
from ppa.reporting import labels
from ppa.reporting.console import WIDTH
from ppa.reporting.labels import candidate_label, format_gain
from ppa.reporting.screen import clipped, width_of
from ppa.results.records import SPLIT_CHANGE
from ppa.units import format_count, format_number, format_rate, format_size, format_time

_LEAST_SHARE = 0.05


class Lead(NamedTuple):
    """What is slow, what to do about it, and what that gains and costs. Each fits a line."""

    slow: str
    action: str
    gain: str


class RemedyRow(NamedTuple):
    """A remedy as the cells of a table."""

    label: str
    gain: str
    interval: str
    rate: str
    cost: str
    advised: bool


def lead_of(advice: Advice) -> Lead:
    return Lead(*(_first_to_fit(forms(advice)) for forms in (_slow, _action, _gain)))


def _first_to_fit(forms: Iterable[str]) -> str:
    for form in forms:
        if width_of(form) <= WIDTH:
            break
    return clipped(form)


def has_other_worker_count(advice: Advice) -> bool:
    """Whether the user's DataLoader was rated with another `num_workers` than its own."""
    baseline, options = advice.baseline, advice.run.options
    if not baseline or baseline.split != ORIGINAL or options.get("inline"):
        return False
    return options["own_workers"] not in (None, baseline.workers)


def should_split_first(advice: Advice) -> bool:
    """Whether nothing beats today's loader, but a change to the dataset would allow a store."""
    could_split = any(it.rule == SPLIT_CHANGE for it in advice.run.findings)
    return could_split and advice.best is advice.baseline and not advice.best.meets_target


def _percent(stages: list[StageShare]) -> str:
    return f"{'~' if any(it.fused for it in stages) else ''}{sum(it.share for it in stages):.0%}"


def _stage_lists(breakdown: TimeBreakdown, whole: str) -> Iterator[str]:
    """The slowest stages with their shares of the `whole`, in ever fewer words.

    Random stages count together, since it is their sum that no store can take away.
    """
    random = [it for it in breakdown.stages if it.kind == "augment"]
    groups = [[it] for it in breakdown.stages if it not in random] + [random]
    groups.sort(key=lambda group: -sum(it.share for it in group))
    large = [group for group in groups if sum(it.share for it in group) >= _LEAST_SHARE]
    if not large:
        yield f"no one stage takes much of {whole}"
        return
    for count, inner in ((3, 3), (2, 3), (3, 2), (2, 2), (2, 1), (1, 2), (1, 1), (2, 0), (1, 0)):
        if count > 1 and inner == 1 and large[0] is random:
            continue  # then its second stage says more than the next group does
        said = list[str]()
        for group in large[:count]:
            name = group[0].stage if len(group) == 1 else "augmentation"
            members = (it for it in group[:inner] if it.share >= _LEAST_SHARE and len(group) > 1)
            named = ", ".join(f"{it.stage} {_percent([it])}" for it in members)
            share = f"{name} {_percent(group)}" if said else f"{name}, {_percent(group)} of {whole}"
            said.append(f"{share} ({named})" if named else share)
        yield "; ".join(said)


def _disk(advice: Advice, candidate: Candidate, breakdown: TimeBreakdown) -> str:
    disk = advice.setting.disk_of(candidate.blend[0][0])
    speed = format_rate(disk.bytes_per_s)
    if breakdown.bottleneck == "iops":
        speed = f"{format_number(disk.iops)} reads a second"
    place = "object storage" if disk.remote else "the disk"
    return (
        f"{place} ({speed}), for which the cores wait {breakdown.disk_wait_share:.0%} of the time"
    )


def _limits(advice: Advice, candidate: Candidate, it: TimeBreakdown, start: str) -> Iterator[str]:
    """Sentences that name a strategy's limit, in ever fewer words."""
    if it.bottleneck in DISK_BOUNDS:
        yield f"{start} {_disk(advice, candidate, it)}."
        return
    whole = "the CPU time"
    if it.basis == "unfused":
        whole = "ppa's stages' time" if candidate.split == ORIGINAL else "the stages' time"
    yield from (f"{start} {stages}." for stages in _stage_lists(it, whole))


def _slow(advice: Advice) -> Iterator[str]:
    today, slow = advice.baseline or advice.best, advice.slow
    if today.meets_target:
        yield from _limits(advice, today, slow, "Slow: nothing, for this target. The slowest is")
    top = slow.stages[0] if slow.stages else None
    is_own_code = top and top.kind == "storage" and top.share > 0.5 and advice.baseline
    if is_own_code and advice.run.slowest_line and slow.bottleneck not in (*DISK_BOUNDS, "target"):
        yield clipped(f"Slow: {advice.run.slowest_line}")
    yield from _limits(advice, today, slow, "Slow:")


def describe_remaining(advice: Advice) -> str | None:
    """What limits the pick, unless the lead has said so already."""
    best, remaining = advice.best, advice.remaining
    is_today = best is (advice.baseline or best)
    if remaining.bottleneck == "serial":
        return f"The limit is {'' if is_today else 'then '}{labels.BOTTLENECK_NAMES['serial']}."
    if is_today or best.meets_target:
        return None
    return _first_to_fit(_limits(advice, best, remaining, "Slow after that:"))


def _storing(it: Candidate) -> str:
    """Such as `store the output of resize, zstd`."""
    label = candidate_label(it)
    if it.split == PACKED:
        return f"store the source {label}"
    return f"store the {'mix' if len(it.shares) > 1 else 'output of'} {label}"


def _options(it: Candidate) -> str:
    options = candidate_label(it).removeprefix(it.split).removeprefix(", ")
    return f" ({options})" if options else ""


def _unsure_gain(advice: Advice) -> tuple[Candidate, str] | None:
    """The rival that looks over 10% faster than the pick, though not surely, and by how much."""
    rivals = [it for it in advice.rivals if it.eligible]
    if not rivals or advice.verdict != "undecided" or advice.objective != "speed":
        return None
    rival = max(rivals, key=lambda it: it.samples_per_s)
    gain = rival.gain_over(advice.best)
    return (rival, "{}× ({}–{})".format(*map(format_gain, gain))) if gain.value > MIN_GAIN else None


def _action(advice: Advice) -> Iterator[str]:
    best = advice.best
    if should_split_first(advice):
        yield "Do: store nothing yet. Change the dataset so that it splits, and profile again."
    elif best.stores:
        yield f"Do: {_storing(best)}, and load it with ppa."
        yield f"Do: {_storing(best)}."
    elif best.split != ORIGINAL:
        verb = "keep reading the source with" if best is advice.baseline else "use"
        action = f"Do: store nothing, and {verb} ppa's loader{_options(best)}."
        if best is not advice.baseline and (unsure := _unsure_gain(advice)) and unsure[0].stores:
            yield f"{action} A store's gain over it is unsure: {unsure[1]}."
        yield action
    elif has_other_worker_count(advice):
        yield f"Do: store nothing, and give your DataLoader num_workers={best.workers}."
    else:
        yield "Do: store nothing, and keep your DataLoader."


def _gain(advice: Advice) -> Iterator[str]:
    best, today = advice.best, advice.baseline
    rate = f"{labels.format_throughput(best.samples_per_s, best.basis == 'predicted')} samples/s"
    cost = "with nothing to build"
    if best.stores:
        cost = f"for {format_size(best.bytes_total)} and about {format_time(best.build_s)} to build"
    if today is None:
        yield f"Gain: {rate}, {cost}."
    elif best is not today:
        gain, low, high = map(format_gain, best.gain_over(today))
        theirs = "your DataLoader" if today.split == ORIGINAL else "storing nothing"
        theirs = theirs if best.stores or today.split == ORIGINAL else "ppa's plain loader"
        yield f"Gain: {rate}, {gain}× ({low}–{high}) as fast as {theirs}, {cost}."
        cost = cost.replace(" and about", ", built in").removesuffix(
            " to build" if best.stores else ""
        )
        yield f"Gain: {rate}, {gain}× ({low}–{high}) as fast as {theirs}, {cost}."
        yield f"Gain: {rate}, {gain}× ({low}–{high}), {cost}."
    elif best.meets_target:
        yield f"Gain: none is needed, since it keeps up with {rate}."
    else:
        yield from _no_gain(advice, rate)


def _no_gain(advice: Advice, rate: str) -> Iterator[str]:
    """Why nothing is stored, and what would help instead."""
    stores = [it for it in advice.candidates if it.stores and it.eligible]
    why = "gains enough" if advice.objective == "speed" else "is worth its cost"
    why = f"no store {why if stores else 'is eligible'}, which leaves {rate}"
    if unsure := _unsure_gain(advice):
        other = "a store" if unsure[0].stores else "ppa's loader"
        yield f"Gain: {other} may give {unsure[1]} its {rate}; profile longer."
    for it in advice.remedies:
        if it.kind != "split" and it.gain > MIN_GAIN:
            yield f"Gain: {why}; {_remedy_label(advice, it)} would give {format_gain(it.gain)}×."
            break
    yield f"Gain: {why}."


def _candidate_of(advice: Advice, remedy: Remedy) -> Candidate:
    same = (it for it in (advice.best, *advice.candidates) if it.strategy_id == remedy.name)
    return next(it for it in same if it.samples_per_s == remedy.samples_per_s)


def _remedy_label(advice: Advice, remedy: Remedy) -> str:
    match remedy.kind:
        case "cores":
            return format_count(int(remedy.name), "core")
        case "disk":
            return f"a disk {STEP}× as fast"
        case "stage":
            return f"{remedy.name} made free"
    if (it := _candidate_of(advice, remedy)).stores:
        return _storing(it)
    return "your DataLoader" if it.split == ORIGINAL else f"ppa's loader, no store{_options(it)}"


def remedy_rows(advice: Advice) -> list[RemedyRow]:
    rows = []
    for it in advice.remedies:
        split, cost = _candidate_of(advice, it) if it.kind == "split" else None, ""
        if split and split.stores:
            cost = f"{format_size(split.bytes_total)}, {format_time(split.build_s)}"
        predicted = (split or it).basis == "predicted"
        rows.append(
            RemedyRow(
                label=_remedy_label(advice, it),
                gain=f"{format_gain(it.gain)}×",
                interval=f"{format_gain(it.low)}–{format_gain(it.high)}",
                rate=labels.format_throughput(it.samples_per_s, predicted),
                cost=cost,
                advised=split is advice.best,
            )
        )
    return rows
