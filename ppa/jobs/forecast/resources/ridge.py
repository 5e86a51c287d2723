"""Ridge regression: the simple predictor, every predictor's last layer, and how one is adapted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppa.jobs.forecast.operator_work import OPERATOR_KINDS
from ppa.jobs.forecast.resources.step_graph import StepGraph

_PENALTIES = np.logspace(-2, 3, 11)


def graph_summaries(graphs: Sequence[StepGraph]) -> Any:
    """The logarithms of a graph's totals, and each kind's shares of its arithmetic and bytes."""
    rows = []
    for graph in graphs:
        totals = (own := graph.quantities).sum(0) + 1
        by_kind = (
            np.array([[it.kind == kind for it in graph.groups] for kind in OPERATOR_KINDS]) @ own
        )
        rows.append(np.hstack([np.log(totals), (by_kind / totals)[:, 1:3].ravel()]))
    return np.array(rows)


def fit_ridge(x: Any, y: Any) -> Any:
    """Weights, then a row of offsets. Each output's penalty is the best for rows left out."""
    center, offset = x.mean(0), y.mean(0)
    left, values, right = np.linalg.svd(x - center, full_matrices=False)
    projected, tries, misses = left.T @ (y - offset), [], []
    for penalty in _PENALTIES:
        kept = values**2 / (values**2 + penalty)
        leverage = (left**2) @ kept + 1 / len(x)
        residuals = y - offset - left @ (kept[:, None] * projected)
        misses.append(np.abs(residuals / np.maximum(1 - leverage, 1e-9)[:, None]).mean(0))
        tries.append(right.T @ ((values / (values**2 + penalty))[:, None] * projected))
    weights = np.array(tries)[np.argmin(misses, 0), :, np.arange(y.shape[1])].T
    return np.vstack([weights, offset - center @ weights])
