"""How the hooks cut real training loops into steps and phases."""

import copy
import gc
import io
import itertools
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import ppa
from ppa.jobs.watch.hooks import step_log, tracer
from ppa.jobs.watch.hooks.cuda_clock import CudaClock
from ppa.jobs.watch.hooks.loaders import count_samples
from ppa.jobs.watch.hooks.tracer import TracedStep
from training_jobs import Numbers, Pause, hooked, train


def update(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def order(step):
    return "".join(letter for letter, _ in itertools.groupby(step.phases.replace("o", "")))


def test_each_phase_gets_its_own_time():
    model = Pause(0.02)
    model.inner.weight.register_hook(lambda _: time.sleep(0.03))
    with hooked() as seen:
        train(5, load=lambda: time.sleep(0.01), model=model, each=lambda _: time.sleep(0.04))
    assert [(it.step, it.mode, it.samples) for it in seen] == [(n, "train", 8) for n in range(5)]
    for it in seen:
        named = it.data_s + it.forward_s + it.backward_s + it.optimizer_s
        assert order(it).startswith("dfbu")
        assert min(it.data_s / 0.01, it.forward_s / 0.02, it.backward_s / 0.03) >= 1
        assert it.wall_s - named >= 0.04
        assert it.ends_us[-1] == pytest.approx(1e6 * it.wall_s, abs=2)
    for step, following in itertools.pairwise(seen):
        assert step.started_s + step.wall_s == pytest.approx(following.started_s, abs=1e-5)


def test_evaluation_is_told_from_training_and_what_lies_between_passes_is_in_no_step(monkeypatch):
    # On a fast CPU, the fetch that ends a pass is otherwise too brief to be listed.
    monkeypatch.setattr(tracer, "_BRIEF_US", 0)
    model, transform = Pause(0), torch.nn.Identity()
    loader = DataLoader(Numbers(2, lambda: transform(0)), 6)
    with hooked() as seen:
        model(torch.zeros(1, 4))  # as for a summary
        for _ in range(2):
            train(2, model=model)
            time.sleep(0.1)
            with torch.no_grad():
                for batch in loader:
                    model(batch)
    assert [(it.mode, it.samples, it.new_pass) for it in seen] == 2 * [
        ("train", 8, True),
        ("train", 8, False),
        ("eval", 6, True),
        ("eval", 6, False),
        ("eval", 4, False),
    ]
    assert [it.train_step for it in seen if it.mode == "train"] == [0, 1, 2, 3]
    assert [order(it) for it in seen[2:5]] == ["df", "df", "dfd"]
    assert seen[2].started_s - seen[1].started_s - seen[1].wall_s >= 0.1


def without_a_loader(model):
    optimizer = sgd(model)
    for _ in range(4):
        update(model, optimizer, torch.ones(8, 4))


def with_two_loaders(model):
    optimizer = sgd(model)
    for pair in zip(DataLoader(Numbers(4), 8), DataLoader(Numbers(9), 8), strict=False):
        update(model, optimizer, torch.cat(pair))


def with_two_optimizers(model):
    optimizers = sgd(model), sgd(model)
    for batch in DataLoader(Numbers(4), 8):
        for optimizer in optimizers:
            update(model, optimizer, batch)


def with_a_closure(model):
    optimizer = sgd(model)
    for batch in DataLoader(Numbers(4), 8):
        optimizer.step(lambda batch=batch: model(batch).sum().backward())


def accumulating(model):
    optimizer = sgd(model)
    for number, batch in enumerate(DataLoader(Numbers(4), 8)):
        model(batch).sum().backward()
        if number % 2:
            optimizer.step()


def leaving_early(model):
    optimizer = sgd(model)
    for batch in itertools.islice(
        DataLoader(Numbers(9), 8, num_workers=1, multiprocessing_context="fork"), 4
    ):
        update(model, optimizer, batch)


def in_a_thread(model):
    (thread := threading.Thread(target=train, args=(5,), kwargs={"model": model})).start()
    thread.join()


@pytest.mark.parametrize(
    ("loop", "samples"),
    [
        (without_a_loader, None),
        (with_two_loaders, 16),
        (with_two_optimizers, 8),
        (with_a_closure, 8),
        (accumulating, 8),
        (leaving_early, 8),
    ],
)
def test_loops_of_other_shapes_have_a_step_for_each_turn(loop, samples):
    with hooked() as seen:
        loop(Pause(0.002))
    assert [(it.mode, it.samples) for it in seen] == [("train", samples)] * 4
    assert all(it.forward_s >= 0.002 and it.backward_s for it in seen)
    assert {it.data_s is None for it in seen} == {samples is None}


def test_the_thread_that_trains_is_followed():
    with hooked() as seen:
        in_a_thread(Pause(0))
    assert [it.samples for it in seen[-4:]] == [8] * 4


def test_a_loop_that_only_loads_has_steps_too():
    with hooked() as seen:
        assert len(list(DataLoader(Numbers(3), 8))) == 3
    assert [(it.mode, it.samples) for it in seen] == [("load", 8)] * 3


def test_ppas_own_loader_is_timed_and_still_closes(pipeline, store):
    model = torch.nn.Conv2d(3, 1, 1)
    with hooked() as seen, ppa.Loader(pipeline, store, batch_size=10, workers=2) as loader:
        optimizer = sgd(model)
        for batch in loader:
            update(model, optimizer, batch["image"])
        next(batches := iter(loader))
        loader.close()
        assert list(batches) == []
    assert [(it.samples, it.workers) for it in seen[:3]] == [(10, 2), (10, 2), (4, 2)]
    assert all(it.data_s for it in seen)


def test_garbage_collection_is_timed():
    with hooked() as seen:
        train(3, step_s=0, each=lambda step: step == 1 and gc.collect())
    assert 0 < seen[1].gc_s < seen[1].wall_s


def test_a_step_of_endless_calls_is_held_in_bounded_memory():
    module = torch.nn.Identity()
    with hooked() as seen:
        train(1, step_s=0, each=lambda _: [module(0) for _ in range(50_000)])
    assert len(seen[0].phases) < 2100


def test_a_watched_model_learns_copies_saves_and_compiles_as_it_would_unwatched():
    class Broken(torch.nn.Linear):
        def forward(self, batch):
            torch._dynamo.graph_break()
            return super().forward(batch).sin()

    def learn():
        torch.manual_seed(0)
        torch._dynamo.reset()
        graphs = []

        def backend(graph, _):
            graphs.append([node.op for node in graph.graph.nodes])
            return graph.forward

        whole = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
        torch.save(copy.deepcopy(whole), io.BytesIO())
        train(3, model=torch.compile(whole, backend=backend, fullgraph=True))
        train(3, model=torch.compile(torch.nn.Sequential(Broken(4, 4), whole), backend=backend))
        return graphs, [it.tolist() for it in whole.parameters()]

    before, expected = torch.nn.Module.__call__, learn()
    with hooked() as seen:
        assert learn() == expected
    assert [bool(it.forward_s) for it in seen] == [True] * 6
    assert torch.nn.Module.__call__ is before


def test_a_fault_in_the_hooks_is_told_once_and_the_job_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(
        step_log.JsonlWriter, "add_line", lambda *_: Path("/dev/full").write_bytes(b"x")
    )
    done = []
    with hooked():
        train(4, step_s=0, each=done.append)
    assert done == [0, 1, 2, 3]
    assert capsys.readouterr().err.count("goes on unwatched") == 1


@pytest.mark.parametrize(
    ("batch", "nominal", "samples"),
    [
        ({"x": torch.zeros(5, 3), "y": torch.zeros(5), "key": ["a"]}, 8, 5),
        ((torch.zeros(100, 8), torch.zeros(8)), 8, 8),  # time first
        ([[torch.zeros(3, 9, 9)] * 2, [{}, {}]], 2, 2),  # as for detection
        (torch.zeros(32, 4), None, 32),
        (object(), None, 0),
    ],
)
def test_a_batchs_samples_are_counted(batch, nominal, samples):
    assert count_samples(batch, nominal) == samples


def test_a_wait_for_data_counts_only_while_the_gpu_has_no_work():
    """The host queues 50 ms of work in 2 ms, and then waits 70 ms for the next batch."""

    def event(passes_s):
        return SimpleNamespace(
            device=0,
            passes_s=passes_s,
            elapsed_time=lambda other: 1000 * (other.passes_s - passes_s),
        )

    marks = [("f", 1.0, event(7.0)), ("d", 1.002, event(7.05)), ("o", 1.072, event(7.072))]
    assert CudaClock(None).times(TracedStep(marks)) == pytest.approx([1.0, 1.05, 1.072])
