"""The built-in models."""

import pytest
import torch

from ppa.jobs import models

approx = pytest.approx


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("lenet", 0.0617),
        ("alexnet", 61.1),
        ("googlenet", 6.62),
        ("inception_v3", 23.8),
        ("resnet50", 25.6),
    ],
)
def test_the_built_in_models_are_the_known_networks(name, millions):
    with torch.device("meta"):
        network, inputs, loss = models.make_workload(name, 2)
        assert loss(network(*inputs)).shape == ()
    assert sum(it.numel() for it in network.parameters()) == approx(1e6 * millions, rel=0.01)
