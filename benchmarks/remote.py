"""Loading, advice and building over S3, through a proxy that limits bandwidth and adds latency.

The limits are the proxy's alone. It and the server, MinIO, get the last core, and ppa the others.
"""

import argparse
import contextlib
import functools
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import botocore.exceptions
import numpy as np
from common import PIPELINES, ROOT, arguments, interleave, log, paired, save, spread

import ppa
from ppa.sources.dispatch import list_source

sys.path.append(str(ROOT / "tests"))
import servers

LINKS_MB, DELAY_S = (30, 80), 0.03
COPIES = {"none": 2, "packed": 2, "decode_image": 1, "resize": 1, "normalize": 1}
"""Of the photographs, so that an epoch of each split takes several seconds."""
BUCKET = "s3://bench"
MINIO = {
    "MINIO_ROOT_USER": servers.DUMMIES["AWS_ACCESS_KEY_ID"],
    "MINIO_ROOT_PASSWORD": servers.SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def minio(program: str, folder: Path) -> Iterator[str]:
    """moto reads a whole object for each range of it, and SeaweedFS 8 MB."""
    address, environment = f"127.0.0.1:{free_port()}", os.environ | MINIO
    command = [program, "server", "--address", address, "--certs-dir", folder, folder / "objects"]
    with subprocess.Popen([*command, "--quiet"], env=environment) as server:
        try:
            client = servers.s3_client(url := f"http://{address}")
            while server.poll() is None:
                with contextlib.suppress(botocore.exceptions.EndpointConnectionError):
                    client.create_bucket(Bucket=BUCKET.removeprefix("s3://"))
                    break
            yield url
        finally:
            server.kill()


def pipeline_for(split: str) -> ppa.Pipeline:
    return ppa.load(PIPELINES["images"], f"{BUCKET}/photos/c[0-{COPIES[split] - 1}]/**")


def over_a_link(mb: int, proxy: str, rounds: int, db: Path) -> dict[str, Any]:
    servers.behave(proxy, delay_s=DELAY_S, bytes_per_s=mb * 1e6)
    run = ppa.profile(pipeline_for("none"), scratch=f"{BUCKET}/scratch", db=db, quiet=True)
    advice = ppa.recommend(run)
    advised = {c.strategy_id: c for c in advice.candidates if c.eligible and c.codec == "none"}
    advised[advice.best.strategy_id] = advice.best
    strategies = {name: candidate.strategy for name, candidate in advised.items()}
    for split, shuffle in itertools.product(("packed", "resize"), ("full", "block")):
        strategy = ppa.Strategy.at(
            split, shuffle=shuffle, workers=advice.setting.cpus, executor="threads"
        )
        strategies.setdefault(strategy.strategy_id, strategy)

    servers.behave(proxy)
    loaders, sizes = {}, {}
    for name, strategy in strategies.items():
        pipeline, out = pipeline_for(strategy.split), f"{BUCKET}/{strategy.split}-{strategy.codec}"
        store = ppa.build(pipeline, out, strategy=strategy, db=db.with_name("none"), quiet=True)
        loaders[name] = ppa.Loader(pipeline, store, batch_size=64)
        stored = sum(it.extents[:, 2].sum() for it in store.index.fields.values())
        sizes[name] = float(
            stored / len(store) or list_source(pipeline).spans[0].statuses[:, 0].mean()
        )
    link, cpu_us = ({name: [] for name in loaders} for _ in range(2))

    def epoch(name: str, _: int) -> float:
        """A whole one, with its start and its end."""
        servers.behave(proxy, delay_s=DELAY_S, bytes_per_s=mb * 1e6)
        started, cpu_started = time.perf_counter(), time.process_time()
        samples = sum(len(batch["image"]) for batch in loaders[name])
        seconds = time.perf_counter() - started
        cpu_us[name].append(1e6 * (time.process_time() - cpu_started) / samples)
        link[name].append(samples * sizes[name] / seconds / (mb * 1e6))
        return samples / seconds

    best = advice.best.strategy_id
    contenders = {name: functools.partial(epoch, name) for name in loaders}
    rates = interleave(contenders | {"control": contenders[best]}, range(rounds))
    medians = {name: statistics.median(rates[name]) for name in loaders}
    errors = {name: it.samples_per_s / medians[name] - 1 for name, it in advised.items()}
    log(f"{mb} MB/s: {best}; {errors}; { {k: np.median(v) for k, v in link.items()} }")
    return {
        "link_mb_per_s": mb,
        "probed": run.disks[0],
        "profile_s": run.about.elapsed_s,
        "pick": best,
        "pick_to_fastest": paired(rates[best], rates[max(medians, key=medians.get)]),
        "control": paired(rates["control"], rates[best]),
        "strategies": {
            name: {
                "samples_per_s": spread(rates[name]),
                "share_of_link": spread(link[name]),
                "cpu_us": statistics.median(cpu_us[name]),
                "bytes_per_sample": sizes[name],
                "advised": advised[name].samples_per_s if name in advised else None,
                "basis": advised[name].basis if name in advised else None,
                "error": errors.get(name),
            }
            for name in loaders
        },
    }


def building(proxy: str, rounds: int, db: Path) -> dict[str, Any]:
    """From S3 to S3, with latency but no limit on bandwidth. Ray's time includes starting it."""
    servers.behave(proxy, delay_s=DELAY_S)
    pipeline, cpu_us = pipeline_for("none"), []
    options = {"split": "resize", "shard_size": "64MB", "overwrite": True, "db": db, "quiet": True}

    def build(ray: str | None, _: int) -> float:
        cpu_started = time.process_time()
        store = ppa.build(pipeline, f"{BUCKET}/built", ray=ray, **options)
        cpu_us.extend([1e6 * (time.process_time() - cpu_started) / len(store)] * (ray is None))
        return len(store) / store.outcome.build_s

    ways = {"alone": None, "ray": "local", "control": None}
    rates = interleave({k: functools.partial(build, ray) for k, ray in ways.items()}, range(rounds))
    return {
        "samples_per_s": spread(rates["alone"]),
        "cpu_us": statistics.median(cpu_us),
        "ray_to_alone": paired(rates["ray"], rates["alone"]),
        "control": paired(rates["control"], rates["alone"]),
    }


def measure(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    *own, last = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [last])
    with minio(args.minio, folder) as server, servers.proxy_to(server) as proxy:
        os.sched_setaffinity(0, own)
        os.environ["AWS_ENDPOINT_URL"] = proxy
        for copy in range(max(COPIES.values())):
            servers.upload(servers.s3_client(server), args.data, f"{BUCKET}/photos/c{copy}")
        return {
            "delay_s": DELAY_S,
            "links": [over_a_link(mb, proxy, args.rounds, folder / f"{mb}.db") for mb in LINKS_MB],
            "building": building(proxy, args.rounds, folder / "none"),
        }


def main() -> None:
    parser = arguments(__doc__, "remote")
    parser.add_argument("--minio", default="minio", help="the server's program")
    args = parser.parse_args()
    servers.isolate()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        save(args.out, measure(args, Path(folder).absolute()))


if __name__ == "__main__":
    main()
