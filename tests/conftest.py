"""Shared fixtures: generated data, tiny configs, and trained runs that are built once per session."""

import gc
import os
import sys
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
import yaml
from filelock import FileLock
from hypothesis import settings
from skimage.draw import ellipse

from dotseg.datamodules.nuclei.synthetic import generate_tissue, write_tissue
from dotseg.datamodules.volumes.synthetic import write_scans
from dotseg.launch.cli import main

# No test may use the network or the developer's accounts.
os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

QUICK_DIRECTORIES = {"benchmarks", "core", "datamodules", "lightning_modules", "postprocess"}
TINY_NUCLEI = {
    "hardware": {"accelerator": "cpu"},
    "tracking": {"mode": "disabled"},
    "tracer": {"steps": 12, "rounds": 2, "batch_size": 1},
    "dense": {"pretrained": False, "encoder_stages": 2, "width": 8, "crop_px": 64, "batch_size": 2, "steps": 12},
    "entropy": {"pretrained": False, "encoder_stages": 2, "crop_px": 64, "batch_size": 2, "steps": 12},
    "mask_rcnn": {
        "pretrained": False,
        "crop_px": 64,
        "batch_size": 2,
        "steps": 4,
        "overrides": {"model.test_cfg.rpn.max_per_img": 60},
    },
    "min_score": 0.0,
    "starter": False,
}
TINY_VOLUME = {
    "hardware": {"accelerator": "cpu"},
    "tracking": {"mode": "disabled"},
    "default": {"width": 4, "steps": 3},
    "paper": {"slab": [64, 64, 10], "width": 2, "steps": 3, "batch_size": 2},
}


def pytest_collection_modifyitems(items):
    """Run the quick tests last, so that the workers finish together."""
    items.sort(key=lambda item: not QUICK_DIRECTORIES.isdisjoint(item.nodeid.split("/")[1:2]))


def pytest_collection_finish():
    """Spare the garbage collector the imported libraries, which hold millions of objects."""
    gc.freeze()
    gc.set_threshold(50_000)


def run_command(*args):
    """Run a dotseg command in this process, and assert that it succeeds."""
    assert main([str(arg) for arg in args]) == 0


@pytest.fixture(scope="session")
def tissue(tmp_path_factory):
    """Four generated 96x112 images in images/, with their labels/ and clicks/."""
    directory = tmp_path_factory.mktemp("tissue")
    write_tissue(directory, 4, (96, 112), seed=0)
    return directory


@pytest.fixture(scope="session")
def write_config(tmp_path_factory):
    """A function that writes `base`, with its groups updated by `changes`, and returns the file's path."""

    def write_yaml(base=TINY_NUCLEI, **changes):
        merged = {key: base.get(key, {}) | new if isinstance(new, dict) else new for key, new in changes.items()}
        path = tmp_path_factory.mktemp("config") / "config.yaml"
        path.write_text(yaml.safe_dump(base | merged))
        return path

    return write_yaml


@pytest.fixture
def cli(capsys):
    """A function that runs a command, asserts its exit `status`, and returns its captured `out` and `err`."""

    def run_and_capture(*args, status=0):
        capsys.readouterr()
        sys.stderr.reconfigure(errors="backslashreplace")  # as on the real sys.stderr
        exit_status = main([str(arg) for arg in args])
        captured = capsys.readouterr()
        assert exit_status == status, captured.err
        return captured

    return run_and_capture


@pytest.fixture
def skip_exports(monkeypatch):
    """A context in which training writes neither int8 graphs nor a report, which take most of a tiny run's time."""

    @contextmanager
    def patch_exports():
        with monkeypatch.context() as patch:
            patch.setattr("dotseg.launch.train.nuclei.stages.dense.export_int8_graphs", lambda *_: {})
            patch.setattr("dotseg.launch.train.run_directory.write_run_report", lambda *_: None)
            yield

    return patch_exports


@pytest.fixture(scope="session")
def blobs():
    """A function that generates a label image of ellipses. With `shake`, it perturbs them and omits some."""

    def generate_labels(seed, count=25, shape=(90, 120), shake=0.0):
        layout_rng = np.random.default_rng(seed)
        noise_rng = np.random.default_rng(seed + 1)
        labels = np.zeros(shape, np.int32)
        for label in range(1, count + 1):
            spec = np.r_[layout_rng.uniform(0, shape), layout_rng.uniform(3, 10, 2)] + noise_rng.normal(0, shake, 4)
            if noise_rng.random() >= shake / 10:
                labels[ellipse(*spec[:2], *spec[2:].clip(1), shape)] = label
        return labels

    return generate_labels


@pytest.fixture(scope="session")
def write_fold():
    """A function that writes a zip archive in PanNuke's layout, and returns its images and label images."""

    def write_archive(directory, fold, count=5):
        rng = np.random.default_rng(fold)
        images, labels = map(np.array, zip(*(generate_tissue((96, 96), rng) for _ in range(count)), strict=True))
        labels[0] = 0
        classes = [np.where(labels % 5 == channel, labels, 0) for channel in range(5)]
        arrays = {
            f"images/fold{fold}/images.npy": images.astype(float),
            f"images/fold{fold}/types.npy": np.array(["Breast"] * count),
            f"masks/fold{fold}/masks.npy": np.stack([*classes, labels == 0], -1).astype(float),
        }
        with zipfile.ZipFile(directory / f"fold_{fold}.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, array in arrays.items():
                with archive.open(f"Fold {fold}/{name}", "w") as file:
                    np.save(file, array)
        return images.astype(float), labels

    return write_archive


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """Generated CT in images/ and labels/, with filled grids in grids/."""
    directory = tmp_path_factory.mktemp("scans")
    write_scans(directory, 6, (36, 32, 14), seed=0)
    options = "--stride", 4, "--from-masks", directory / "labels", "--out", directory / "grids"
    run_command("volume", "grid", directory / "images", *options)
    return directory


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """A function that calls `build(path)` once for all xdist workers, and returns `path`. Copy it to modify it."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def get_path(name, build):
        directory = root / "shared" / name
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):
            if not (directory / "finished").exists():
                build(directory / "run")
                (directory / "finished").touch()
        return directory / "run"

    return get_path


@pytest.fixture(scope="session")
def paper_settings():
    """The settings that select the paper's labeller and detector."""
    return {"labeller": "entropy", "detector": "mask-rcnn-light"}


@pytest.fixture(scope="session")
def train_nuclei(tmp_path_factory, tissue, write_config):
    """A function that trains a tiny nuclei run with `changes` to its settings, and returns the run directory."""

    def train(data=tissue, out=None, **changes):
        out = out or tmp_path_factory.mktemp("trained") / "run"
        options = "--out", out, "--config", write_config(**changes)
        run_command("nuclei", "train", data / "images", data / "clicks", *options)
        return out

    return train


@pytest.fixture(scope="session")
def nuclei_run(build_once, train_nuclei):
    """A finished run of the tracer and the dense detector."""
    return build_once("nuclei_run", lambda out: train_nuclei(out=out))


@pytest.fixture(scope="session")
def paper_run(build_once, train_nuclei, paper_settings):
    """A finished run of the entropy labeller and Mask R-CNN."""
    return build_once("paper_run", lambda out: train_nuclei(out=out, **paper_settings))


@pytest.fixture(params=["nuclei_run", "paper_run"])
def either_run(request):
    """`nuclei_run` and `paper_run` in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def write_volume_config(write_config):
    """`write_config` with the tiny volume settings as its base."""
    return lambda **changes: write_config(TINY_VOLUME, **changes)


@pytest.fixture(scope="session")
def volume_run(build_once, scans, write_volume_config):
    """A run from grids that segments the generated organ."""

    def train(out):
        config = write_volume_config(default={"width": 8, "steps": 150, "learning_rate": 0.01})
        run_command("volume", "train", scans / "images", scans / "grids", "--out", out, "--config", config)

    return build_once("volume_run", train)
