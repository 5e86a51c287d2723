"""Scoring candidates by the user's goal: speed, total time, price or a weighted sum."""

from collections.abc import Iterator

from ppa.advice.candidate import Candidate
from ppa.advice.query import AdviceQuery
from ppa.advice.scenario import TrainingScenario
from ppa.stats import Estimate
from ppa.units import format_count
from ppa.wording import spell

_MONTH_S = 30 * 86400


class Objective:
    """The goal by which a set of eligible candidates is ranked."""

    def __init__(
        self, candidates: list[Candidate], query: AdviceQuery, setting: TrainingScenario
    ) -> None:
        self._candidates, self._query, self._setting = candidates, query, setting
        self.name = "weights" if query.weights else query.objective
        if self.name == "speed" and any(it.meets_target for it in candidates):
            self.name = "cost"  # those that reach the target are all as fast

    def score(self, candidate: Candidate, rate: float | None = None) -> float:
        """Samples a second, seconds, money or a weighted sum, at `rate` or the candidate's own."""
        rate = rate or candidate.samples_per_s
        match self.name:
            case "speed":
                return rate
            case "time":
                return candidate.build_s + self._query.epochs * self._setting.samples / rate
            case "cost":
                return total_price(candidate, rate, self._query, self._setting)
        quick = _rescale(-candidate.build_s, [-c.build_s for c in self._candidates])
        small = _rescale(-candidate.bytes_total, [-c.bytes_total for c in self._candidates])
        fast = _rescale(rate, [c.samples_per_s for c in self._candidates])
        return sum(w * it for w, it in zip(self._query.weights, (quick, small, fast), strict=True))

    def merit(self, candidate: Candidate, rate: float | None = None) -> float:
        """The score, with its sign chosen so that higher is better."""
        return self.score(candidate, rate) * (-1 if self.name in ("time", "cost") else 1)

    def gain(self, candidate: Candidate, other: Candidate) -> Estimate:
        """How many times as good as the other a candidate is: in time or cost, or else in speed.

        Weights stretch the smallest difference to their whole scale, so they go by speed.
        """
        speed = candidate.gain_over(other)
        if self.name not in ("time", "cost"):
            return speed
        scores = (self.score(candidate, ratio * other.samples_per_s) for ratio in speed)
        return Estimate(*(self.score(other) / score for score in scores))

    def assumptions(self) -> Iterator[str]:
        """Sentences that state the epochs and prices on which the scores rest."""
        query = self._query
        if self.name in ("time", "cost"):
            yield f"{format_count(query.epochs, 'epoch')} ({spell('--epochs')})."
        if self.name == "cost":
            yield (
                f"A core costs {query.cpu_price:g} an hour (--cpu-price), and a GB "
                f"{query.storage_price:g} a month (--storage-price), for at least one month."
            )
            if self._setting.store.remote or self._setting.source.remote:
                yield f"1,000 requests cost {query.request_price:g} (--request-price)."


def _rescale(value: float, among: list[float]) -> float:
    spread = max(among) - min(among)
    return (value - min(among)) / spread if spread else 1.0


def total_price(
    candidate: Candidate, rate: float, query: AdviceQuery, setting: TrainingScenario
) -> float:
    """The price of building the store and loading every epoch at `rate` samples a second."""
    training_s = query.epochs * setting.samples / rate
    core_hours = (setting.cpus * candidate.build_s + candidate.workers * training_s) / 3600
    gb_months = candidate.bytes_total / 1e9 * max(1, (candidate.build_s + training_s) / _MONTH_S)
    built = sum(share for cost, share in candidate.blend if not cost.in_source)
    build_requests = built * setting.source_samples if setting.source.remote else 0
    requests = build_requests + query.epochs * candidate.requests_per_epoch
    price = core_hours * query.cpu_price + gb_months * query.storage_price
    return price + requests / 1000 * query.request_price
