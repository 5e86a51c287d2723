"""Builds on a real Ray cluster of two nodes, on loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import ppa
import servers
from conftest import STAGES, files_of, ok, pipeline_on, run_ppa, write_photos
from corpora import documents, packing, write_corpus

pytestmark = pytest.mark.slow

OPTIONS = ["--split", "tint", "--shard-size", "25kB"]
OWN_STAGE = """
import contextlib, os, pathlib, signal, time
import helper

def tint(image, log):
    from lazy import shade
    if "RAY_RAYLET_PID" in os.environ:
        with open(log, "a") as file:
            print(os.environ["RAY_RAYLET_PID"], file=file)
        calls = len(pathlib.Path(log).read_text().split())
        # These switches are only written to, since a store records the files that are read.
        with contextlib.suppress(FileNotFoundError):
            if calls > 20:
                os.unlink(log + ".deadly")
                os.kill(os.getpid(), signal.SIGKILL)
        with contextlib.suppress(FileNotFoundError):
            os.utime(log + ".slow")
            time.sleep(0.05)
    return image // helper.STEP + shade.BY
"""


@pytest.fixture(scope="module")
def _nodes(_s3_servers, tmp_path_factory):
    with servers.ray_cluster(tmp_path_factory.mktemp("nodes"), _s3_servers[2]) as address:
        yield address


@pytest.fixture
def cluster(_nodes, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps drivers on loopback too
    return _nodes


@pytest.fixture
def log(tmp_path):
    """Beside a spec whose stage, and two helpers of that, lie where the nodes don't look."""
    (tmp_path / "lazy").mkdir()
    for name, text in {"own": OWN_STAGE, "helper": "STEP = 2", "lazy/shade": "BY = 3"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    own = {"python": {"call": "own.py:tint", "log": str(tmp_path / "log"), "random": False}}
    source = {"path": str(write_photos(tmp_path / "photos", 60)), "labels": "folders"}
    Path("spec.yaml").write_text(json.dumps({"source": source, "stages": [*STAGES[:2], own]}))
    return tmp_path / "log"


def build(out, *more):
    done = run_ppa("build", "spec.yaml", "--out", out, *OPTIONS, "--json", *more)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_worker_killed_in_mid_build_changes_nothing_in_the_store(cluster, log):
    Path(f"{log}.deadly").touch()
    Path(f"{log}.slow").touch()
    assert build("on-ray", "--ray", cluster)["built"] == build("local")["built"] == 60
    assert not Path(f"{log}.deadly").exists()
    assert (len(set(log.read_text().split())), len(log.read_text().split()) > 60) == (2, True)
    assert files_of("on-ray") == files_of("local")
    assert ppa.verify("on-ray").ok


def test_a_build_resumes_after_its_driver_is_lost(cluster, log):
    Path(f"{log}.slow").touch()
    command = [sys.executable, "-m", "ppa", "build", "spec.yaml", "--out", "store", *OPTIONS]
    with subprocess.Popen([*command, "--ray", cluster]) as driver:
        while len(list(Path("store").glob("shard-*.arrow"))) < 2:
            assert driver.poll() is None
            time.sleep(0.01)
        driver.kill()
    assert not Path("store/manifest.json").exists()
    assert 0 < build("store", "--ray", cluster)["built"] < 60
    done = run_ppa("verify", "store", "--spec", "spec.yaml", "--samples", "60")
    assert (done.returncode, "The 60 samples recomputed equal" in done.stdout) == (0, True)


def test_a_folder_that_the_nodes_do_not_share_is_refused_before_any_work(cluster, log):
    elsewhere = "/proc/self/cwd/store"  # which is another folder for each process
    done = run_ppa("build", "spec.yaml", "--out", elsewhere, *OPTIONS, "--ray", cluster)
    assert (done.returncode, "does not share --out" in done.stderr) == (2, True), done.stderr
    assert (log.exists(), os.listdir("store")) == (False, [".ppa-store"])


def test_from_s3_to_s3_with_bad_samples_and_a_flaky_server(cluster, s3, tmp_path):
    write_photos(tmp_path / "photos", 40).joinpath("dog/001.jpg").write_bytes(b"no photo")
    pipeline = pipeline_on(s3.upload("photos", "photos"))
    Path("spec.yaml").write_text(json.dumps(pipeline.to_dict()))
    mix = "decode_image=0.3,resize=0.7"
    options = ["--split", mix, "--codec", "lz4", "--ray", cluster]
    failed = run_ppa("build", "spec.yaml", "--out", "x", "--split", "resize", "--ray", cluster)
    assert "dog/001.jpg: decode_image failed" in failed.stderr, failed.stderr
    assert failed.returncode == 1

    s3.behave(fail=0.1, cut=0.05)
    rejects = build(f"{s3.url}/on-ray", *options, "--on-error", "skip")["rejects"]
    ppa.build(
        "spec.yaml", f"{s3.url}/local", split=mix, codec="lz4", shard_size="25kB", on_error="skip"
    )
    assert [it["key"] for it in rejects] == ["dog/001.jpg"]
    assert s3.objects(f"{s3.url}/on-ray") == s3.objects(f"{s3.url}/local")


FAILS_ON_ITS_OWN_CLUSTER = """
import os, sys, time, ppa, ray

def slow(image, log=os.path.abspath("log")):
    if "RAY_RAYLET_PID" in os.environ:
        with open(log, "a") as file:
            print(flush=True, file=file)
            if file.tell() == 20:
                raise ValueError("planted")
        time.sleep(0.1)
    return image

ray.init(sys.argv[1])
del ray.cancel  # it aborts the driver, now and then
pipeline = ppa.Pipeline(source={"path": sys.argv[2]}, stages=["decode_image", slow])
try:
    ppa.build(pipeline, "store", split="slow", shard_size=int(sys.argv[3]), ray="auto", quiet=True)
except ppa.Error as error:
    assert "planted" in str(error), error
    while time.time() - os.path.getmtime("log") < 3:
        time.sleep(0.1)
    print(os.path.getsize("log"))
"""


def test_the_tasks_of_a_failed_build_stop_quietly_on_a_connection_that_stays(cluster, tmp_path):
    photos = write_photos(tmp_path / "photos", 600)
    ppa.build(pipeline_on(photos), "whole", split="decode_image", quiet=True)
    fifth = sum(map(len, files_of("whole").values())) // 5
    command = [sys.executable, "-c", FAILS_ON_ITS_OWN_CLUSTER, cluster, photos, str(fifth)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert (done.returncode, "Unhandled" in done.stderr) == (0, False), done.stderr
    assert 20 <= int(done.stdout.split()[-1]) < 200  # the three other tasks have about 360
    assert not list(Path("store").glob("*.partial"))


NOTEBOOK = """
import numpy as np, ppa, psutil, json
from ppa.building.ray_tasks import RayShardScheduler

def look(self, *arguments, write=RayShardScheduler.write):
    started = psutil.Process().children(recursive=True)
    listening = [c.laddr.ip for p in started for c in p.net_connections() if c.status == "LISTEN"]
    with open("seen", "w") as file:
        json.dump([[p.pid for p in started], [p.cmdline() for p in started], listening], file)
    return write(self, *arguments)

class Ramps:
    def __init__(self, transform): self.transform = transform
    def __len__(self): return 50
    def __getitem__(self, n): return self.transform(np.arange(n + 1)), n

RayShardScheduler.write, factor = look, 3
pipeline = ppa.from_torch(Ramps(lambda x: x * factor))
for out, ray in (("local", None), ("on-ray", "local")):
    ppa.build(pipeline, out, split="lambda", shard_size="1kB", ray=ray)
"""


def test_a_local_cluster_is_private_runs_a_notebooks_code_and_ends():
    subprocess.run([sys.executable, "-c", NOTEBOOK], check=True, timeout=280)
    assert files_of("on-ray") == files_of("local")
    started, commands, listening = json.loads(Path("seen").read_text())
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert not any(word.endswith("dashboard.py") for it in commands for word in it[:3])
    left = [it for it in psutil.process_iter() if it.pid in started and it.status() != "zombie"]
    assert psutil.wait_procs(left, timeout=30)[1] == []


@pytest.mark.parametrize(
    ("address", "message"), [("127.0.0.1:9", "no Ray cluster answers"), ("here", "HOST:PORT")]
)
def test_an_address_without_a_cluster_is_refused(pipeline, address, message):
    with pytest.raises(ppa.InputError, match=message):
        ppa.build(pipeline, "store", split="resize", ray=address, quiet=True)


@pytest.mark.parametrize("packs", [False, True])
def test_json_lines_give_the_store_of_a_local_build(cluster, tmp_path, packs):
    pipeline = packing(write_corpus(tmp_path / "corpus", documents(), "jsonl")).to_dict()
    Path("spec.yaml").write_text(json.dumps(pipeline | {"stages": pipeline["stages"][: 2 + packs]}))
    options = ["--split", "pack_tokens" if packs else "tokenize", "--shard-size", "5kB"]
    ok("build", "spec.yaml", "--out", "on-ray", *options, "--ray", cluster)
    ok("build", "spec.yaml", "--out", "local", *options)
    assert files_of("on-ray") == files_of("local")
