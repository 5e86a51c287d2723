"""What building a store and training from it cost."""

from ppa.advice.candidate import Candidate
from ppa.advice.query import AdviceQuery
from ppa.advice.scenario import TrainingScenario

_MONTH_S = 30 * 86400


def total_price(
    candidate: Candidate, rate: float, question: AdviceQuery, setting: TrainingScenario
) -> float:
    prices, training_s = question.prices, question.epochs * setting.samples / rate
    core_s = setting.cpus * candidate.build_s + candidate.workers * training_s
    kept = candidate.bytes_total / 1e9 * max(1, (candidate.build_s + training_s) / _MONTH_S)
    built = sum(share for cost, share in candidate.blend if not cost.in_source)
    once = built * setting.source_samples * setting.source.remote
    requests = once + question.epochs * candidate.requests_per_epoch
    return (
        core_s / 3600 * prices.cpu_hour
        + kept * prices.gb_month
        + requests / 1000 * prices.thousand_requests
    )
