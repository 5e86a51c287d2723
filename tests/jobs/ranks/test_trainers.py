"""The ways in which ranks keep their weights the same."""

from pathlib import Path

import pytest
import torch

from training_jobs import run_torchrun

WEIGHTS = """
import gc, torch, torch.distributed as dist, torch.distributed.nn
from ppa.jobs.ranks.trainers import TRAINERS, RankTrainer

def weights(kind, seed, rows):
    torch.manual_seed(0)
    inputs = torch.randn(12, 5)
    torch.manual_seed(seed)
    network = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))
    workload = network, (inputs[rows],), lambda scores: (scores - 9).square().mean()
    trainer = kind(workload, torch.device("cpu"), dist.group.WORLD)
    flat = lambda: torch.cat([it.detach().flatten() for it in trainer.weights])
    before = flat()
    for _ in range(5):
        trainer.step()
    return torch.stack([before, flat()])

dist.init_process_group("gloo")
rank = dist.get_rank()
found = {name: weights(kind, rank, slice(rank, None, 3)) for name, kind in TRAINERS.items()}
torch.save(found | {"alone": weights(RankTrainer, 0, slice(None))}, f"rank{rank}.pt")
gc.collect()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_both_methods_give_the_weights_of_one_process_on_the_whole_batch(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("weights.py").write_text(WEIGHTS)
    assert (done := run_torchrun(3, "weights.py")).returncode == 0, done.stderr
    for rank in range(3):
        found = torch.load(f"rank{rank}.pt")
        assert (found["alone"][1] - found["alone"][0]).abs().max() > 0.05
        for method in ("allreduce", "p2p"):
            torch.testing.assert_close(found[method], found["alone"])
