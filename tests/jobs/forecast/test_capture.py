"""A training step's graph, and the work that is worked out from its operators' arguments."""

import collections

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ppa
from ppa.jobs import models
from ppa.jobs.forecast.capture import capture_step


def of(network, *shape, loss=torch.mean):
    return lambda size: (network, torch.randn(size, *shape), loss)


def flops_by_torch(make, batch_size):
    with torch.device("meta" if make == "alexnet" else "cpu"):  # its weights take long to draw
        network, inputs, loss = models.make_workload(make, batch_size)
    with FlopCounterMode(display=False) as counter:
        loss(network(*inputs)).backward()
    return counter.get_total_flops()


def product_flops(nodes):
    return sum(it.work.flops for it in nodes if it.work.kind in ("linear", "bmm", "conv"))


@pytest.mark.parametrize("name", ["lenet", "alexnet", "dlrm"])
def test_the_arithmetic_is_what_torch_counts_in_a_real_step(name):
    assert product_flops(capture_step(name, 2)) == flops_by_torch(name, 2)


@settings(max_examples=20)
@given(
    st.sampled_from([nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d]),
    *[st.integers(1, 3)] * 3,
    st.integers(0, 2),
)
def test_any_convolution_has_the_work_that_torch_counts(layer, window, stride, dilation, padding):
    def make(size):
        x = torch.randn(size, 4, *[9] * int(layer.__name__[-2]), requires_grad=True)
        return layer(4, 6, window, stride, padding, dilation=dilation), x, torch.mean

    (forward,) = (it for it in capture_step(make, 2) if it.operator == "aten::convolution")
    assert 3 * forward.work.flops == flops_by_torch(make, 2)


@pytest.mark.parametrize("name", ["dlrm", "transformer", "googlenet"])
def test_a_built_in_step_is_whole_and_every_operator_has_a_rule(name):
    nodes = capture_step(name, 4)
    assert list(dict.fromkeys(it.phase for it in nodes)) == ["forward", "backward", "optimizer"]
    assert [it.operator for it in nodes if it.work.kind == "other"] == []
    assert all(before < place for place, it in enumerate(nodes) for before in it.producers)
    with torch.device("meta"):
        weights = models.make_workload(name, 4)[0].parameters()
    assert sum(it.gradient_bytes for it in nodes) == sum(it.nbytes for it in weights)


def test_a_model_far_larger_than_the_memory_is_captured():
    nodes = capture_step(
        lambda size: (nn.Linear(10**6, 10**6), torch.randn(size, 10**6), torch.sum), 10**5
    )
    assert product_flops(nodes) == 2 * 2 * 10**17


def test_edges_follow_views_and_what_the_backward_pass_needs_is_counted():
    network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Flatten(0), nn.Linear(64, 1))
    first, relu, second, *_ = capture_step(of(network, 8), 4)
    assert (first.producers, relu.producers, second.producers) == ((), (0,), (1,))
    assert (first.kept_bytes, relu.kept_bytes) == (0, 4 * 4 * 16)


def test_the_update_is_a_steady_one_and_a_gpu_batches_it():
    def updates(*options):
        nodes = capture_step(of(nn.Linear(3, 3), 3), 2, *options)
        return collections.Counter(it.operator[6:] for it in nodes if it.phase == "optimizer")

    assert updates("sgd") == {"mul_": 2, "add_": 4}
    assert updates("sgd", True) == {"_foreach_mul_": 1, "_foreach_add_": 2}
    assert updates("adam")["sqrt"] == 2


def test_a_model_that_exists_already_and_the_generator_are_left_as_they_were():
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).eval()
    before = {name: it.clone() for name, it in network.state_dict().items()}
    state = torch.get_rng_state()
    nodes = capture_step(of(network, 4, loss=lambda y: y.sum() + network[0].weight.norm()), 8)
    assert "aten::bernoulli_" in [it.operator for it in nodes]
    assert all(torch.equal(it, before[name]) for name, it in network.state_dict().items())
    assert [it.grad for it in network.parameters()] == [None] * 4
    assert not any(it.training for it in network.modules())
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_whose_making_needs_values_is_made_for_real():
    def make(size):
        return nn.Linear(3, int(torch.ones(5).sum())), torch.randn(size, 3), torch.mean

    assert capture_step(make, 2)[0].work.sizes == (2, 5, 3)


@torch.library.custom_op("ppa_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y: y[y > 0].sum(), r"at aten::index \(.*test_capture.py:\d+\): its output's shape"),
        (lambda y: y.sum() * y.max().item(), "at aten::_local_scalar_dense .* depends on"),
        (lambda y: y.sum() + opaque(y.detach()).sum(), "(?s)at ppa_tests::opaque.*fake impl"),
        (lambda y: (y @ y).sum(), "failed at aten::mm"),
        (lambda y: y, "must be a scalar"),
        (lambda y: 1 / 0, "(?s)Fix this error.*ZeroDivisionError"),
    ],
)
def test_a_step_that_can_not_be_captured_names_the_operator_and_the_reason(loss, message, capfd):
    with pytest.raises(ppa.InputError, match=message):
        capture_step(of(nn.Linear(3, 3), 3, loss=loss), 2)
    assert capfd.readouterr().err == ""
