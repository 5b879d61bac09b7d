"""Generate inputs/ and the two archives of the golden tests by running cases.yaml with releases 0.1 and 0.2.

    git worktree add ../release-0.1 fdac0fe
    git worktree add ../release-0.2 a548861
    .venv/bin/python tests/golden/generate.py ../release-0.1 ../release-0.2

stored.tar.xz contains the grids, runs, model files and results directories that the releases write. expected.tar.xz
contains the outputs of release 0.2 on them. The working tree's dotseg is never imported.

Use this script to add a case, never to make a failing test pass. Existing inputs and archive members are kept, since
training does not repeat exactly on another CPU. Delete inputs/ and both archives to generate everything again.
"""

import argparse
import csv
import hashlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
import tifffile
import yaml
from PIL import Image

GOLDEN_DIRECTORY = Path(__file__).resolve().parent
CASES = yaml.safe_load((GOLDEN_DIRECTORY / "cases.yaml").read_text())
ARCHIVES = {"stored.tar.xz": ("configs", "grids", "runs", "models", "results"), "expected.tar.xz": ("expected",)}
# A file is omitted if its path, or that of a parent directory, matches one of these.
EXCLUDED_PATTERNS = (
    *("runs/*/report.html", "runs/*/*/wandb", "runs/*/*/figures", "runs/*/*/overlays", "runs/*/*/curves.json"),
    *("runs/*/labeller/*.safetensors", "runs/*/maps/*.tif", "runs/format2-fine-tuned/*/*.safetensors"),
    *("runs/format2-fine-tuned/*/*.onnx", "runs/*-mask-rcnn/detector/tracer.safetensors"),
    *("expected/*/*/report.html", "expected/*/*/overlays", "expected/*/*/.*"),
    *("expected/*/*/*.geojson", "expected/*/*/sources.csv"),
)
# A model file repeats its run's weights and ONNX graphs byte for byte, so they are archived in the model file only.
EXPORTED_STAGES = {
    "models/dense.dotseg": "runs/format2-dense/detector",
    "models/volume.dotseg": "runs/format2-volume/model",
}
WEIGHT_SUFFIXES = (".safetensors", ".onnx")
COMMON_CONFIG = {"hardware": {"accelerator": "cpu"}, "tracking": {"mode": "disabled"}}


def write_inputs(directory, checkout):
    """Write synthetic images, clicks, scans and masks into `directory`, with the generators of `checkout`."""
    sys.path.insert(0, str(checkout / "src"))
    from dotseg.datamodules.nuclei.synthetic import generate_tissue
    from dotseg.datamodules.volumes.synthetic import generate_scan

    for name in ("images", "clicks", "test_images", "scans", "masks", "test_scans"):
        (directory / name).mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index in range(6):
        image, labels = generate_tissue((96, 112), rng)
        Image.fromarray(image).save(directory / f"images/image{index}.png")
        rows = [("x", "y", "class")]
        for label in range(1, labels.max() + 1):
            y, x = np.nonzero(labels == label)
            rows.append((round(x.mean()), round(y.mean()), "large" if len(x) > 210 else "small"))
        with (directory / f"clicks/image{index}.csv").open("w") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    Image.fromarray(generate_tissue((110, 140), rng)[0]).save(directory / "test_images/brightfield.png")
    resolution = {"resolution": (1e4 / 0.4, 1e4 / 0.4), "resolutionunit": "centimeter"}  # 0.4 µm per pixel
    tifffile.imwrite(directory / "test_images/calibrated.tif", generate_tissue((101, 93), rng)[0], **resolution)
    inverted = 255 - generate_tissue((90, 100), rng)[0][..., 0].astype(np.uint16)
    tifffile.imwrite(directory / "test_images/fluorescence.tif", 12 * inverted + 100, compression="zlib")

    def write_scan(name, voxels, orientation=((0, 1), (1, 1), (2, 1))):
        scan = nibabel.Nifti1Image(voxels, np.diag([2.0, 2.0, 3.0, 1.0])).as_reoriented(np.array(orientation))
        nibabel.save(scan, directory / f"{name}.nii.gz")

    for index in range(8):
        for name, voxels in zip(("scans", "masks"), generate_scan((32, 28, 12), rng), strict=True):
            write_scan(f"{name}/scan{index}", voxels)
    write_scan("test_scans/axial", generate_scan((32, 28, 12), rng)[0])
    write_scan("test_scans/reoriented", generate_scan((35, 29, 13), rng)[0], ((2, -1), (0, 1), (1, -1)))
    write_scan("test_scans/truncated", generate_scan((32, 28, 12), rng)[0][:, :, :7])


def run_release(checkout, command, precision="float32"):
    """Run `dotseg <command>` from `checkout` in the current directory."""
    print(f"{checkout.name}: dotseg {command}", flush=True)
    source_directory = checkout if (checkout / "dotseg.py").exists() else checkout / "src"
    environment = {"PYTHONPATH": str(source_directory), "DOTSEG_PRECISION": precision, "OMP_NUM_THREADS": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
    arguments = [sys.executable, "-m", "dotseg", *command.split()]
    subprocess.run(arguments, env=os.environ | environment, check=True)


def remove_absolute_paths(directory):
    """Make the paths in sources.csv relative, and update its rows and its SHA-256 digest in the .dotseg records."""
    if not (table := directory / "sources.csv").exists():
        return
    prefix, original = f"{Path.cwd()}/".encode(), table.read_bytes()
    table.write_bytes(original.replace(prefix, b""))
    digests = [hashlib.sha256(content).hexdigest().encode() for content in (original, table.read_bytes())]
    for record in directory.glob(".dotseg/*.json"):
        record.write_bytes(record.read_bytes().replace(prefix, b"").replace(*digests))


def run_cases(old_checkout, new_checkout):
    """Write every output of cases.yaml that the current directory lacks."""

    def write_output(command, output, checkout=None, precision="float32"):
        checkout = checkout or (old_checkout if "format1" in output else new_checkout)
        if not Path(output).exists():
            run_release(checkout, f"{command} --out {output}", precision)

    for name in ("configs", "models", "expected/estimates"):
        Path(name).mkdir(parents=True, exist_ok=True)
    for name, command in CASES["grids"].items():
        write_output(command, f"grids/{name}")
        remove_absolute_paths(Path(f"grids/{name}"))
        if "--from-masks" in command:
            write_output(f"volume estimate grids/{name}", f"expected/estimates/{name}.csv", new_checkout)
    for name, case in CASES["runs"].items():
        Path(f"configs/{name}.yaml").write_text(yaml.safe_dump(COMMON_CONFIG | case["config"]))
        write_output(f"{case['command']} --config configs/{name}.yaml", f"runs/{name}")
    for name, command in CASES["models"].items():
        write_output(command, f"models/{name}")
    for name, command in CASES["predictions"].items():
        write_output(command, f"expected/predictions/{name}", new_checkout, "" if name.endswith("-int8") else "float32")
    for name, case in CASES["results"].items():
        write_output(" ".join([case["command"], *case["inputs"][:2]]), f"results/{name}")
        remove_absolute_paths(Path(f"results/{name}"))
        if not Path(output := f"expected/results/{name}").exists():
            shutil.copytree(f"results/{name}", output)
            run_release(new_checkout, " ".join([case["command"], *case["inputs"][1:], "--out", output]))


def write_archive(path, directories):
    """Archive the files of `directories` without owners or timestamps."""
    files = sorted(file for directory in directories for file in Path(directory).rglob("*") if file.is_file())
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for file in files:
            if file.suffix in WEIGHT_SUFFIXES and any(map(file.is_relative_to, EXPORTED_STAGES.values())):
                continue
            if not any(part.match(pattern) for part in (file, *file.parents) for pattern in EXCLUDED_PATTERNS):
                member = tarfile.TarInfo(file.as_posix())
                member.size = file.stat().st_size
                archive.addfile(member, io.BytesIO(file.read_bytes()))


def extract_archives(directory):
    """Copy inputs/ into `directory`, extract both archives there, and restore the weights of EXPORTED_STAGES."""
    shutil.copytree(GOLDEN_DIRECTORY / "inputs", directory / "inputs")
    for name in ARCHIVES:
        if (GOLDEN_DIRECTORY / name).exists():
            shutil.unpack_archive(GOLDEN_DIRECTORY / name, directory, filter="data")
    for model_file, stage in EXPORTED_STAGES.items():
        if (directory / model_file).exists():
            with zipfile.ZipFile(directory / model_file) as archive:
                archive.extractall(directory / stage, [n for n in archive.namelist() if n.endswith(WEIGHT_SUFFIXES)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old_checkout", type=Path, help="a checkout of fdac0fe (release 0.1)")
    parser.add_argument("new_checkout", type=Path, help="a checkout of a548861 (release 0.2)")
    old_checkout, new_checkout = (path.resolve() for path in vars(parser.parse_args()).values())
    if not (GOLDEN_DIRECTORY / "inputs").exists():
        write_inputs(GOLDEN_DIRECTORY / "inputs", new_checkout)
    with TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        extract_archives(Path.cwd())
        run_cases(old_checkout, new_checkout)
        for name, directories in ARCHIVES.items():
            write_archive(GOLDEN_DIRECTORY / name, directories)


if __name__ == "__main__":
    main()
