"""The resource predictor: the file that `ppa learn` writes and `ppa forecast` reads."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pydantic
from scipy import linalg

from ppa.flags import StrPath
from ppa.jobs.forecast.model_file import JsonWeights, ModelFile, weights_from_json, weights_to_json
from ppa.jobs.forecast.operator_work import OPERATOR_KINDS
from ppa.jobs.forecast.resources.bursts import NOISE_FLOORS
from ppa.jobs.forecast.resources.collect import MeasuredModel, TrainingSetup
from ppa.jobs.forecast.resources.graph_network import GraphNetwork, train_graph_network
from ppa.jobs.forecast.resources.step_graph import QUANTITIES, OperatorGroup, StepGraph

DEFAULT_PREDICTOR_FILE = "ppa-resources.json"
BUNDLED_PREDICTOR = Path(__file__).with_name("bundled.json")
LEARNERS = ("network", "ridge")
_PENALTIES = np.logspace(-2, 3, 11)

PredictFunction = Callable[[Sequence[StepGraph]], Any]
"""It gives an array of graphs × resources × figures."""


def _log_figures(examples: Sequence[MeasuredModel]) -> Any:
    return np.log([it.figures + NOISE_FLOORS for it in examples]).reshape(len(examples), -1)


def _figures_from_logs(logs: Any) -> Any:
    """A burst and the idle time after it make up one step, whatever the resource."""
    figures = np.exp(logs).reshape(-1, *NOISE_FLOORS.shape) - NOISE_FLOORS
    figures = np.maximum(figures, NOISE_FLOORS / 100)
    steps = figures[:, :, :2].sum(2, keepdims=True)
    figures[:, :, :2] *= np.median(steps, 1, keepdims=True) / steps
    return figures


def _graph_summaries(graphs: Sequence[StepGraph]) -> Any:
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
    """Fit a last layer by ridge regression, as weights and then a row of offsets.

    Each output gets the penalty with the least leave-one-out error.
    """
    center, offset = x.mean(0), y.mean(0)
    x, y, fits, errors = x - center, y - offset, [], []
    for penalty in _PENALTIES:
        solution = linalg.solve(x.T @ x + penalty * np.eye(len(center)), x.T, assume_a="pos")
        leverage = (x * solution.T).sum(1, keepdims=True) + 1 / len(x)
        fits.append(solution @ y)
        errors.append(np.abs((y - x @ fits[-1]) / np.maximum(1 - leverage, 1e-9)).mean(0))
    weights = np.array(fits)[np.argmin(errors, 0), :, np.arange(y.shape[1])].T
    return np.vstack([weights, offset - center @ weights])


def _embedding(weights: JsonWeights | None) -> Callable[[Sequence[StepGraph]], Any]:
    if not weights:
        return _graph_summaries
    (made := GraphNetwork()).load_state_dict(weights_from_json(weights))
    return made.embed


def mean_baseline(examples: Sequence[MeasuredModel]) -> PredictFunction:
    """Predicts the examples' geometric mean, whatever the graph."""
    mean = _log_figures(examples).mean(0)
    return lambda graphs: _figures_from_logs(np.tile(mean, (len(graphs), 1)))


def leave_family_out_errors(
    examples: Sequence[MeasuredModel], fit: Callable[[str, list[MeasuredModel]], PredictFunction]
) -> Any:
    """Each figure's relative error, when `fit` gets the model's family and all other families."""
    errors = np.zeros((len(examples), *NOISE_FLOORS.shape))
    for family in sorted({it.family for it in examples}):
        own = {n: it for n, it in enumerate(examples) if it.family == family}
        predict = fit(family, [it for it in examples if it.family != family])
        actual = np.array([it.figures for it in own.values()])
        predicted = predict([it.graph for it in own.values()])
        errors[list(own)] = abs(predicted - actual) / (actual + NOISE_FLOORS)
    return errors


class ResourcePredictor(ModelFile):
    """Predicts a training step's CPU, memory and network use from its operator graph."""

    NAME, VERSION, MADE_BY = "resource predictor", 1, "learn"

    setting: TrainingSetup
    models: int
    """How many were measured in this setting."""
    error: pydantic.NonNegativeFloat | None = None
    """The mean over all figures, on families that were left out."""
    adapted_from: TrainingSetup | None = None
    ranges: dict[str, tuple[float, float]]
    """The least and the most of each total, among the graphs that it has seen."""
    weights: JsonWeights | None
    """The network's. Without one, the last layer works on a graph's summary."""
    last_layer: list[list[float]]

    @classmethod
    def find(cls, path: StrPath | None) -> Self:
        """Read the named predictor, or else the one in this folder, or else the bundled one."""
        own = Path(path or DEFAULT_PREDICTOR_FILE)
        return cls.read(own if path or own.exists() else BUNDLED_PREDICTOR)

    @property
    def learner(self) -> str:
        return "network" if self.weights else "ridge"

    @functools.cached_property
    def _embed(self) -> Callable[[Sequence[StepGraph]], Any]:
        return _embedding(self.weights)

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.ranges.keys() != set(QUANTITIES):
            raise ValueError("it lacks a range")
        self.predict([StepGraph([OperatorGroup("forward", 0, "other", [1] * len(QUANTITIES))], [])])
        return self

    def _logs(self, graphs: Sequence[StepGraph]) -> Any:
        *weights, offsets = np.array(self.last_layer)
        return self._embed(graphs) @ np.array(weights) + offsets

    def predict(self, graphs: Sequence[StepGraph]) -> Any:
        """An array of graphs × resources × figures."""
        return _figures_from_logs(self._logs(graphs))

    @classmethod
    def fit(cls, examples: Sequence[MeasuredModel], setting: TrainingSetup, learner: str) -> Self:
        graphs, logs = [it.graph for it in examples], _log_figures(examples)
        network = train_graph_network(graphs, logs) if learner == "network" else None
        weights = weights_to_json(network) if network else None
        totals = {name: [it.totals[name] for it in graphs] for name in QUANTITIES}
        ranges = {name: (min(it), max(it)) for name, it in totals.items()}
        last = fit_ridge(_embedding(weights)(graphs), logs).tolist()
        return cls(
            setting=setting, models=len(logs), ranges=ranges, weights=weights, last_layer=last
        )

    def adapt(self, examples: Sequence[MeasuredModel], setting: TrainingSetup) -> Self:
        """A copy for another setting. Only the last layer moves, as far as the examples show."""
        graphs = [it.graph for it in examples]
        change = fit_ridge(self._embed(graphs), _log_figures(examples) - self._logs(graphs))
        origin = {"setting": setting, "models": len(examples), "adapted_from": self.setting}
        fit = {"error": None, "last_layer": (self.last_layer + change).tolist()}
        return self.model_copy(update=origin | fit)
