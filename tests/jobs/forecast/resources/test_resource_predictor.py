"""Bursts: telling them from idle time, collecting them on real ranks, and predicting them."""

import json
import random
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import ppa
from conftest import ok
from ppa import machine
from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.resources import generated_models
from ppa.jobs.forecast.resources.bursts import ResourceReading, burst_figures
from ppa.jobs.forecast.resources.collect import MeasuredModel, TrainingSetup
from ppa.jobs.forecast.resources.monitor import memory_meter, monitor_resources
from ppa.jobs.forecast.resources.predictor import (
    LEARNERS,
    ResourcePredictor,
    leave_family_out_errors,
    mean_baseline,
)
from ppa.jobs.forecast.resources.step_graph import OperatorGroup, StepGraph

approx = pytest.approx
SETTING = TrainingSetup(device="d", cpus=2, ranks=2, method="allreduce")


def test_bursts_are_told_from_idle_time_at_uneven_intervals():
    def at(ms):
        """Steps of 100 ms: 70 of compute on two cores, then 20 of sending at 1 GB/s."""
        steps, within = divmod(ms, 100)
        busy, sending = 70 * steps + min(within, 70), 20 * steps + np.clip(within - 70, 0, 20)
        return ResourceReading(
            ms / 1e3, busy / 1e3, busy / 500, 9e8 if 30 < within < 60 else 1e8, sending * 1e6, 0
        )

    moments = np.linspace(0, 1, 1001) ** 1.3 * 500
    wanted = [[70, 30, 2], [30, 70, 9e8], [20, 80, 1e9], [0, 100, 0]]
    assert burst_figures(list(map(at, moments)), 5) == approx(np.array(wanted), rel=0.04)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TCP_INFO")
def test_the_sampler_sees_real_bytes_memory_and_rest():
    cpu = torch.device("cpu")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as ours,
        server.accept()[0] as theirs,
        monitor_resources(cpu, memory_meter(cpu)) as readings,
    ):
        while not readings:
            time.sleep(0.01)
        ours.sendall(bytes(50_000))
        held, _ = torch.empty(10**7), theirs.recv(50_000, socket.MSG_WAITALL)
        time.sleep(0.3)
    at, busy, _, memory, sent, received = np.subtract(readings[-1], readings[0])
    assert (memory, sent, received) == approx((held.nbytes, 50_000, 50_000), rel=0.05)
    assert busy < at / 4


@pytest.mark.slow
def test_each_family_is_captured_and_grouping_loses_nothing():
    for number in range(8):
        nodes = capture_step(lambda _, number=number: generated_models.generate_model(number), 1)
        graph = StepGraph.from_json(json.loads(json.dumps(StepGraph.of(nodes))))
        assert graph.totals["flops"] == approx(sum(it.work.flops for it in nodes))
        assert sum(tensors for *_, tensors in graph.edges) == sum(len(it.after) for it in nodes)
        assert len(graph.groups) < len(nodes)
    assert len(set(map(generated_models.family_of, range(8)))) == 8


def planted(number, slowdown=1):
    """Compute is a sum, at a price for each kind. The rest follows from the gradients."""
    draws = random.Random(number)
    groups = [
        OperatorGroup(phase, 0, kind, [9, 10 ** draws.uniform(8, 10), 1e7, 1e7, 10 ** draws.uniform(6, 8)])
        for phase in ("forward", "backward") for kind in ("conv", "linear")
    ]  # fmt: skip
    graph = StepGraph(groups, [(0, 1, 1), (1, 2, 1), (2, 3, 1)])
    busy = sum(it.quantities[1] / (2e7 if it.kind == "conv" else 1e8) for it in groups)
    talk = slowdown * (size := graph.totals["gradient_bytes"]) / 1e6
    figures = [[busy, talk, 1], [busy, talk, 4 * size], *[[talk, busy, 1e9 / slowdown]] * 2]
    return MeasuredModel(number, str(number % 2), graph, 1, np.array(figures))


def test_both_learners_beat_the_mean_and_the_network_learns_a_sum():
    examples = list(map(planted, range(100)))
    network, ridge = (
        leave_family_out_errors(
            examples, lambda _, rest, it=it: ResourcePredictor.fit(rest, SETTING, it).predict
        ).mean()
        for it in LEARNERS
    )
    assert (
        network
        < ridge
        < leave_family_out_errors(examples, lambda _, rest: mean_baseline(rest)).mean() / 2
    )
    assert network < 0.03


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_predictor_is_plain_json_and_a_few_runs_adapt_it(tmp_path, learner):
    state = torch.get_rng_state()
    ResourcePredictor.fit(list(map(planted, range(60))), SETTING, learner).write(
        tmp_path / "p.json"
    )
    assert torch.equal(state, torch.get_rng_state())
    assert json.loads((tmp_path / "p.json").read_text())["format"] == "ppa resource predictor"
    base, slower = (
        ResourcePredictor.read(tmp_path / "p.json"),
        [planted(it, 3) for it in range(100, 140)],
    )
    adapted = base.adapted(slower[:5], SETTING.model_copy(update={"method": "p2p"}))
    before, after = (
        leave_family_out_errors(slower[5:], lambda *_, it=it: it.predict).mean()
        for it in (base, adapted)
    )
    assert after < before / 4
    assert (adapted.adapted_from, adapted.learner) == (SETTING, learner)


@pytest.mark.slow
@pytest.mark.skipif(machine.usable_cpus() < 2 or sys.platform != "linux", reason="needs two ranks")
def test_collecting_on_real_ranks_resumes_after_ctrl_c(tmp_path):
    command = [
        "learn",
        "--adapt",
        "bundled",
        "--method",
        "p2p",
        "--models",
        "5",
        "--duration",
        "50ms",
    ]
    with subprocess.Popen([sys.executable, "-m", "ppa", *command]) as process:
        while process.poll() is None and not (
            (tmp_path / "ppa.duckdb").exists() and len(ppa.sql("FROM bursts"))
        ):
            time.sleep(0.2)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    done = len(ppa.sql("FROM bursts")) // 4
    found = json.loads(ok(*command, "--json"))
    assert (found["models"], found["collected"], found["setting"]["method"]) == (5, 5 - done, "p2p")
    assert [it["status"] for it in ppa.runs()] == ["finished", "interrupted"]
    query = """SELECT burst_ms * amount / 1000 AS bytes FROM bursts
        WHERE resource = 'sent' AND number = 4"""
    gradients = sum(it.nbytes for it in generated_models.generate_model(4)[0].parameters())
    assert ppa.sql(query).to_pylist() == [{"bytes": approx(gradients, rel=0.3)}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 999}, "would share"),
        ({"models": 2}, "at least 4"),
        ({"adapt": "nowhere.json"}, "Make one with: ppa learn"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(options, message):
    with pytest.raises(ppa.InputError, match=message):
        ppa.learn(**{"ranks": 1} | options)
