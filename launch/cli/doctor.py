"""`dotseg doctor`: versions, devices, and a smoke test of the operations that training needs."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.metadata import version

from dotseg import __version__
from dotseg.launch.report.provenance import RECORDED_LIBRARIES

_REQUIRED_MODULES = {
    "OpenCV": "cv2",
    "OpenSlide": "openslide",
    "SimpleITK": "SimpleITK",
    "MMDetection": "dotseg.mmdet_configs.adapter",
}


def run_diagnostics() -> Iterator[tuple[bool, str]]:
    """Yield whether each check passed, with its line of output. A failed check does not stop the later ones."""
    yield True, f"dotseg {__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield _run_check("libraries", lambda: ", ".join(f"{name} {version(name)}" for name in RECORDED_LIBRARIES))
    for name, module in _REQUIRED_MODULES.items():
        yield _run_check(name, partial(_check_import, module))
    has_torch, line = _run_check("PyTorch", partial(_check_import, "torch"))
    yield has_torch, line
    if has_torch:
        import torch

        from dotseg.inference.gpus import get_gpu_error_message

        if gpu_error := get_gpu_error_message():
            yield False, f"GPU: FAILED: {gpu_error}"
        for device in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
            yield _run_check(device, partial(_check_training_operations, device))


def _run_check(name: str, check: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, f"{name}: {check()}"
    except Exception as error:  # any exception is a diagnostic result
        return False, f"{name}: FAILED with {type(error).__name__}: {' '.join(str(error).split())}"


def _check_import(module: str) -> str:
    import_module(module)
    return "loads"


def _check_training_operations(device: str) -> str:
    """Run each kind of operation forwards and backwards at the training precision, and describe the device."""
    import torch
    from torchvision import ops

    from dotseg.lightning_modules.precision import has_fast_bfloat16

    device_type = device.partition(":")[0]
    uses_bfloat16 = has_fast_bfloat16(device_type)
    with torch.device(device):
        features = torch.rand(1, 4, 8, 8, requires_grad=True)
        boxes = torch.tensor([[0.0, 0, 5, 5], [0, 0, 5, 6]])
        with torch.autocast(device_type, torch.bfloat16, enabled=uses_bfloat16):
            outputs = [torch.nn.Conv2d(4, 4, 3)(features), torch.nn.Conv3d(1, 4, 3)(features[None])]
        outputs.append(ops.roi_align(features, [boxes], 3))
        outputs.append(torch.nn.functional.grid_sample(features, torch.rand(1, 2, 2, 2), align_corners=False))
        (gradient,) = torch.autograd.grad([output.float().sum() for output in outputs], features)
        if not gradient.isfinite().all() or len(ops.nms(boxes, torch.rand(2), 0.5)) != 1:
            raise ArithmeticError("an operation gave a wrong result")
    description = f"{torch.get_num_threads()} threads"
    if device_type == "cuda":
        free_gb = torch.cuda.mem_get_info(device)[0] / 1e9
        description = f"{torch.cuda.get_device_name(device)}, {free_gb:.0f} GB free"
    precision = "bfloat16" if uses_bfloat16 else "float32"
    return f"{description}; convolutions, sampling, RoIAlign and NMS work; networks run in {precision}"
