"""Labels for a strategy and its figures, which the terminal and the HTML report share."""

from collections.abc import Sequence

from ppa.advice.candidate import Candidate
from ppa.pipeline.strategy import ORIGINAL, SHARD_BYTES
from ppa.units import format_number, format_size

BOTTLENECK_NAMES = {
    "cpu": "the CPU",
    "bandwidth": "the disk's bandwidth",
    "iops": "the disk's reads a second",
    "serial": "work that one process can't share out (the GIL, or memory bandwidth)",
    "target": "the target",
}


def candidate_label(candidate: Candidate) -> str:
    """A candidate's split and its unusual options, such as `resize, zstd, block shuffle`."""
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


def split_label(split: str, rewrites: str = "") -> str:
    if split == ORIGINAL:
        return "your DataLoader"
    return f"{split} with {rewrites}" if rewrites else split


def format_list(words: Sequence[str]) -> str:
    """Such as `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_gain(gain: float) -> str:
    """Such as `1.04`, `2.5` and `12`."""
    return f"{gain:.2f}" if gain < 1.95 else f"{gain:.1f}" if gain < 9.95 else f"{gain:,.0f}"


def format_interval(low: float, high: float) -> str:
    return f"{format_number(low)}–{format_number(high)}"


def format_throughput(samples_per_s: float, predicted: bool) -> str:
    return ("~" if predicted else "") + format_number(samples_per_s)


def describe_cache(candidate: Candidate) -> str:
    partial = candidate.cache == "partial"
    return f"{candidate.cached_share:.0%} cached" if partial else candidate.cache


def describe_inexactness(candidate: Candidate) -> str:
    if candidate.psnr_db is None:
        return "no difference was seen"
    worst = f"{100 * (candidate.worst_error or 0):.2g}"
    return f"PSNR {candidate.psnr_db:.0f} dB, and at worst {float(worst):g}% of the values' range"
