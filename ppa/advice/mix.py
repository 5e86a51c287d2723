"""Finding the share of samples to store at each split for most speed, by linear programming.

A mix stores a share of the samples at each split. The unknowns are the samples a second drawn from
each. Their sum is maximised within every resource's capacity and the storage limit.
"""

import math
from collections.abc import Iterator

from ppa.advice.candidate import Candidate
from ppa.advice.cost_model import SplitShares
from ppa.advice.search import CandidateSearch
from ppa.advice.split_costs import SplitCost

Constraint = tuple[list[float], float]
"""Coefficients, and the most that their product with the unknowns may be."""

_STEPS = 1000
"""Shares are whole thousandths."""


def _maximize_sum(constraints: list[Constraint]) -> list[float]:
    from scipy.optimize import linprog  # here, since importing it takes 0.3 s

    rows, limits = [], []
    for coefficients, most in constraints:
        scale = max(map(abs, coefficients))  # the solver would drop very small coefficients
        if 0 < scale < math.inf:
            rows.append([it / scale for it in coefficients])
            limits.append(most / scale)
    solution = linprog([-1] * len(rows[0]), rows, limits)
    return solution.x.tolist() if solution.success else []


def _round_shares(costs: list[SplitCost], rates: list[float]) -> SplitShares:
    """Shares in thousandths, rounded towards the smallest split so that a limit is still met."""
    steps = [int(_STEPS * max(rate, 0) / sum(rates) + 1e-6) for rate in rates]
    used = [place for place, rate in enumerate(rates) if rate > 1e-9 * sum(rates)]
    steps[min(used, key=lambda place: costs[place].stored_bytes)] += _STEPS - sum(steps)
    return [(cost, step / _STEPS) for cost, step in zip(costs, steps, strict=True) if step]


def _optimal_shares(search: CandidateSearch, costs: list[SplitCost]) -> Iterator[SplitShares]:
    setting, limit = search.model.setting, search.query.storage
    stored = [([setting.samples * c.stored_bytes - limit for c in costs], 0.0)] if limit else []
    footprints = [setting.samples * search.model.cacheable_bytes(cost) for cost in costs]
    fitting = [([footprint - setting.ram_bytes for footprint in footprints], 0.0)]
    shuffle = (search.model.run.options["shuffles"] or ["block"])[-1]

    def best(cached: float, extra: list[Constraint]) -> SplitShares:
        demands = search.model.demands(setting.cpus, cached, shuffle)
        capacities = [([it.per_sample(cost) for cost in costs], it.capacity) for it in demands]
        rates = _maximize_sum(capacities + extra)
        return _round_shares(costs, rates) if sum(rates) > 1e-9 else []

    # Caching is not linear. So solve for a mix that fits in RAM, and then for one that does not,
    # a few times, each with the share of hits that the last answer would get.
    if setting.ram_bytes:
        yield best(1.0, stored + fitting)
    cached = 0.0
    for _ in range(3 if setting.ram_bytes else 1):
        yield (blend := best(cached, stored))
        cached = search.model.cached_share(blend, shuffle) if blend else 0.0


def best_mixes(search: CandidateSearch) -> list[Candidate]:
    """For each codec, the fastest mix of splits, if it has more than one."""
    found = []
    eligible = [
        cost
        for cost in search.preferred
        if cost.eligible and cost.is_timed and not cost.rewrites and cost.executor != "dataloader"
    ]
    for codec in dict.fromkeys(cost.codec for cost in eligible if not cost.in_source):
        costs = [cost for cost in eligible if cost.in_source or cost.codec == codec]
        blends = {tuple(blend) for blend in _optimal_shares(search, costs) if len(blend) > 1}
        options = [c for c in map(search.best_of, sorted(blends, key=str)) if c.eligible]
        if options:
            found.append(max(options, key=lambda candidate: candidate.samples_per_s))
    return found
