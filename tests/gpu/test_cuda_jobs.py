"""`watch`, `calibrate`, `forecast` and `scale` on a GPU. `benchmarks/gpu.py` has their errors."""

import math
import time

import pytest
import torch

import ppa
from training_jobs import hooked, train

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_on_a_gpu_phases_have_the_devices_time_and_nothing_synchronises():
    class Busy(torch.nn.Linear):
        def forward(self, batch):
            torch.cuda._sleep(10**8)
            return super().forward(self.weight.new_ones(batch.shape))

    model = Busy(4, 1).cuda()
    with hooked() as seen:
        torch.cuda.set_sync_debug_mode("error")
        try:
            train(10, model=model, load=lambda: time.sleep(0.005))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert len(seen) == 10
    assert all(it.forward_s > 0.02 and it.data_s < 0.002 for it in seen[3:])


def test_a_watched_job_is_told_to_wait_and_learns_the_same_weights():
    class Slow(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            time.sleep(0.005)
            return super().__getitem__(index)

    def trained_weights():
        torch.manual_seed(0)
        model, dataset = torch.nn.Linear(8, 1).to(DEVICE), Slow(torch.rand(480, 8))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(dataset, 8, True, num_workers=2, pin_memory=True)
        for (batch,) in loader:
            optimizer.zero_grad()
            model(batch.to(DEVICE, non_blocking=True)).square().mean().backward()
            optimizer.step()
        return model.weight.cpu()

    unwatched = trained_weights()
    with ppa.watch(quiet=True) as watching:
        assert torch.equal(trained_weights(), unwatched)
    found = watching.diagnosis.to_dict()
    assert {it["rule"]: it["status"] for it in found["findings"]}["input_bound"] == "fired"
    assert found["interval_without_input_wait"] is not None


def test_a_forecast_times_its_operators_on_the_calibrated_device():
    ppa.calibrate(device=DEVICE, budget="10s", quiet=True)
    fitted, timed = (ppa.forecast("lenet", measure=it, quiet=True) for it in ("none", "new"))
    assert fitted.measured_share == 0 < timed.measured_share
    for it in (fitted, timed):
        assert 0 < it.low_ms < it.step_ms < it.high_ms < math.inf


def test_scale_measures_one_rank_and_predicts_more():
    options = {"scaling": "weak", "methods": "allreduce", "rounds": 1, "link": "100Gbit/s"}
    rows = ppa.scale("lenet", ranks=(1, 1024), quiet=True, **options).rows
    assert [(it["ranks"], it["basis"]) for it in rows] == [(1, "measured"), (1024, "predicted")]
    assert 0 < rows[0]["step_ms"] < rows[1]["step_ms"]
