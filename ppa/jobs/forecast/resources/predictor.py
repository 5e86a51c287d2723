"""From a step's graph to its twelve figures, in one setting."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pydantic

from ppa.jobs.forecast.model_file import JsonWeights, ModelFile, weights_from_json, weights_to_json
from ppa.jobs.forecast.resources import graph_network
from ppa.jobs.forecast.resources.bursts import NOISE_FLOORS
from ppa.jobs.forecast.resources.collect import MeasuredModel, TrainingSetup
from ppa.jobs.forecast.resources.ridge import fit_ridge, graph_summaries
from ppa.jobs.forecast.resources.step_graph import QUANTITIES, OperatorGroup, StepGraph

DEFAULT_PREDICTOR_FILE, BUNDLED_PREDICTOR = (
    "ppa-resources.json",
    Path(__file__).with_name("bundled.json"),
)
LEARNERS = ("network", "ridge")

PredictFunction = Callable[[Sequence[StepGraph]], Any]
"""It gives graphs × resources × figures."""


def _log_figures(examples: Sequence[MeasuredModel]) -> Any:
    return np.log([it.figures + NOISE_FLOORS for it in examples]).reshape(len(examples), -1)


def _figures_from_logs(logs: Any) -> Any:
    """A burst and the idle time after it make up one step, whatever the resource."""
    figures = np.maximum(
        np.exp(logs).reshape(-1, *NOISE_FLOORS.shape) - NOISE_FLOORS, NOISE_FLOORS / 100
    )
    steps = figures[:, :, :2].sum(2, keepdims=True)
    figures[:, :, :2] *= np.median(steps, 1, keepdims=True) / steps
    return figures


def _embedding(weights: JsonWeights | None) -> Callable[[Sequence[StepGraph]], Any]:
    if not weights:
        return graph_summaries
    (made := graph_network.GraphNetwork()).load_state_dict(weights_from_json(weights))
    return made.embed


def mean_baseline(examples: Sequence[MeasuredModel]) -> PredictFunction:
    """The baseline that ignores the graph."""
    return lambda graphs: _figures_from_logs(
        np.tile(_log_figures(examples).mean(0), (len(graphs), 1))
    )


def leave_family_out_errors(
    examples: Sequence[MeasuredModel], fit: Callable[[str, list[MeasuredModel]], PredictFunction]
) -> Any:
    """Each figure's relative error, when `fit` gets the model's family and all other families."""
    errors = np.zeros((len(examples), *NOISE_FLOORS.shape))
    for family in sorted({it.family for it in examples}):
        own = {n: it for n, it in enumerate(examples) if it.family == family}
        predict = fit(family, [it for it in examples if it.family != family])
        actual = np.array([it.figures for it in own.values()])
        errors[list(own)] = abs(predict([it.graph for it in own.values()]) - actual) / (
            actual + NOISE_FLOORS
        )
    return errors


class ResourcePredictor(ModelFile):
    WHAT, VERSION, MADE_BY = "resource predictor", 1, "ppa learn"

    setting: TrainingSetup
    models: int
    """That were run in this setting."""
    error: pydantic.NonNegativeFloat | None = None
    """The mean over all figures, on families that were left out."""
    adapted_from: TrainingSetup | None = None
    ranges: dict[str, tuple[float, float]]
    """Of the totals of the graphs that it has seen."""
    weights: JsonWeights | None
    """The network's. Without one, the last layer works on a graph's summary."""
    last_layer: list[list[float]]

    @property
    def learner(self) -> str:
        return "network" if self.weights else "ridge"

    @functools.cached_property
    def _embed(self) -> Callable[[Sequence[StepGraph]], Any]:
        return _embedding(self.weights)

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.ranges.keys() != set(QUANTITIES):
            raise ValueError("it lacks a range")
        self.predict([StepGraph([OperatorGroup("forward", 0, "other", [1] * len(QUANTITIES))], [])])
        return self

    def _logs(self, graphs: Sequence[StepGraph]) -> Any:
        *weights, offsets = np.array(self.last_layer)
        return self._embed(graphs) @ np.array(weights) + offsets

    def predict(self, graphs: Sequence[StepGraph]) -> Any:
        return _figures_from_logs(self._logs(graphs))

    @classmethod
    def fit(cls, examples: Sequence[MeasuredModel], setting: TrainingSetup, learner: str) -> Self:
        graphs, targets = [it.graph for it in examples], _log_figures(examples)
        weights = (
            weights_to_json(graph_network.train_graph_network(graphs, targets))
            if learner == "network"
            else None
        )
        embedded = _embedding(weights)(graphs)
        totals = {name: [it.totals[name] for it in graphs] for name in QUANTITIES}
        return cls(
            setting=setting, models=len(examples), weights=weights,
            ranges={name: (min(it), max(it)) for name, it in totals.items()},
            last_layer=fit_ridge(embedded, targets).tolist(),
        )  # fmt: skip

    def adapted(self, examples: Sequence[MeasuredModel], setting: TrainingSetup) -> Self:
        """Only the last layer moves, and only as far as the new runs show that it should."""
        graphs = [it.graph for it in examples]
        change = fit_ridge(self._embed(graphs), _log_figures(examples) - self._logs(graphs))
        return self.model_copy(
            update={
                "setting": setting, "models": len(examples), "adapted_from": self.setting,
                "error": None, "last_layer": (self.last_layer + change).tolist(),
            }
        )  # fmt: skip
