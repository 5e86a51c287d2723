"""Devices whose kernels take a known time."""

import random

from ppa.jobs.forecast.kernels.device_profile import DeviceProfile, HostOverheads
from ppa.jobs.forecast.kernels.kernel_model import KernelModel
from ppa.jobs.forecast.kernels.roofline import Roofline
from ppa.jobs.forecast.operator_work import operator_work
from ppa.jobs.forecast.work import TensorSpec

FLOPS_PER_US, BYTES_PER_US, CALL_US = 1e7, 5e5, 30


def linear_us(rows, inner, columns):
    """A roofline, with the columns padded to tiles of 64."""
    flops = 2 * rows * inner * (columns + -columns % 64)
    moved = 4 * (rows * inner + inner * columns + rows * columns)
    return max(flops / FLOPS_PER_US, moved / BYTES_PER_US)


def linear_rows(count, seed=0, most=12):
    draws = random.Random(seed)
    shapes = [[int(2 ** draws.uniform(4, most)) for _ in range(3)] for _ in range(count)]
    return [((CALL_US + linear_us(*it)) / 1000, 1, *it) for it in shapes]


def matmul_work(rows, inner, columns, itemsize=4):
    shapes = (rows, inner), (inner, columns)
    return operator_work("mm", [TensorSpec(it, itemsize) for it in shapes])


def write_table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def constant_time_profile(kernel_us, host_us, is_gpu=True, name="steady"):
    """Every kernel takes the same time, and has just the element-wise roofline."""
    rates = dict.fromkeys(Roofline.model_fields, 1e30)
    roofline = Roofline(
        **rates | {"latency_us": kernel_us, "sharpness": 1, "lookup_us": 1e-30, "miss_us": 1e-30}
    )
    model = KernelModel(
        kind="elementwise",
        timings=1,
        error=0.1,
        call_us=0,
        drift_us=0,
        mean_factor=1,
        most_flops=1e30,
        most_bytes=1e30,
        variant=[],
        roofline=roofline,
        correction=None,
    )
    return DeviceProfile(
        name=name,
        is_gpu=is_gpu,
        threads=None,
        sources=["a test"],
        operators={},
        overheads=HostOverheads(host_us={"launch": host_us}),
        kinds={"elementwise": model},
    )
