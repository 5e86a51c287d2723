"""A run's setup (spec, data, machine, versions and options), and how two runs' setups differ."""

import json
from dataclasses import dataclass
from typing import Any

from ppa.results.run import Run
from ppa.units import format_size

_HIDDEN_OPTIONS = ("given", "scratch", "splits", "samples")
"""Options that follow from the spec, or show elsewhere."""


@dataclass(frozen=True)
class ConfigDifference:
    """A setting that differs between runs `a` and `b`. It is None in a run that lacks it."""

    section: str
    key: str
    a: Any
    b: Any


def _spec_config(run: Run) -> dict[str, Any]:
    spec = json.loads(run.about.spec)
    names = [stage.stage for stage in run.stages[1:]]
    stages = {f"stage {name}": stage for name, stage in zip(names, spec["stages"], strict=False)}
    source = {f"source {key}": value for key, value in spec["source"].items()}
    return {"name": spec["name"], **source, "stages": names, **stages}


def run_config(run: Run) -> dict[str, dict[str, Any]]:
    """A profile's setup, as values by key within sections."""
    about = run.about
    return {
        "spec": _spec_config(run),
        "data": {"samples": about.source_samples, "profiled": about.sampled},
        "machine": {
            "host": about.host,
            "system": about.platform,
            "CPU": about.cpu_model,
            "cores": about.cpus,
            "RAM": format_size(about.ram_bytes),
        },
        "versions": json.loads(about.versions),
        "options": {key: value for key, value in run.options.items() if key not in _HIDDEN_OPTIONS},
    }


def config_differences(a: Run, b: Run) -> list[ConfigDifference]:
    first, second = run_config(a), run_config(b)
    found = [
        ConfigDifference(section, key, old, new)
        for section in first
        for key in first[section] | second[section]
        if (old := first[section].get(key)) != (new := second[section].get(key))
    ]
    # An edit to the user's own code shows only in the fingerprint.
    if a.about.fingerprint != b.about.fingerprint and not any(it.section == "spec" for it in found):
        found.insert(0, ConfigDifference("spec", "code", a.about.fingerprint, b.about.fingerprint))
    return found
