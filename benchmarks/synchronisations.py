"""What would keep a GPU idle in each model's loss, counted on a CPU: operations, synchronisations and graph breaks.

python -m benchmarks.synchronisations [MODEL...]
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.models import intercept_training, write_data
from benchmarks.operations import count_operations

_DEFAULT_MODELS = ("tracer", "entropy", "dense", "volume-default", "mask-rcnn-r50")


def format_row(name: str, compute_losses: Callable[[], object], is_static: bool) -> str:
    """Return a Markdown row. Graph breaks are counted only for static shapes, which `torch.compile` needs."""
    counter = count_operations(compute_losses)
    graph_breaks = torch._dynamo.explain(compute_losses)().graph_break_count if is_static else "not static"
    return f"| {name} | {counter.operation_count:,} | {counter.synchronisation_count} | {graph_breaks} |"


def main(model_names: list[str]) -> None:
    """Print a table of the forward pass on each model's first training batch."""
    print("| loss | operations | synchronisations | graph breaks |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_directory = Path(temporary_directory)
        write_data(data_directory)
        for name in model_names:
            module, datamodule = intercept_training(name, data_directory, {})
            (host_batch,) = datamodule.samples.make_batches(1, datamodule.batch_size)
            batch = module.transfer_batch_to_device(host_batch, module.device, 0)
            with torch.no_grad():
                print(format_row(name, partial(module.compute_losses, batch), module.supports_cuda_graphs), flush=True)
                if name.startswith("mask-rcnn"):
                    print(format_row(f"{name}, MMDetection's", partial(module.model, **batch, mode="loss"), False))


if __name__ == "__main__":
    main(sys.argv[1:] or list(_DEFAULT_MODELS))
