"""What decides kernels' times on this machine's devices, and whether one is free to be timed."""

import contextlib
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil
import torch

from ppa import machine
from ppa.jobs.ranks.task import device_name, gpu_count

_CUDA_CONTEXT_BYTES = 2 * 2**30


def timing_setting(device: torch.device) -> dict[str, str]:
    """What must be the same for two timings to be kept together."""
    setting = {"device": device_name(device), "torch": str(torch.__version__)}
    if device.type == "cuda":
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        if hasattr(cudnn, "conv"):  # where the older flags raise once the newer have been set
            tf32 = [it.fp32_precision == "tf32" for it in (matmul, cudnn.conv)]
        else:
            tf32 = [matmul.allow_tf32, cudnn.allow_tf32]
        return setting | {
            "TF32 for products and convolutions": str(tf32),
            "cudnn.benchmark": str(cudnn.benchmark),
        }
    with contextlib.suppress(OSError):  # virtual machines give many generations one name
        about = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
        numbers = re.findall(r"^(?:cpu family|model|CPU part)\s*: (.*)", about, re.MULTILINE)
        setting["CPU model"] = "/".join(numbers)
    capability = torch.backends.cpu.get_cpu_capability()
    return setting | {"instruction set": capability, "threads": str(torch.get_num_threads())}


def find_device(name: str, is_gpu: bool) -> torch.device | None:
    """This machine's device of that name. Of several GPUs it is the current one, or the first."""
    devices = [] if is_gpu else [torch.device("cpu")]
    if is_gpu and (gpus := gpu_count()):
        devices = [torch.device("cuda", it) for it in (torch.cuda.current_device(), *range(gpus))]
    return next((it for it in devices if device_name(it) == name), None)


def setting_difference(wanted: Mapping[str, str], device: torch.device) -> str | None:
    """The first way in which the device's setting is not the wanted one, in words."""
    here = timing_setting(device)
    name = next((it for it in {**wanted, **here} if wanted.get(it) != here.get(it)), None)
    return name and f"{name} = {wanted.get(name)}, and here that is {here.get(name)}"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min(int(psutil.virtual_memory().available), machine.usable_ram_bytes())


def is_shared_gpu(device: torch.device) -> bool:
    """Whether another program holds memory on it, so that timing would disturb both."""
    if device.type != "cuda":
        return False
    try:
        free, total = torch.cuda.mem_get_info(device)
    except RuntimeError:  # it is full, or held exclusively
        return True
    return total - free - torch.cuda.memory_reserved(device) > _CUDA_CONTEXT_BYTES


def _waited_for_cores_s() -> float:
    waited_ns = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError, IndexError):
            waited_ns += int(path.read_text().split()[1])
    return waited_ns / 1e9


def watch_waiting_for_cores() -> Callable[[], float]:
    """Gives the share of the time from now that a thread waits for a core. 0 where unknown."""
    started, waited_s = time.monotonic(), _waited_for_cores_s()
    return lambda: (_waited_for_cores_s() - waited_s) / (time.monotonic() - started)
