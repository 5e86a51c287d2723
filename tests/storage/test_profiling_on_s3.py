"""Profiles whose source and scratch space are on an S3 server, and what follows from them."""

import json
from pathlib import Path

import pytest
import torch

import ppa
import servers
from conftest import ok, pipeline_on, run_ppa, write_photos

FLAKY = {"fail": 0.1, "cut": 0.05}


@pytest.fixture
def remote(s3, photos):
    return pipeline_on(s3.upload(photos, "photos"))


@pytest.mark.slow
def test_over_a_thousand_objects_are_profiled_built_verified_and_trained_on(s3, tmp_path):
    local = pipeline_on(write_photos(tmp_path / "photos", 1010))
    spec = local.with_data(s3.upload("photos", "photos")).to_dict()
    Path("spec.yaml").write_text(json.dumps(spec))
    quick = ["--budget", "10s", "--samples", "48", "--batch-size", "8", "--splits", "none,resize"]
    advice = json.loads(ok("profile", "spec.yaml", "--scratch", f"{s3.url}/tmp", *quick, "--json"))
    assert {it["cache"] for it in advice["candidates"]} == {"cold"}
    assert advice["best"]["split"] == "resize"
    assert s3.objects(f"{s3.url}/tmp") == {}

    s3.behave(**FLAKY)
    store = f"{s3.url}/store"
    assert json.loads(ok("build", "spec.yaml", "--out", store, "--json"))["samples"] == 1010
    assert "is sound" in ok("verify", store, "--spec", "spec.yaml")

    def losses(loader):
        torch.manual_seed(0)
        model = torch.nn.Linear(3 * 32 * 32, 3)
        optimiser = torch.optim.SGD(model.parameters(), 1e-4)
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(
                model(batch["image"].flatten(1)), batch["label"]
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item(), batch["index"].tolist()

    options = {"batch_size": 64, "shuffle": True, "with_index": True}
    steps = list(losses(ppa.Loader(ppa.load("spec.yaml"), store, **options)))
    assert steps == list(losses(ppa.Loader(local, **options)))
    assert sorted(index for _, some in steps for index in some) == list(range(1010))
    counts = s3.behave()
    assert min(counts[it] for it in ("500", "503", "429", "reset", "lost reply", "cut", "short"))


@pytest.mark.slow
def test_cold_trials_read_from_the_server_when_asked_and_see_its_limit(s3, remote):
    s3.behave(delay_s=0.4)  # 32 requests in flight then give at most 80 a second
    run = ppa.profile(
        remote, scratch=s3.url, cache="cold", splits="packed", workers=2, budget="1s", quiet=True
    )
    assert run.disks[0]["store_latency_s"] > 0.4
    assert [(it.cache, it.cache_verified) for it in run.trials] == [("cold", True)]
    assert s3.behave()["GET"] > run.trials[0].samples >= 256
    assert ppa.recommend(run).setting.store.iops <= 80
    assert len(s3.objects(s3.url)) == 24


@pytest.mark.slow
def test_credentials_reach_no_file_and_no_message(s3, remote, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", servers.TOKEN)
    Path("spec.yaml").write_text(json.dumps(remote.to_dict()))
    commands = [
        ["profile", "spec.yaml", "--budget", "2s", "--splits", "packed", "--scratch", s3.url],
        ["report"],
        ["export", "--out", "runs"],
        ["build", "spec.yaml", "--split", "packed", "--out", f"{s3.url}/store", "--json"],
    ]
    said = [run_ppa(*command, check=True) for command in commands]
    s3.behave(fail=1, faults=["403"], only="manifest")  # whose reply quotes the token
    said.append(run_ppa("verify", f"{s3.url}/store"))
    assert (said[-1].returncode, "access was refused" in said[-1].stderr) == (2, True)
    for url in (f"s3://key:{servers.SECRET}@b/x", f"http://127.0.0.1:9/x?sig={servers.TOKEN}"):
        said += [run_ppa("check", "spec.yaml", "--data", url), run_ppa("verify", url)]
        assert all("has credentials or a query" in done.stderr for done in said[-2:])

    texts = [(done.stdout + done.stderr).encode() for done in said]
    texts += [Path("report.html").read_bytes(), *s3.objects(f"{s3.url}/store").values()]
    texts += [str(ppa.sql(f"FROM {view}").to_pylist()).encode() for view in ("runs", "findings")]
    secrets = (servers.SECRET, servers.TOKEN, servers.DUMMIES["AWS_ACCESS_KEY_ID"])
    assert [secret for secret in secrets if any(secret.encode() in it for it in texts)] == []
