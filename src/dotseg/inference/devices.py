"""Choosing devices. Without a GPU driver this does not import torch, which takes longer than a small prediction."""

import os
import shutil
import sys
from pathlib import Path

from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware, are_gpus_hidden

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # of NVIDIA, WSL and AMD
_MAX_LOADER_WORKERS = 15  # per GPU


def get_device_type(hardware: Hardware) -> str:
    """Return "cuda" or "cpu".

    Raises:
        DotsegError: If the machine has a GPU that PyTorch cannot use, or `accelerator` is cuda and there is none.
    """
    if hardware.accelerator == "cpu":
        return "cpu"
    if _is_gpu_possible():
        from dotseg.inference.gpus import get_gpu_count, get_gpu_error_message

        if error_message := get_gpu_error_message():
            raise DotsegError(error_message)
        if get_gpu_count():
            return "cuda"
    if hardware.accelerator == "cuda":
        raise DotsegError("hardware.accelerator is cuda, but PyTorch sees no GPU")
    return "cpu"


def get_device_count(hardware: Hardware) -> int:
    """Return the number of GPUs, or of CPU processes, to use.

    Raises:
        DotsegError: If `hardware.devices` exceeds the number of GPUs.
    """
    if get_device_type(hardware) == "cpu":
        return hardware.devices or 1
    from dotseg.inference.gpus import get_gpu_count

    gpu_count = get_gpu_count()
    if hardware.devices and hardware.devices > gpu_count:
        raise DotsegError(f"hardware.devices is {hardware.devices}, but PyTorch sees {gpu_count} GPUs")
    return hardware.devices or gpu_count


def describe_devices(hardware: Hardware, rank_count: int = 1) -> str:
    """Describe the devices for a log message, such as `2 x NVIDIA A100` or `the CPU (8 threads)`."""
    if get_device_type(hardware) == "cuda":
        import torch

        return f"{rank_count} x {torch.cuda.get_device_name()}"
    if rank_count > 1:
        return f"the CPU ({rank_count} processes)"
    thread_count = get_thread_count()
    return "the CPU (1 thread)" if thread_count == 1 else f"the CPU ({thread_count} threads)"


def get_thread_count() -> int:
    """Return the number of compute threads: torch's if it is imported, else OMP_NUM_THREADS, else the core count."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return int(requested) if requested.isdecimal() and int(requested) else _get_core_count()


def get_loader_worker_count(gpu_count: int) -> int:
    """Return the number of DataLoader workers per GPU. OMP_NUM_THREADS does not limit it."""
    spare_core_count = _get_core_count() // gpu_count - 1
    return max(min(spare_core_count, _MAX_LOADER_WORKERS), 1)


def _is_gpu_possible() -> bool:
    if "torch" in sys.modules:  # querying it is then cheap
        return True
    has_driver = shutil.which("nvidia-smi") or any(Path(path).exists() for path in _DRIVER_FILES)
    return bool(has_driver) and not are_gpus_hidden()


def _get_core_count() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
