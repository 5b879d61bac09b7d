import csv
from collections import Counter

import numpy as np
import pytest

from dotseg.datamodules.volumes.scans import Scan
from dotseg.launch.experiments.volumes.demo import run_demo
from dotseg.launch.runs.stage import Stage

NO_TRACKING = {"tracking": {"mode": "disabled"}, "hardware": {"accelerator": "cpu"}}


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("stage.json")}


@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_sweep_writes_the_tables_and_repeats_no_stage(cli, tmp_path, write_config):
    command = "pancreas-stride-sweep", "--preset", "tiny", "--out", tmp_path, "--config", write_config(NO_TRACKING)
    assert "| 5-scans-masks | not started |" in cli(*command, "--dry-run").out
    assert "the paper network on 1 scans" in cli(*command).out

    table = read_rows(tmp_path / "table1.csv")
    assert {row["stride"]: row["paper: 320, RP"] for row in table} == {"full masks": "0.85", "2": "", "3": "0.81"}
    assert float(table[2]["volume density (%)"].split()[0]) == pytest.approx(100 / 9, rel=0.15)
    assert float(table[2]["points per scan"]) == pytest.approx(36 * 32 * 6 / 6**2, rel=0.03)  # stride_factor is 2
    dice = Stage(tmp_path / "2-scans-random-padding-stride3/test").record["result"]["dice"]
    assert table[2]["2 scans, RP"].startswith(f"{dice:.3f}")
    assert [row["more scans"][:13] for row in read_rows(tmp_path / "equal_effort.csv")] == ["5 at stride 3"] * 4
    assert {path.name for path in tmp_path.glob("*.png")} == {"dice_by_stride.png", "figure1.png"}
    assert "18 of 18 runs are finished" in cli(*command, "--dry-run").out
    assert "0 of 18 runs are finished" in cli(*command, "--network", "default", "--dry-run").out

    modification_times = get_modification_times(tmp_path)
    (tmp_path / "figure1.png").write_text("edited")
    cli(*command)
    assert get_modification_times(tmp_path) == modification_times
    assert {path.name: path.read_text() for path in tmp_path.glob("replaced/*")} == {"figure1-1.png": "edited"}


@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_demo_learns_an_organ_from_grids(tmp_path, write_config):
    network = {"steps": 100, "networks": 1, "patch_voxels": 8192, "learning_rate": 0.01}
    settings = {"minutes": None, "default": network, "tracking": {"mode": "disabled"}}
    summary = run_demo(tmp_path, write_config(settings))
    assert float(summary.split("Dice ")[1].split()[0]) > 0.75
    assert summary.endswith(str(tmp_path / "result.png"))
    assert (tmp_path / "result.png").exists()


@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_new_seeds_extend_finished_ones_and_each_scan_is_decoded_once(cli, tmp_path, write_config, monkeypatch):
    def run_sweep(*options, steps=2):
        config = write_config(NO_TRACKING, strides=[3], supervisions=["points"], subsets=[], default={"steps": steps})
        preset = "--preset", "tiny", "--network", "default"
        return cli("pancreas-stride-sweep", *preset, "--out", tmp_path, "--config", config, *options).out

    decode_counts = Counter()
    read_intensities = Scan.read_intensities

    def count_and_read(scan):
        decode_counts[scan.source] += 1
        return read_intensities(scan)

    monkeypatch.setattr(Scan, "read_intensities", count_and_read)
    assert "Seed 4." in run_sweep("--seed", 4)
    first_seed_times = get_modification_times(tmp_path)
    decode_counts.clear()
    assert "Mean ± sd over the seeds 0, 1, 4." in run_sweep("--seeds", 2)
    assert first_seed_times.items() <= get_modification_times(tmp_path).items()
    assert sorted(decode_counts.values())[:5] == [1] * 5  # the sixth is the test scan

    seed_directories = [tmp_path, tmp_path / "seed-0", tmp_path / "seed-1"]
    dice = [Stage(directory / "5-scans-masks/test").record["result"]["dice"] for directory in seed_directories]
    cell = read_rows(tmp_path / "table1.csv")[0]["5 scans, points"]
    assert cell.startswith(f"{np.mean(dice):.3f} ± {np.std(dice, ddof=1):.3f}")
    assert "Seed 4." in (tmp_path / "replaced/tables-1.md").read_text()
    assert "Seed 0." in run_sweep(steps=1)  # runs with other settings are not averaged
