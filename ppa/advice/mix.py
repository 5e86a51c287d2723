"""The fastest mix of splits, as a linear programme.

The unknowns are the samples a second drawn from each split. Their sum is maximised while no
resource is used beyond its capacity, and the shares keep the store within its limit.
"""

from collections.abc import Iterator

import highspy
import numpy as np

from ppa.advice.candidate import Candidate
from ppa.advice.cost_model import SplitShares
from ppa.advice.search import CandidateSearch
from ppa.advice.split_costs import SplitCost

Constraint = tuple[list[float], float]
"""Coefficients, and the most that their product with the unknowns may be."""

_STEPS = 1000
"""Shares are whole thousandths."""


def _maximize_sum(constraints: list[Constraint]) -> list[float]:
    count = len(constraints[0][0])
    columns = np.arange(count, dtype=np.int32)
    solver = highspy.Highs()
    solver.silent()
    solver.addVars(count, np.zeros(count), np.full(count, highspy.kHighsInf))
    solver.changeColsCost(count, columns, -np.ones(count))
    for coefficients, most in constraints:
        if scale := max(map(abs, coefficients)):  # the solver would drop very small coefficients
            solver.addRow(
                -highspy.kHighsInf, most / scale, count, columns, np.divide(coefficients, scale)
            )
    solver.run()
    solved = solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return list(solver.getSolution().col_value) if solved else []


def _round_shares(costs: list[SplitCost], rates: list[float]) -> SplitShares:
    """Rounds towards the smallest split, so that a limit that was met exactly is still met."""
    steps = [int(_STEPS * max(rate, 0) / sum(rates) + 1e-6) for rate in rates]
    used = [place for place, rate in enumerate(rates) if rate > 1e-9 * sum(rates)]
    steps[min(used, key=lambda place: costs[place].stored_bytes)] += _STEPS - sum(steps)
    return [(cost, step / _STEPS) for cost, step in zip(costs, steps, strict=True) if step]


def _optimal_shares(search: CandidateSearch, costs: list[SplitCost]) -> Iterator[SplitShares]:
    setting, limit = search.model.setting, search.question.storage_bytes
    stored = [([setting.samples * c.stored_bytes - limit for c in costs], 0.0)] if limit else []
    footprints = [setting.samples * search.model.cacheable_bytes(cost) for cost in costs]
    fitting = [([footprint - setting.ram_bytes for footprint in footprints], 0.0)]
    shuffle = (search.model.run.options["shuffles"] or ["block"])[-1]

    def best(cached: float, extra: list[Constraint]) -> SplitShares:
        demands = search.model.demands(setting.cpus, cached, shuffle)
        rates = _maximize_sum(
            [([d.per_sample(c) for c in costs], d.capacity) for d in demands] + extra
        )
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
    """The best mix for each codec, where that is more than a single split."""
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
