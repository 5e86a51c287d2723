"""The built-in rules and a user's own, with their thresholds."""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ppa import flags
from ppa.errors import InputError, unknown_name_text
from ppa.jobs.timeline import JobTimeline
from ppa.jobs.watch.rules import data_loading, gpus, load_balancing, memory, stalls
from ppa.jobs.watch.rules.result import NoDataError, RuleResult
from ppa.results.records import Finding
from ppa.units import parse_size, parse_time

Rule = Callable[..., Any]
Thresholds = Mapping[str, flags.Quantity] | Sequence[str] | str
Rules = Sequence[Rule | str] | Rule | str

_BUILT_IN: tuple[Rule, ...] = (
    data_loading.input_bound,
    data_loading.cpu_bottleneck,
    data_loading.io_bottleneck,
    gpus.low_gpu_utilization,
    gpus.batch_size,
    memory.memory_increase,
    load_balancing.load_balancing,
    data_loading.dataloader,
    stalls.step_outlier,
    stalls.initialization_time,
)
BUILT_IN_RULES = {rule.__name__: rule for rule in _BUILT_IN}


def thresholds_of(rule: Rule) -> dict[str, float]:
    defaults = {name: it.default for name, it in inspect.signature(rule).parameters.items()}
    return {name: value for name, value in defaults.items() if isinstance(value, int | float)}


def _parse_threshold(name: str, value: flags.Quantity) -> float:
    """Read a threshold's value. The end of its name gives its unit."""
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(str(value).removesuffix("%"))) < math.inf:
            return number
    if name.endswith(("_s", "_bytes")):
        parse = parse_time if name.endswith("_s") else parse_size
        return flags.parse_value(f"the threshold {name}", parse, value)
    raise InputError(f'the threshold {name} takes a number, such as 20, not "{value}".')


def _threshold_pairs(settings: Thresholds) -> dict[str, flags.Quantity]:
    if isinstance(settings, Mapping):
        return dict(settings)
    texts = [settings] if isinstance(settings, str) else settings
    if wrong := [text for text in texts if "=" not in text]:
        raise InputError(f'--set takes the form input_bound.percent=20, not "{wrong[0]}".')
    return {name.strip(): value for name, _, value in (text.partition("=") for text in texts)}


def _load_user_rules(given: Rules) -> dict[str, Rule]:
    from ppa.pipeline import user_code  # only then, since it brings much with it

    rules: dict[str, Rule] = {}
    for call in [given] if isinstance(given, str) or callable(given) else given:
        reference = flags.parse_value("--rule", user_code.absolute_reference, call)
        rule = user_code.import_callable(reference)  # type: ignore[arg-type]
        if (name := user_code.callable_name(call)) in BUILT_IN_RULES or name in rules:
            raise InputError(f"there is a rule named {name} already. Rename the function.")
        rules[name] = rule
    return rules


@dataclass(frozen=True)
class RuleSet:
    """The rules to run on a job, by name, and the thresholds that the user has set."""

    rules: Mapping[str, Rule]
    settings: Mapping[str, float]  # by "RULE.THRESHOLD"

    @classmethod
    def of(cls, rules: Rules = (), settings: Thresholds = ()) -> "RuleSet":
        """The built-in rules and these, with thresholds as a mapping or as `NAME=VALUE` texts."""
        every = BUILT_IN_RULES | (_load_user_rules(rules) if rules else {})
        known = [f"{name}.{it}" for name, rule in every.items() for it in thresholds_of(rule)]
        pairs = _threshold_pairs(settings)
        if unknown := [name for name in pairs if name not in known]:
            raise InputError(unknown_name_text("--set", unknown[0], known))
        return cls(every, {name: _parse_threshold(name, it) for name, it in pairs.items()})

    def evaluate(self, job: JobTimeline) -> list[Finding]:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is the job's
            return [self._finding(name, job) for name in self.rules]

    def _finding(self, name: str, job: JobTimeline) -> Finding:
        pairs = ((key.partition("."), value) for key, value in self.settings.items())
        own = {threshold: value for (rule, _, threshold), value in pairs if rule == name}
        try:
            if (result := self.rules[name](job, **own)) is None:
                raise NoDataError("It lacks its data.")
            if not isinstance(result, tuple):
                raise TypeError("it must return (fired, evidence, remedy), or None")
            fired, evidence, remedy = RuleResult(*result)
            if not fired:
                return Finding(name, "passed", str(evidence))
            return Finding(name, "fired", str(evidence), remedy and str(remedy))
        except NoDataError as lack:
            return Finding(name, "not_applicable", str(lack))
        except (Exception, SystemExit) as error:  # one rule's fault must not cost the others
            return Finding(name, "not_applicable", f"The rule failed: {error!r}.", "Fix the rule.")
