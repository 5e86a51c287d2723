import functools
import gc
import io
import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

import ppa
import servers

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the internet

servers.isolate()

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
os.environ["PPA_PILLOW_SIMD"] = os.devnull  # so that no side folder is timed unasked

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).resolve().parent.parent

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

STAGES = [
    "decode_image",
    {"resize": {"size": 40}},
    {"normalize": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}},
    {"random_crop": {"size": 32}},
    "random_flip",
]
SPLITS = ["none", "packed", "decode_image", "resize", "normalize"]


def pixels(seed, height, width, channels=3):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def encoded(picture, kind="JPEG", **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_photos(folder, count=24, classes=("cat", "dog", "émeu")):
    for number in range(count):
        path = folder / classes[number % len(classes)] / f"{number:03d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(pixels(number, 48 + number % 7 * 5, 48 + number % 5 * 9)))
    return folder


def pipeline_on(folder, stages=STAGES):
    return ppa.Pipeline(name="small", source={"path": folder, "labels": "folders"}, stages=stages)


def epoch_of(loader, field="image"):
    return np.concatenate([batch[field].numpy() for batch in loader])


def only_batch(pipeline, store=None, **options):
    (batch,) = ppa.Loader(pipeline, store, shuffle=False, batch_size=1000, **options)
    return batch


def assert_identical(ours, theirs):
    """Items or batches: their classes, keys, dtypes, shapes, attributes and values."""
    if isinstance(theirs, Image.Image):
        assert ours.mode == theirs.mode
        ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert type(ours) is type(theirs) or isinstance(theirs, np.str_)
    if isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif hasattr(theirs, "as_subclass"):
        assert vars(ours) == vars(theirs)
        sys.modules["torch"].testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    else:
        assert ours == theirs


def same(first, second):
    """Batches, or lists of them."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and same(
            list(first.values()), [second[k] for k in first]
        )
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if hasattr(first, "dtype"):
        return first.dtype == second.dtype and np.array_equal(first, second)
    return first == second


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def with_small_tmpfs(folder, size, *command):
    """Run a command that finds only `size` of room in `folder`."""
    mount = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size={size} none "$0" && exec "$@"']
    if (
        not shutil.which("unshare")
        or subprocess.run([*mount, folder, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs a mount namespace")
    return subprocess.run([*mount, folder, *command], capture_output=True, text=True, timeout=300)


def run_ppa(*arguments, cwd=None, **options):
    command = [sys.executable, "-m", "ppa", *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, capture_output=True, timeout=300, **{"text": True, **options}
    )


def ok(*arguments, **options):
    done = run_ppa(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pytest_collection_finish():
    """Spare the collector, here and in every forked worker, the libraries' millions of objects."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PPA_DB", raising=False)
    monkeypatch.setattr("ppa.wording.audience.has_spec", False)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def pipeline(photos):
    return pipeline_on(photos)


@pytest.fixture(scope="session")
def store(pipeline, tmp_path_factory):
    return ppa.build(pipeline, tmp_path_factory.mktemp("store"), split="resize", shard_size="30kB")


@pytest.fixture(scope="session")
def _s3_servers():
    with servers.s3_server() as server, servers.proxy_to(server) as proxy:
        yield servers.s3_client(server), server, proxy


@pytest.fixture
def s3(_s3_servers, monkeypatch):
    """A new bucket, which ppa reaches through the proxy, and `client` directly."""
    client, server, proxy = _s3_servers
    client.create_bucket(Bucket=(bucket := uuid.uuid4().hex))
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy)
    monkeypatch.setattr("ppa.storage.client._FIRST_BACKOFF_S", 0.005)
    servers.behave(proxy)
    return SimpleNamespace(
        url=f"s3://{bucket}",
        bucket=bucket,
        client=client,
        server=server,
        behave=functools.partial(servers.behave, proxy),
        upload=lambda folder, name: servers.upload(client, folder, f"s3://{bucket}/{name}"),
        objects=functools.partial(servers.objects, client),
    )


def real(name):
    folder = Path(os.environ.get("PPA_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not folder.is_dir():
        pytest.skip(f"no real data in {folder}; set PPA_TEST_DATA to its parent")
    return folder


@pytest.fixture(scope="session")
def real_photos():
    return real("photos")
