"""`make benchmark`: compare dotseg with its peers on one machine."""

import logging
import os
import platform
import re
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import patches
from benchmarks.commands import time_commands
from benchmarks.nuclei import ENVIRONMENT_BY_PEER, NucleiComparison
from benchmarks.volumes import OrganDataset, VolumeComparison
from benchmarks.workspace import Workspace
from dotseg.core.files import write_text
from dotseg.launch.experiments.tables import ResultTable
from dotseg.launch.report.page import format_count

_SCANS_HELP = "train/ and test/, with images/ and labels/ as .nii.gz. All labels count as one organ."
_MONUSEG_HELP = "train/ and test/, with images/, labels/ and clicks_uniform/."
_ORGAN_MODEL_HELP = "A trained dotseg model for volume-prediction, instead of one with nnU-Net's training budget."
_OUT_HELP = "Stores the peers' environments and the trained models."


class Part(StrEnum):
    """The benchmarks, in the order in which they run."""

    commands = "commands"
    nuclei_prediction = "nuclei-prediction"
    nuclei_training = "nuclei-training"
    mask_rcnn = "mask-rcnn"
    instancing = "instancing"
    volume_training = "volume-training"
    volume_prediction = "volume-prediction"
    loaders = "loaders"  # last, since it imports torch into this process


def main(
    parts: Annotated[list[Part] | None, typer.Argument(help="The default is all of them.")] = None,
    monuseg: Annotated[Path | None, typer.Option(exists=True, help=_MONUSEG_HELP)] = None,
    pancreas: Annotated[Path | None, typer.Option(exists=True, help=f"CT: {_SCANS_HELP}")] = None,
    hippocampus: Annotated[Path | None, typer.Option(exists=True, help=f"MRI: {_SCANS_HELP}")] = None,
    out: Annotated[Path, typer.Option(help=_OUT_HELP)] = Path("runs/benchmark"),
    nuclei_minutes: Annotated[float, typer.Option(help="Each tool's training budget for nuclei.")] = 5,
    nnunet_minutes: Annotated[float, typer.Option(help="Each tool's training budget for an organ.")] = 30,
    nuclei_peer: Annotated[list[str] | None, typer.Option(help="StarDist or InstanSeg. The default is both.")] = None,
    organ_model: Annotated[Path | None, typer.Option(exists=True, help=_ORGAN_MODEL_HELP)] = None,
) -> None:
    """Compare time, peak memory and accuracy on the CPU, with every core. Run it on an idle Linux machine."""
    core_count = len(os.sched_getaffinity(0))
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "offline", "OMP_NUM_THREADS": str(core_count)}
    logging.getLogger("dotseg").setLevel(logging.WARNING)
    workspace = Workspace(out.resolve(), f"{_read_cpu_model()}, {format_count(core_count, 'thread')}")
    organ_options = ("pancreas", "CT", pancreas), ("hippocampus", "MRI", hippocampus)
    organs = [OrganDataset(name, modality, directory) for name, modality, directory in organ_options if directory]
    get_patch_directory = cache(patches.write_patches)

    @cache
    def get_nuclei_comparison(directory: Path) -> NucleiComparison:
        return NucleiComparison(workspace, directory, nuclei_minutes, nuclei_peer or list(ENVIRONMENT_BY_PEER))

    @cache
    def get_volume_comparison(organ: OrganDataset) -> VolumeComparison:
        return VolumeComparison(workspace, organ, nnunet_minutes)

    def run_part(part: Part) -> list[ResultTable]:
        match part:
            case Part.commands:
                return time_commands(workspace)
            case Part.nuclei_prediction if monuseg:
                return [get_nuclei_comparison(monuseg).compare_prediction()]
            case Part.nuclei_training if monuseg:
                return [get_nuclei_comparison(monuseg).compare_training()]
            case Part.mask_rcnn if monuseg:
                return patches.compare_mask_rcnn(workspace, get_patch_directory(workspace, monuseg))
            case Part.instancing if monuseg:
                return patches.time_instancing(workspace, get_patch_directory(workspace, monuseg))
            case Part.volume_training if organs:
                return [get_volume_comparison(organ).compare_training() for organ in organs]
            case Part.volume_prediction if organs:
                return [get_volume_comparison(organ).compare_prediction(organ_model) for organ in organs]
            case Part.loaders:
                from benchmarks.loaders import time_loaders

                return time_loaders(workspace)
        required_option = "--pancreas or --hippocampus" if "volume" in part else "--monuseg"
        typer.echo(f"Not measured: {part}, which needs {required_option}\n")
        return []

    sections = [f"Measured on {workspace.machine_description}.\n"]
    typer.echo(sections[0])
    selected_parts = [part for part in Part if not parts or part in parts]
    for part in selected_parts:
        for table in run_part(part):
            sections.append(table.to_markdown())
            typer.echo(sections[-1])
            write_text(workspace.directory / "benchmark.md", "\n".join(sections))


def _read_cpu_model() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


typer.run(main)
