"""Timing each command and Python call that does not train, as a whole process, on small and large generated inputs."""

import shutil
import sys
from pathlib import Path

from benchmarks.ct import train_on_ct, write_ct
from benchmarks.measure import DOTSEG, Measurement, measure_command
from benchmarks.workspace import Workspace
from dotseg.datamodules.nuclei.synthetic import write_tissue
from dotseg.launch.experiments.tables import ResultTable

_PYTHON_SCRIPT = "import sys, dotseg; dotseg.load(sys.argv[1]).predict(sys.argv[2])"
Command = tuple[object, ...]


def time_commands(workspace: Workspace) -> list[ResultTable]:
    """Time each command: the median of three runs on the small inputs, and one run on the large ones."""
    small_directory = workspace.create_empty_directory("small")
    large_directory = workspace.create_empty_directory("large")
    write_tissue(small_directory / "tissue", 1, (256, 256), seed=0)
    write_tissue(large_directory / "tissue", 8, (2000, 2000), seed=0)
    write_ct(large_directory / "ct", slice_count=400)
    organ_model = workspace.create_empty_directory("organ") / "run"
    train_on_ct(organ_model, *write_ct(small_directory / "ct", slice_count=40))

    large_commands = build_commands(large_directory, organ_model)
    rows = []
    for name, command in build_commands(small_directory, organ_model).items():
        median = sorted(measure_from_scratch(command) for _ in range(3))[1]
        has_input = command != large_commands[name]
        large_cell = str(measure_from_scratch(large_commands[name])) if has_input else ""
        rows.append([name, str(median), large_cell])
    header = ["command", "one image of 256x256, or a CT of 512x512x40", "eight of 2000x2000, or a CT of 512x512x400"]
    return [ResultTable("commands", "Every command", header, rows)]


def build_commands(data_directory: Path, organ_model: Path) -> dict[str, Command]:
    """Return the commands by title, each after those that write its inputs."""
    images, clicks, nuclei = (data_directory / "tissue" / name for name in ("images", "clicks", "labels"))
    scans, organs, grids, markups = (data_directory / "ct" / name for name in ("images", "labels", "grids", "markups"))
    predicted_nuclei = data_directory / "predicted_nuclei"
    predicted_organs = data_directory / "predicted_organs"
    arguments: dict[str, Command] = {
        "--help": (),
        "export": (organ_model, "--out", organ_model.with_name("organ.dotseg")),
        "nuclei check": (images, clicks, "--out", data_directory / "checked"),
        "nuclei predict": ("starter", images, "--out", predicted_nuclei),
        "nuclei evaluate": (nuclei, predicted_nuclei),
        "volume grid": (scans, "--stride", 15, "--every", 3, "--from-masks", organs, "--out", grids),
        "volume to-slicer": (grids, "--out", markups),
        "volume from-slicer": (markups, grids),
        "volume estimate": (grids,),
        "volume fill": (scans, grids, "--out", data_directory / "filled_organs"),
        "volume predict": (organ_model, scans, "--out", predicted_organs),
        "volume evaluate": (organs, predicted_organs),
    }
    commands: dict[str, Command] = {f"`{name}`": (*DOTSEG, *name.split(), *rest) for name, rest in arguments.items()}
    python = sys.executable, "-c", _PYTHON_SCRIPT
    commands["Python: `load` and `predict`, on one of the images"] = (*python, "starter", min(images.iterdir()))
    commands["Python: the same, on the CT"] = (*python, organ_model, min(scans.iterdir()))
    return commands


def measure_from_scratch(command: Command) -> Measurement:
    """Delete the command's `--out`, so that no input is skipped as finished, and measure the command."""
    if "--out" in command:
        output_path = Path(str(command[command.index("--out") + 1]))
        if output_path.is_dir():
            shutil.rmtree(output_path)
        output_path.unlink(missing_ok=True)
    return measure_command(*command)
