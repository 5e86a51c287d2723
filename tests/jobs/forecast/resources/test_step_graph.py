"""The step graphs of the generated models."""

import json

import pytest

from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.resources import generated_models
from ppa.jobs.forecast.resources.step_graph import StepGraph

approx = pytest.approx


@pytest.mark.slow
def test_each_family_is_captured_and_grouping_loses_nothing():
    for number in range(8):
        nodes = capture_step(lambda _, number=number: generated_models.generate_model(number), 1)
        graph = StepGraph.from_json(json.loads(json.dumps(StepGraph.of(nodes))))
        assert graph.totals["flops"] == approx(sum(it.work.flops for it in nodes))
        assert sum(tensors for *_, tensors in graph.edges) == sum(len(it.producers) for it in nodes)
        assert len(graph.groups) < len(nodes)
    assert len(set(map(generated_models.family_of, range(8)))) == 8
