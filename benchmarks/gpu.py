"""Speed on one GPU, on generated data: training every model through its real loader, and predicting a slide.

python -m benchmarks.gpu [MODEL...]

Each model trains twice: with CUDA graphs and Mask R-CNN's batched loss turned on, and as a baseline without them.
Mask R-CNN's step is also compared with stock MMDetection's.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import slide
from benchmarks.measure import DOTSEG, measure_command
from benchmarks.models import MODELS, write_data
from dotseg.core.file_names import WEIGHTS_FILE
from dotseg.datamodules.nuclei.synthetic import write_tissue
from dotseg.launch.runs.stage import Stage

_BASELINE_SETTINGS = {"hardware": {"cuda_graphs": False}, "mask_rcnn": {"overrides": {"dotseg.batched_loss": False}}}
_OPTIMISED_SETTINGS = {"hardware": {"cuda_graphs": True}, "mask_rcnn": {"overrides": {"dotseg.batched_loss": True}}}
_STEP_COUNTS = {"tracer": 400, "entropy": 150, "dense": 150, "volume-default": 100, "volume-paper": 100}
_MASK_RCNN_STEP_COUNT = 30
_SLIDE_PX = 20_480
_UM_PER_PX = 0.25


class Throughput(NamedTuple):
    """The speed of one training run, after its first ten steps."""

    steps_per_second: float
    busy_percent: float
    peak_memory_gb: float


class UtilisationMonitor(threading.Thread):
    """Samples nvidia-smi's percentage of time in which a kernel ran."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.samples: list[tuple[float, float]] = []
        gpu = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
        query = ["nvidia-smi", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
        self.process = subprocess.Popen(query, stdout=subprocess.PIPE, text=True)

    def run(self) -> None:
        """Append a (timestamp, percent) sample for each line, until the process ends."""
        for line in self.process.stdout or ():
            self.samples.append((time.time(), float(line)))

    def compute_mean(self, start_time: float, end_time: float) -> float:
        """Average the samples between two `time.time` timestamps."""
        return float(np.mean([percent for timestamp, percent in self.samples if start_time <= timestamp <= end_time]))


def measure_throughput(
    model_name: str, settings: dict[str, Any], data_directory: Path, monitor: UtilisationMonitor
) -> Throughput:
    """Train one of `MODELS` briefly, with `settings` merged into its config."""
    torch.cuda.reset_peak_memory_stats()
    step_count = _STEP_COUNTS.get(model_name, _MASK_RCNN_STEP_COUNT)
    run_directory = Path(tempfile.mkdtemp(dir=data_directory))
    stage_directory = MODELS[model_name](data_directory, run_directory, step_count, settings)
    result = Stage(stage_directory).record["result"]
    end_time = (stage_directory / WEIGHTS_FILE).stat().st_mtime
    busy_percent = monitor.compute_mean(end_time - result["timed_seconds"], end_time)
    return Throughput(result["steps_per_second"], busy_percent, result["peak_gpu_gb"])


def compare_with_stock(data_directory: Path) -> str:
    """Time a Mask R-CNN step of stock MMDetection and of dotseg, on the same briefly trained weights."""
    patch_directory = data_directory / "patches"
    write_tissue(patch_directory, 8, (256, 256), seed=1)
    model_directory = MODELS["mask-rcnn-r50"](data_directory, data_directory / "stock", _MASK_RCNN_STEP_COUNT, {})
    seconds = {}
    for name in ("stock", "dotseg"):
        arguments = name, model_directory, patch_directory, data_directory
        measure_command(sys.executable, "-m", "benchmarks.peers.run_mask_rcnn", *arguments)
        seconds[name] = json.loads((data_directory / "result.json").read_bytes())["step"]
    return (
        f"A Mask R-CNN step: {seconds['dotseg']:.3f} s, {seconds['stock'] / seconds['dotseg']:.1f}x stock MMDetection"
    )


def time_slide(data_directory: Path, side_px: int) -> str:
    """Time the whole `predict` command on a generated slide."""
    slide_path = data_directory / "slide.tif"
    slide.write_slide(slide_path, side_px)
    options = "--um-per-px", _UM_PER_PX, "--out", data_directory / "results"
    measurement = measure_command(*DOTSEG, "nuclei", "predict", "starter", slide_path, *options)
    tissue_mm2 = slide.TISSUE_FRACTION * (side_px * _UM_PER_PX / 1000) ** 2
    return f"A slide with {tissue_mm2:.1f} mm² of tissue: {measurement.seconds / tissue_mm2:.2f} s per mm²"


def main(model_names: list[str]) -> None:
    """Print a Markdown table with a row for each model, and then the other figures."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} CPU cores, torch {torch.__version__}\n")
    print("| model | steps/s | GPU busy | peak GB | baseline: steps/s | GPU busy | speed-up |")
    print("|---" * 7 + "|")
    monitor = UtilisationMonitor()
    monitor.start()
    with tempfile.TemporaryDirectory() as temporary_directory, monitor.process:
        data_directory = Path(temporary_directory)
        try:
            write_data(data_directory)
            for name in model_names:
                baseline = measure_throughput(name, _BASELINE_SETTINGS, data_directory, monitor)
                optimised = measure_throughput(name, _OPTIMISED_SETTINGS, data_directory, monitor)
                cells = [
                    name,
                    f"{optimised.steps_per_second:.1f}",
                    f"{optimised.busy_percent:.0f}%",
                    f"{optimised.peak_memory_gb:.1f}",
                    f"{baseline.steps_per_second:.1f}",
                    f"{baseline.busy_percent:.0f}%",
                    f"{optimised.steps_per_second / baseline.steps_per_second:.1f}x",
                ]
                print(f"| {' | '.join(cells)} |", flush=True)
        finally:
            monitor.process.terminate()
        print(f"\n{time_slide(data_directory, _SLIDE_PX)}", flush=True)
        if "mask-rcnn-r50" in model_names:
            print(compare_with_stock(data_directory))


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))
