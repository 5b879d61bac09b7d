"""The GPUs that PyTorch can use, and a diagnosis for one that it cannot."""

import re
import shutil
import subprocess
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import torch

from dotseg.core.hardware import are_gpus_hidden


class _CudaBuild(NamedTuple):
    name: str
    min_driver: int  # major version
    capabilities: range  # compute capabilities times ten


class _GpuDescription(NamedTuple):
    name: str
    driver: int  # major version
    capability: int  # times ten; 0 if unknown


_CUDA_BUILDS = (_CudaBuild("cu130", 580, range(75, 1000)), _CudaBuild("cu126", 525, range(50, 100)))
_ARCHITECTURE_PATTERN = re.compile(r"(sm|compute)_(\d+)([af]?)")
_CPU_FALLBACK_HINT = "To use the CPU instead, put CUDA_VISIBLE_DEVICES= before the command"


def get_gpu_count() -> int:
    """Return the number of GPUs that PyTorch sees."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@cache
def get_gpu_error_message() -> str | None:
    """Explain why PyTorch cannot use this machine's GPU and how to fix it. Returns None if it can, or there is none."""
    if torch.cuda.is_available() and _has_kernels_for_gpu():
        return None
    installed_build = "cu" + torch.version.cuda.replace(".", "") if torch.version.cuda else "cpu"
    pytorch = f"PyTorch {torch.__version__.partition('+')[0]}+{installed_build}"
    if gpu := _query_first_gpu():
        problem = f"this machine has a {gpu.name} with driver {gpu.driver}, which {pytorch} cannot use"
        return f"{problem}{_suggest_fix(gpu, installed_build)}. {_CPU_FALLBACK_HINT}"
    if torch.cuda.is_available():  # in a container without nvidia-smi
        problem = f"{pytorch} has no kernels for the {torch.cuda.get_device_name()}"
        return f"{problem}; install a build that supports it. {_CPU_FALLBACK_HINT}"
    return None


def _suggest_fix(gpu: _GpuDescription, installed_build: str) -> str:
    supporting_builds = [build for build in _CUDA_BUILDS if gpu.capability in build.capabilities]
    usable_builds = [build.name for build in supporting_builds if gpu.driver >= build.min_driver]
    if not supporting_builds:
        return "; update the driver"
    if not usable_builds:
        required = supporting_builds[-1]
        return f"; update the driver to {required.min_driver} or later, and run `make setup TORCH={required.name}`"
    if installed_build in usable_builds:
        return ", though it is the right build; check that this job was given the GPU"
    build = usable_builds[0]
    pins = " ".join(f"{name}=={version(name).partition('+')[0]}+{build}" for name in ("torch", "torchvision"))
    pip_command = f"pip install {pins} --index-url https://download.pytorch.org/whl/{build}"
    return f". Run `make setup TORCH={build}`, or `{pip_command}`"


def _has_kernels_for_gpu() -> bool:
    """PyTorch also lists a GPU that is too old or too new for its build, and then fails at the first kernel."""
    targets = list(filter(None, map(_ARCHITECTURE_PATTERN.fullmatch, torch.cuda.get_arch_list())))
    if not targets:  # a ROCm build
        return True
    major, minor = torch.cuda.get_device_capability()
    capability = 10 * major + minor
    for target in targets:
        kind, target_capability, suffix = target[1], int(target[2]), target[3]
        # Plain PTX runs on any later GPU, a binary within its major version, and an "a" target on one GPU only.
        is_portable = kind == "compute" and not suffix
        is_same_family = target_capability // 10 == major and suffix != "a"
        if target_capability == capability or (target_capability < capability and (is_portable or is_same_family)):
            return True
    return False


def _query_first_gpu() -> _GpuDescription | None:
    if are_gpus_hidden() or not shutil.which("nvidia-smi"):
        return None
    identity = _query_nvidia_smi("name,driver_version")
    if not identity:
        return None
    name, _, driver = identity.rpartition(", ")
    capability = _query_nvidia_smi("compute_cap").replace(".", "")  # drivers before 510 lack this field
    return _GpuDescription(name, int(driver.partition(".")[0]), int(capability) if capability.isdecimal() else 0)


def _query_nvidia_smi(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if process.returncode else process.stdout.partition("\n")[0]
