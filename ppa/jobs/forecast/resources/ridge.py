"""Ridge regression: the simple predictor, every predictor's last layer, and how one is adapted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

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
    """Weights, then a row of offsets. Each output's penalty has the least leave-one-out error."""
    center, offset = x.mean(0), y.mean(0)
    x, y, fits, errors = x - center, y - offset, [], []
    for penalty in _PENALTIES:
        solution = linalg.solve(x.T @ x + penalty * np.eye(len(center)), x.T, assume_a="pos")
        leverage = (x * solution.T).sum(1, keepdims=True) + 1 / len(x)
        fits.append(solution @ y)
        errors.append(np.abs((y - x @ fits[-1]) / np.maximum(1 - leverage, 1e-9)).mean(0))
    weights = np.array(fits)[np.argmin(errors, 0), :, np.arange(y.shape[1])].T
    return np.vstack([weights, offset - center @ weights])
