"""Volume studies end to end: named classes, cross-validation, fine-tuning and multi-sequence scans."""

import csv
import json
import shutil

import nibabel
import numpy as np
import pytest
import safetensors.torch
import torch

import dotseg
from dotseg.core.errors import DotsegError
from dotseg.core.volumes.organs import parse_organ_names
from dotseg.datamodules.volumes.grid_file import read_grid
from dotseg.datamodules.volumes.module import VolumeDataModule
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.launch.runs.stage import Stage


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_parse_organ_names_numbers_sequentially_or_explicitly():
    assert parse_organ_names("6=liver, right kidney,1=spleen") == {1: "spleen", 6: "liver", 7: "right kidney"}
    for text in ("a,,b", "a,A", "1=a,1=b", "0=a", "1,2"):
        with pytest.raises(DotsegError, match="--classes"):
            parse_organ_names(text)


def test_cross_validation_propagates_names_and_matches_cavalieri_agreement(cli, scans, write_volume_config, tmp_path):
    grids, run, out = (tmp_path / name for name in ("grids", "run", "out"))
    grid_options = "--stride", 4, "--from-masks", scans / "labels", "--classes", "<liver>"
    cli("volume", "grid", scans / "images", *grid_options, "--out", grids)
    cli("volume", "estimate", grids, "--out", tmp_path / "cavalieri.csv")
    (tmp_path / "groups.csv").write_text("scan,patient\n" + "".join(f"scan_0_{n},{n % 3}\n" for n in range(6)))
    settings = write_volume_config(default={"width": 8, "steps": 60, "patch_voxels": 4096, "learning_rate": 0.02})
    fold_options = "--folds", 3, "--groups", tmp_path / "groups.csv"
    cli("volume", "train", scans / "images", grids, *fold_options, "--out", run, "--config", settings)
    held_out = {row["scan"]: row for row in read_rows(run / "model/held_out.csv")}
    assert [held_out[f"scan_0_{n}"]["fold"] for n in range(6)] == list("123123")

    command = ("volume", "evaluate", grids, run / "model/held_out", "--json", "--plot", tmp_path / "plot.png")
    scores = json.loads(cli(*command).out)
    assert scores["dice"] == pytest.approx(Stage(run / "model").record["result"]["validation"]["dice"])
    errors_ml = [
        float(held_out[row["scan"]]["volume_ml"]) - float(row["volume_ml"])
        for row in read_rows(tmp_path / "cavalieri.csv")
    ]
    assert (scores["classes"]["1"]["name"], scores["classes"]["1"]["bias_ml"]) == (
        "<liver>",
        pytest.approx(np.mean(errors_ml), abs=1e-3),
    )
    assert (tmp_path / "plot.png").exists()

    cli("volume", "predict", run, scans / "images/scan_0_0.nii.gz", "--out", out)
    (row,) = read_rows(out / "volumes.csv")
    assert float(row["low_ml"]) < float(row["volume_ml"]) < float(row["high_ml"])
    assert row["name"] == "<liver>"
    assert open_scan(out / "scan_0_0.nii.gz").names == dotseg.load(run).names == {1: "<liver>"}
    scan = open_scan(scans / "images/scan_0_0.nii.gz")
    write_nifti(tmp_path / "gap.nii", np.where(np.arange(14) == 1, 40, scan.read_intensities()), scan.geometry.affine)
    cli("volume", "predict", run, tmp_path / "gap.nii", "--out", out)
    assert read_rows(out / "volumes.csv")[0]["low_ml"] == ""  # it is out-of-distribution
    assert len(dotseg.load(run).network.members) == 3

    (tmp_path / "cavalieri.csv").write_text("mine")
    assert "--overwrite" in cli("volume", "estimate", grids, "--out", tmp_path / "cavalieri.csv", status=1).err
    (grids / "scan_0_1.grid.json").write_text((grids / "scan_0_1.grid.json").read_text().replace("<liver>", "spleen"))
    error = cli("volume", "train", scans / "images", grids, "--out", run, "--config", settings, status=1).err
    assert "scan_0_1.grid.json: calls class 1 'spleen'" in error


def test_fine_tuning_holds_out_only_unseen_scans_and_delivers_the_better_model(
    cli, volume_run, scans, write_volume_config, tmp_path
):
    unseen_names = Stage(volume_run / "model").record["result"]["held_out"]
    settings = write_volume_config(default={"steps": 2, "learning_rate": 0.5})  # which destroys the weights
    options = "--from", volume_run, "--out", tmp_path / "run", "--config", settings
    assert (
        "the pretrained model is delivered" in cli("volume", "train", scans / "images", scans / "grids", *options).out
    )
    before, after = (
        safetensors.torch.load_file(directory / "model/weights.safetensors")
        for directory in (volume_run, tmp_path / "run")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    result = Stage(tmp_path / "run/model").record["result"]
    assert len(result["held_out"]) == 1
    assert result["held_out"][0] in unseen_names
    assert result["validation"]["dice"] == result["fine_tuning"]["before"] > 0.6 > result["fine_tuning"]["after"]
    options = ("--from", volume_run, "--network", "paper", "--out", tmp_path / "other")
    assert (
        "this run needs the paper network"
        in cli("volume", "train", scans / "images", scans / "grids", *options, status=1).err
    )


def test_fine_tuning_on_one_scan_is_scored_on_points_that_it_did_not_train_on(
    cli, volume_run, scans, write_volume_config, tmp_path, monkeypatch, skip_exports
):
    def record_points(data, cache):
        samples = make_samples(data, cache)
        masks.extend([data.store[0][1] > 0, data.make_scan_batches(data.training)[0]["target"] >= 0])
        return samples

    masks = []
    make_samples = VolumeDataModule.make_samples
    monkeypatch.setattr(VolumeDataModule, "make_samples", record_points)
    inputs = scans / "images/scan_0_0.nii.gz", scans / "grids/scan_0_0.grid.json"
    with skip_exports():
        cli("volume", "train", *inputs, "--from", volume_run, "--out", tmp_path, "--config", write_volume_config())
    is_trained, is_scored = masks
    assert not (is_trained & is_scored).any()
    assert is_trained.sum() + is_scored.sum() == read_grid(inputs[1]).labelled_point_count
    comparison = Stage(tmp_path / "model").record["result"]["fine_tuning"]
    assert (comparison["scans"], comparison["held_out"]) == (1, False)
    assert min(comparison["before"], comparison["after"]) > 0.6


def test_model_learns_from_second_sequence_in_both_file_layouts(cli, scans, write_volume_config, tmp_path):
    rng = np.random.default_rng(0)
    for path in scans.glob("images/*"):
        scan = open_scan(path)
        name = path.name.removesuffix(".nii.gz")
        sequences = [rng.uniform(100, 200, scan.geometry.shape), scan.read_intensities().clip(-200) + 300]
        write_nifti(tmp_path / "4d" / path.name, np.stack(sequences, -1).astype(np.float32), scan.geometry.affine)
        for number, voxels in enumerate(sequences):
            write_nifti(
                tmp_path / "files" / f"{name}_{number:04d}.nii", voxels.astype(np.float32), scan.geometry.affine
            )
    cli("volume", "grid", tmp_path / "files", "--stride", 4, "--out", tmp_path / "blank")
    assert len(list(tmp_path.glob("blank/*.grid.json"))) == 6
    settings = write_volume_config(
        default={"width": 8, "steps": 100, "patch_voxels": 4096, "learning_rate": 0.01},
        validation_share=0,
    )
    cli("volume", "train", tmp_path / "files", scans / "grids", "--out", tmp_path / "run", "--config", settings)
    for layout in ("files", "4d"):
        cli("volume", "predict", tmp_path / "run", tmp_path / layout, "--out", tmp_path / f"from_{layout}")
    assert read_rows(tmp_path / "from_files/volumes.csv") == read_rows(tmp_path / "from_4d/volumes.csv")
    assert json.loads(cli("volume", "evaluate", scans / "labels", tmp_path / "from_4d", "--json").out)["dice"] > 0.7
    image = nibabel.load(tmp_path / "4d/scan_0_0.nii.gz")
    with pytest.raises(DotsegError, match="learnt from 2"):
        dotseg.load(tmp_path / "run").predict(image.get_fdata()[..., 0], image.affine)


def test_numbered_scans_are_not_merged_as_sequences(cli, volume_run, scans, tmp_path):
    for number in range(2):
        for kind in ("images", "labels"):
            (tmp_path / kind).mkdir(exist_ok=True)
            shutil.copy(scans / kind / f"scan_0_{number}.nii.gz", tmp_path / kind / f"case_{number:04d}.nii.gz")
    assert [case.name for case in dotseg.open_scans(tmp_path / "images", masks=tmp_path / "labels").cases] == [
        "case_0000",
        "case_0001",
    ]
    cli("volume", "predict", volume_run, tmp_path / "images", "--out", tmp_path / "out")
    assert len(read_rows(tmp_path / "out/volumes.csv")) == 2


def test_missing_and_thick_slices_are_flagged(cli, volume_run, scans, tmp_path):
    scan = open_scan(scans / "images/scan_0_0.nii.gz")
    voxels = scan.read_intensities()
    affine = scan.geometry.affine
    write_nifti(tmp_path / "control.nii", voxels, affine)
    write_nifti(tmp_path / "gap.nii", np.where(np.arange(14) == 6, np.nan, voxels), affine)
    write_nifti(tmp_path / "thick.nii", voxels[..., ::2], affine @ np.diag([1, 1, 2, 1]))
    cli("volume", "predict", volume_run, tmp_path, "--out", tmp_path / "out")
    control, gap, thick = (row["flags"] for row in read_rows(tmp_path / "out/volumes.csv"))
    assert "blank" in gap
    assert "its slices are 6 mm" in thick
    assert control == ""
