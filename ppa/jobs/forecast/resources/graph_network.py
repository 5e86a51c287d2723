"""A graph neural network over a step's groups of operators.

Its read-out prices each group's quantities and adds them up, so that twice the work gives twice the
figure, also for models larger than any that it has seen.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ppa.jobs.forecast.capture import PHASES
from ppa.jobs.forecast.operator_work import OPERATOR_KINDS
from ppa.jobs.forecast.resources.step_graph import QUANTITIES, SEGMENTS_PER_PHASE, StepGraph

_QUANTITY_SCALES = np.array([1, 2e6, 2e5, 1e6, 1e6])
"""Amounts of each quantity that cost about the same, from which the prices start."""
_FEATURES = len(OPERATOR_KINDS) + len(PHASES) + 1 + len(QUANTITIES) + 2
_WIDTH, _LAYERS, _SUMS, _HEAD, _EPOCHS = 16, 2, 10, 12, 150


def _padded_batch(graphs: Sequence[StepGraph]) -> tuple[torch.Tensor, ...]:
    """Each group's features and quantities, and the shares of its inputs and outputs, padded."""
    count, most = len(graphs), max(len(it.groups) for it in graphs)
    features, amounts = (np.zeros((count, most, it)) for it in (_FEATURES, len(QUANTITIES)))
    flows = np.zeros((count, most, most))
    for n, graph in enumerate(graphs):
        amounts[n, : len(graph.groups)] = own = graph.quantities / _QUANTITY_SCALES
        sizes = np.log1p(np.hstack([own, own[:, 1:3] / own[:, :1]])) / 4
        for index, it in enumerate(graph.groups):
            labels = [*(it.kind == k for k in OPERATOR_KINDS), *(it.phase == p for p in PHASES)]
            features[n, index] = [*labels, it.segment / SEGMENTS_PER_PHASE, *sizes[index]]
        for source, target, tensors in graph.edges:
            flows[n, target, source] = tensors
    both = (it / np.maximum(it.sum(2, keepdims=True), 1) for it in (flows, flows.swapaxes(1, 2)))
    return tuple(torch.tensor(it, dtype=torch.float32) for it in (features, amounts, *both))


class GraphNetwork(nn.Module):
    """A graph neural network that embeds a step's graph, for a predictor's linear last layer."""

    def __init__(self) -> None:
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.first = nn.Linear(_FEATURES, _WIDTH)
            self.layers = nn.ModuleList(nn.Linear(3 * _WIDTH, _WIDTH) for _ in range(_LAYERS))
            self.prices = nn.Linear(_WIDTH, _SUMS * len(QUANTITIES), bias=False)
            self.base_prices = nn.Parameter(torch.randn(_SUMS, len(QUANTITIES)))
            self.head = nn.Linear(_SUMS, _HEAD)
        with torch.no_grad():
            self.prices.weight.zero_()
            self.base_prices[: len(QUANTITIES)] = 6 * torch.eye(len(QUANTITIES)) - 6

    def forward(self, *batch: torch.Tensor) -> torch.Tensor:
        features, amounts, inputs, outputs = batch
        state = self.first(features).tanh()
        for layer in self.layers:
            state = state + layer(torch.cat([state, inputs @ state, outputs @ state], 2)).tanh()
        prices = self.base_prices + 2 * self.prices(state).tanh().unflatten(2, (_SUMS, -1))
        sums = ((prices.exp() * amounts[:, :, None]).sum((1, 3)) / 100).log()
        return torch.cat([sums, self.head(sums / 2).tanh()], 1)

    def embed(self, graphs: Sequence[StepGraph]) -> Any:
        with torch.no_grad():
            return self(*_padded_batch(graphs)).double().numpy()


def train_graph_network(graphs: Sequence[StepGraph], targets: Any) -> GraphNetwork:
    """Train with a temporary last layer, which the predictor then fits afresh."""
    network, batch = GraphNetwork(), _padded_batch(graphs)
    wanted = torch.tensor(targets - targets.mean(0), dtype=torch.float32)
    last = torch.zeros(_SUMS + _HEAD, wanted.shape[1], requires_grad=True)
    rest = [it for it in network.parameters() if it is not network.base_prices]
    groups: Any = [{"params": [network.base_prices], "weight_decay": 0}, {"params": [*rest, last]}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.08, 0.015], _EPOCHS)
    with torch.enable_grad():
        for _ in range(_EPOCHS):
            found = network(*batch)
            optimizer.zero_grad()
            loss = nn.functional.smooth_l1_loss((found - found.mean(0)) @ last, wanted, beta=0.1)
            # Without these, it learns each family's quirks, and misses a new family by more.
            loss += 0.02 * network.prices.weight.square().sum() + 0.003 * last.square().sum()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            schedule.step()
    return network
