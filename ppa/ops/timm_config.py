"""timm's strings for RandAugment and AutoAugment, such as `rand-m9-mstd0.5-inc1`."""

import functools
import math
import re
from dataclasses import dataclass, replace

from ppa.ops.augment_policies import PolicyChange, sub_policies

_USUAL = """AutoContrast Equalize Invert Rotate Posterize* Solarize* SolarizeAdd Color* Contrast*
    Brightness* Sharpness* ShearX ShearY TranslateXRel TranslateYRel"""
"""A star marks the changes that `inc1` replaces with ones that grow with the magnitude."""
_SETS = {
    "3a": "Solarize* Desaturate GaussianBlur",
    "3aw": """Solarize*:6 Desaturate:6 GaussianBlur:6 Rotate:3 ShearX:2 ShearY:2 Posterize*:1
        AutoContrast:1 Color*:1 Sharpness*:1 Contrast*:1 Brightness*:1 Equalize:1 Invert:1""",
    "weights": """Rotate:3 ShearX:2 ShearY:2 TranslateXRel:1 TranslateYRel:1 Color*:.25
        Sharpness*:.25 AutoContrast:.25 Solarize*:.05 SolarizeAdd:.05 Contrast*:.05 Brightness*:.05
        Equalize:.05 Posterize*:.05 Invert:.05""",
}
POLICIES = {
    "original": ("imagenet", "PosterizeOriginal"),
    "originalr": ("imagenet", "PosterizeIncreasing"),
    "v0": ("v0", "Posterize"),
    "v0r": ("v0", "PosterizeIncreasing"),
    "3a": ("3a", "Posterize"),
}
"""Each one's sub-policies, and the way in which it posterises."""
_MAX_LAYERS = 100


@dataclass(frozen=True)
class TimmConfig:
    """A parsed string. For each layer, one of the `choices` is picked and its changes are tried."""

    choices: list[list[PolicyChange]]
    layers: int = 1
    weights: list[float] | None = None
    """With weights, no choice is picked twice."""
    magnitude_std: float = 0.0
    """Infinity stands for a magnitude that is uniform from 0 up."""
    magnitude_max: float = 10.0


@functools.cache
def parse_config(text: str) -> TimmConfig:
    """Raises `ValueError`, with the reason."""
    first, *sections = text.split("-")
    if first != "rand" and first not in POLICIES:
        raise ValueError(f'"{first}" is not rand or one of the policies {", ".join(POLICIES)}')
    numbers, chosen = {"m": 10.0, "n": 2.0, "p": 0.5, "mstd": 0.0, "mmax": 10.0, "inc": 0.0}, ""
    for section in sections:
        match = re.fullmatch(r"(mstd|p)(\d+\.?\d*)|(mmax|inc|m|n)(\d{1,4})", section)
        if match and (first == "rand" or match[1] == "mstd"):
            numbers[match[1] or match[3]] = float(match[2] or match[4])
        elif first == "rand" and section.startswith("t") and section[1:] in _SETS:
            chosen = section[1:]
        else:
            raise ValueError(f'"{section}" is not a section that timm knows for {first}')
    if first == "rand":
        return _rand_augment(numbers, chosen)
    policy, posterize = POLICIES[first]
    choices = [
        [it._replace(name=posterize) if it.name == "Posterize" else it for it in changes]
        for changes in sub_policies(policy)
    ]
    return TimmConfig(choices, magnitude_std=numbers["mstd"])


def _rand_augment(numbers: dict[str, float], chosen: str) -> TimmConfig:
    listed = _SETS.get(chosen, _USUAL).replace(
        "*", "Increasing" if chosen or numbers["inc"] else ""
    )
    entries = [entry.partition(":") for entry in listed.split()]
    choices = [[PolicyChange(name, numbers["p"], numbers["m"])] for name, _, _ in entries]
    spread = math.inf if numbers["mstd"] > 100 else numbers["mstd"]
    config = TimmConfig(choices, int(numbers["n"]), None, spread, numbers["mmax"] or 10.0)
    if ":" in listed:
        config = replace(config, weights=[float(weight) for _, _, weight in entries])
    if not 1 <= config.layers <= (most := len(choices) if config.weights else _MAX_LAYERS):
        raise ValueError(f"n must be from 1 to {most}")
    return config
