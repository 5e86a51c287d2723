"""Explaining and replaying planted, real and faulty profiler traces."""

import gzip
import json
import time
from pathlib import Path

import pytest
import torch

import ppa
from conftest import ok, real
from ppa.reporting.job import summarise_job
from training_jobs import fired, rows, train

approx = pytest.approx
OLD = {"cpu_op": "Operator", "user_annotation": "Operator", "cuda_runtime": "Runtime"}
OLD |= {"kernel": "Kernel"}


def planted(path, *, data=400, kernel=300, comm=0, rank=None, old=False, marked=True):
    """Four steps. In each, the host loads, runs three operators of 100 µs, and synchronises.

    An operator launches after 30 µs, for 10 µs, and its kernel can start 20 µs after that began.
    """
    events, now, free = [], 1000, 0

    def add(category, name, at, us, thread=1, **args):
        category, spelt = (OLD[category], str) if old else (category, int)
        own = {"ph": "X", "cat": category, "name": name, "ts": at, "dur": us, "args": args}
        events.append(own | {"pid": spelt(0), "tid": spelt(thread)})

    for step in range(1, 5):
        began = now
        add("user_annotation", "enumerate(DataLoader)#_Iter.__next__", now, data)
        now += data
        for name in ("aten::conv2d", "aten::relu", "ConvolutionBackward0"):
            add("cpu_op", name, now, 100, **{"Input Dims": [[32, 3, 8, 8]]})
            add("cpu_op", "aten::inner", now + 10, 80)
            add("cuda_runtime", "cudaLaunchKernel", now + 30, 10, correlation=now)
            add("kernel", f"{name}_kernel", free := max(free, now + 50), kernel, 7, correlation=now)
            now, free = now + 100, free + kernel
        if comm:
            add("cuda_runtime", "cudaLaunchKernel", now, 10, correlation=now)
            add("kernel", "ncclKernel_AllReduce", free, comm, 20, correlation=now)
            now, free = now + 10, free + comm
        add("cuda_runtime", "cudaDeviceSynchronize", now, max(free - now, 0))
        now = max(free, now)
        if marked:
            add("user_annotation", f"ProfilerStep#{step}", began, now - began)
    events += [{"ph": "X", "cat": "cpu_op", "name": "no time"}, {"ph": "i", "ts": 5}, 7]
    about = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": 2}}
    Path(path).write_text(json.dumps({"traceEvents": events[::-1], **about}))
    return path


def replayed(diagnosis):
    return [round(1000 * row["step_ms"]) for row in diagnosis.replays]


@pytest.mark.parametrize("old", [False, True])
def test_a_planted_trace_is_explained_exactly(old):
    found = ppa.trace(planted("t.json", comm=200, old=old), quiet=True).to_dict()
    assert found["gpu"] == approx(
        {"compute_ms": 3.6, "exposed_comm_ms": 0.8, "idle_ms": 1.35, "total_ms": 5.75}
        | {"hidden_comm_ms": 0, "exposed_copy_ms": 0}
    )
    assert (found["step_ms"], found["step_ms_without_input_wait"]) == approx((1.55, 1.15))
    idle = [found["traces"][0][f"idle_{it}_ms"] for it in ("data", "sync", "host", "queued")]
    assert idle == approx([1.2, 0.12, 0, 0.03])
    phases = [found["phases"][0][f"{it}_s"] for it in ("data", "forward", "backward", "comm")]
    assert phases == approx([400e-6, 650e-6, 300e-6, 200e-6])
    overheads = {row["kind"]: row["mean_us"] for row in found["overheads"]}
    assert overheads == approx({"before_launches": 30, "launch": 10, "after_launches": 60})
    assert found["commands"][1] == "ppa recommend --target 27827"  # 32 samples in 1.15 ms
    assert [it["rule"] for it in found["findings"] if it["status"] == "fired"] == ["input_bound"]
    assert rows("SELECT count(*) FROM trace_events WHERE kind = 'kernel'") == [(12,)]


@pytest.mark.parametrize(
    ("change", "truly"),
    [
        ({"kernel_speedup": 2}, {"kernel": 150}),
        ({"kernel_speedup": 10}, {"kernel": 30}),  # the host then sets the pace
        ({"kernel_speedup": 0.5}, {"kernel": 600}),
        ({"comm_speedup": 4}, {"comm": 50}),
    ],
)
def test_a_what_if_gives_the_time_of_a_trace_that_is_really_so(change, truly):
    asked = ppa.trace(planted("t.json", comm=200), **change, quiet=True)
    real_ms = ppa.trace(planted("u.json", **{"comm": 200} | truly), quiet=True).traces[0]["step_ms"]
    assert asked.replays[-1]["step_ms"] == approx(real_ms, rel=0.05)


def test_loaders_and_fusing_are_replayed():
    fuse = "aten::conv2d,aten::relu"
    assert replayed(ppa.trace(planted("t.json"), loader_rate=16_000, fuse=fuse)) == [
        1350,
        950,
        2000,
        1050,
        2000,
    ]
    assert replayed(ppa.trace("t.json", loader_rate=16_000, batch_size=8))[-1] == 950
    with pytest.raises(ppa.InputError, match='Did you mean "aten::relu"'):
        ppa.trace("t.json", fuse="aten::relux")


def test_batches_divide_the_steps_where_the_profiler_marked_none():
    found = ppa.trace(planted("t.json", marked=False)).traces[0]
    assert (found["steps"], found["step_ms"]) == (3, approx(1.35))


def test_ranks_name_their_straggler_and_have_a_report(tmp_path):
    (tmp_path / "logs").mkdir()
    planted("logs/a.json", rank=1, kernel=500, comm=100)
    planted("logs/b.json", rank=0, comm=700)
    assert json.loads(ok("trace", "logs", "--json"))["straggler"] == 1
    assert "Rank 1 is the straggler" in " ".join(summarise_job(ppa.diagnose()).details)
    assert "Rank 1 keeps the others waiting" in fired(ppa.diagnose())["load_balancing"]
    assert "Host overheads in a step" in ppa.report().path.read_text()
    with pytest.raises(ppa.InputError, match="are not two ranks of one job"):
        ppa.trace("logs/a.json", "logs/a.json")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b'{"traceEvents": [{"ph": "X", "name": "at', "is cut off"),
        (b'{"traceEvents": [{}, {}', "is cut off"),
        (gzip.compress(b'{"traceEvents": []}' + bytes(range(256)))[:25], "is cut off"),
        (b'{"traceEvents": [{"ph": X, "name": "of something long"}]}', "is not valid JSON"),
        (b"PAR1\xff", "is not JSON"),
        (b'{"name": "a package", "traceEvents": 3}', "none of the PyTorch profiler's events"),
        (b'[{"ph": "X", "cat": "v8", "ts": 1, "dur": 2}]', "none of the PyTorch profiler's events"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_cause_and_nothing_is_saved(contents, message):
    Path("bad.json").write_bytes(contents)
    with pytest.raises(ppa.InputError, match=f"bad.json.* {message}"):
        ppa.trace(planted("good.json"), "bad.json", quiet=True)
    assert len(ppa.runs()) == 0


def test_events_without_durations_or_steps_are_read():
    event = {"ph": "X", "cat": "kernel", "name": "k", "pid": "GPU 0", "tid": "stream 7"}
    Path("t.json").write_text(json.dumps([event | {"ts": "10"}, event | {"ts": 20, "dur": 5}]))
    found = ppa.trace("t.json", quiet=True).to_dict()
    assert (found["gpu"]["compute_ms"], "step_ms" in found) == (0.005, False)
    assert "No step is marked" in summarise_job(ppa.diagnose()).headline


def test_a_trace_that_torch_takes_on_the_cpu_is_explained():
    schedule = torch.profiler.schedule(wait=0, warmup=2, active=5, repeat=1)
    with torch.profiler.profile(schedule=schedule, record_shapes=True) as profiler:
        train(8, load=lambda: time.sleep(0.03), step_s=0.01, each=lambda _: profiler.step())
    profiler.export_chrome_trace("t.json.gz")
    diagnosis = ppa.trace("t.json.gz")
    found, (phases,) = diagnosis.to_dict(), diagnosis.phases
    assert (found["gpu"], phases["steps"], rows("SELECT max(samples) FROM steps")) == (
        None,
        5,
        [(8,)],
    )
    assert phases["data_s"] >= 0.03
    assert all(phases[f"{it}_s"] for it in ("forward", "backward", "optimizer"))
    working_ms = found["step_ms"] - 1000 * phases["data_s"]
    assert found["step_ms_without_input_wait"] == approx(working_ms, rel=0.01)


def test_ppas_loader_shows_in_a_trace(pipeline, store):
    with torch.profiler.profile() as profiler:
        list(ppa.Loader(pipeline, store, batch_size=8))
    profiler.export_chrome_trace("t.json")
    assert ppa.trace("t.json").traces[0]["steps"] == 3


def test_the_h100s_time_is_the_published():
    gpu = ppa.trace(real("traces") / "qwen-h100-inference.json.gz").to_dict()["gpu"]
    found = [gpu[f"{it}_ms"] for it in ("compute", "idle", "total")]
    assert found == approx([31.9031, 2.9869, 34.8924], rel=0.001)


@pytest.mark.parametrize(
    ("workers", "published"), [(0, [98.589, 59.262, 177.592]), (4, [99.145, 1.186, 141.068])]
)
def test_the_resnets_steps_are_the_published(workers, published):
    diagnosis = ppa.trace(real("traces") / f"resnet50-v100-workers{workers}.json.gz")
    found = diagnosis.to_dict()
    ((kernel_s,),) = rows("SELECT sum(gpu_s) FROM kernels WHERE kind = 'kernel'")
    times = [1000 * kernel_s, 1000 * found["phases"][0]["data_s"], found["step_ms"]]
    assert times == approx(published, abs=0.01 * published[2])
    assert diagnosis.replays[0]["step_ms"] == approx(published[2], rel=0.01)
    if not workers:
        assert found["step_ms_without_input_wait"] == approx(126.5, rel=0.1)


@pytest.mark.parametrize("files", ["ddp-*", "job128-*", "qwen-*"])
def test_a_real_trace_replays_to_its_own_step_time(files):
    ppa.trace(*real("traces").glob(files))
    query = """SELECT replays.step_ms / traces.step_ms FROM replays JOIN traces USING (run_id, rank)
        WHERE scenario = 'unchanged'"""
    assert rows(query) == [(approx(1, abs=0.01),)] * len(list(real("traces").glob(files)))


def test_kernels_that_take_equally_long_are_listed_by_name(tmp_path):
    planted(tmp_path / "trace.json")
    names = [it["kernel"] for it in ppa.trace(tmp_path / "trace.json", quiet=True).kernels]
    assert names == ["ConvolutionBackward0_kernel", "aten::conv2d_kernel", "aten::relu_kernel"]
