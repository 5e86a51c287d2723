"""Resource predictors, fitted to made-up models whose figures follow a known law."""

import functools
import json
import random

import numpy as np
import pytest
import torch

from ppa.jobs.forecast.resources.collect import MeasuredModel, TrainingSetup
from ppa.jobs.forecast.resources.predictor import (
    LEARNERS,
    ResourcePredictor,
    fit_ridge,
    leave_family_out_errors,
    mean_baseline,
)
from ppa.jobs.forecast.resources.step_graph import OperatorGroup, StepGraph

approx = pytest.approx
SETTING = TrainingSetup(device="d", cpus=2, ranks=2, method="allreduce")


def planted(number, slowdown=1):
    """Compute is a sum, at a price for each kind. The rest follows from the gradients."""
    draws = random.Random(number)
    groups = [
        OperatorGroup(
            phase, 0, kind, [9, 10 ** draws.uniform(8, 10), 1e7, 1e7, 10 ** draws.uniform(6, 8)]
        )
        for phase in ("forward", "backward")
        for kind in ("conv", "linear")
    ]
    graph = StepGraph(groups, [(0, 1, 1), (1, 2, 1), (2, 3, 1)])
    busy = sum(it.quantities[1] / (2e7 if it.kind == "conv" else 1e8) for it in groups)
    talk = slowdown * (size := graph.totals["gradient_bytes"]) / 1e6
    figures = [[busy, talk, 1], [busy, talk, 4 * size], *[[talk, busy, 1e9 / slowdown]] * 2]
    return MeasuredModel(number, str(number % 2), graph, 1, np.array(figures))


@functools.cache
def fit_without(learner, family):
    examples = [it for it in map(planted, range(100)) if it.family != family]
    state = torch.get_rng_state()
    predictor = ResourcePredictor.fit(examples, SETTING, learner)
    assert torch.equal(state, torch.get_rng_state())
    return predictor


def test_both_learners_beat_the_mean_and_the_network_learns_a_sum():
    examples = list(map(planted, range(100)))

    def error(learner):
        def fit(family, rest):
            assert {it.family for it in rest} == {"0", "1"} - {family}
            return fit_without(learner, family).predict if learner else mean_baseline(rest)

        return leave_family_out_errors(examples, fit).mean()

    assert error("network") < error("ridge") < error(None) / 2
    assert error("network") < 0.03


def test_ridge_regression_finds_a_line_and_shrinks_a_slope_that_noise_explains():
    x = np.array([[-1.0], [1], [-1], [1]])
    y = np.array([[2, 0.8], [8, 1.2], [2, -1.2], [8, -0.8]])  # least squares: slopes of 3 and 0.2
    assert fit_ridge(x, y) == approx(np.array([[3, 0], [5, 0]]), abs=0.01)


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_predictor_is_plain_json_and_a_few_runs_adapt_it(tmp_path, learner):
    fit_without(learner, "0").write(tmp_path / "p.json")
    assert json.loads((tmp_path / "p.json").read_text())["format"] == "ppa resource predictor"
    base, slower = (
        ResourcePredictor.read(tmp_path / "p.json"),
        [planted(it, 3) for it in range(100, 140)],
    )
    adapted = base.adapt(slower[:5], SETTING.model_copy(update={"method": "p2p"}))
    before, after = (
        leave_family_out_errors(slower[5:], lambda *_, it=it: it.predict).mean()
        for it in (base, adapted)
    )
    assert after < before / 4
    assert (adapted.adapted_from, adapted.learner) == (SETTING, learner)
