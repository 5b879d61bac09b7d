"""Stateful property tests of nuclei results, volume results and grids.

Random sequences of commands, edits, changed inputs and options, kills and --overwrite must lose no edit, and must
leave no table that disagrees with the files beside it.
"""

import json
import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import shapely
import SimpleITK
import tifffile
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from dotseg.core.errors import DotsegError
from dotseg.datamodules.directories import find_files
from dotseg.datamodules.volumes.grid_file import GRID_SUFFIXES, read_grid, serialise_grid
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.inference.nuclei.predictor import PredictionOptions
from dotseg.launch.commands.nuclei.predict import predict_images
from dotseg.launch.commands.volumes.grids import GridSettings, write_grids
from dotseg.launch.commands.volumes.predict import predict_scans

from . import stubs
from .stubs import read_rows

NAMES = ("a", "b", "day2/c")
SETTINGS = settings(
    max_examples=25, stateful_step_count=14, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)


class OutputMachine(RuleBasedStateMachine):
    """The rules and invariants. A subclass supplies the command, its inputs, and the edits and checks of its files.

    Attributes:
        input_sizes: By name, the input's nucleus count or organ length, or None if it is unreadable.
        edits: The contents of the files that the user saved.
        unmeasured_names: The inputs whose files the user has edited since the last complete command.
    """

    table_name = ""
    result_pattern = ""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.output_directory = self.root / "out"
        self.table_path = self.output_directory / self.table_name
        self.input_sizes = {}
        self.edits = set()
        self.edit_count = 0
        self.unmeasured_names = set()
        self.variant = 0
        for name in NAMES[:2]:
            self.add_or_replace_input(name, 3)
        self.run_command(overwrite=False)

    def teardown(self):
        shutil.rmtree(self.root)

    def list_result_names(self):
        return [name for name in NAMES if (self.output_directory / self.result_pattern.format(name)).exists()]

    def try_command(self, overwrite):
        """Return whether the command processed its inputs, even if some failed, instead of stopping at a conflict."""
        try:
            self.execute(overwrite)
        except DotsegError as error:
            if "--overwrite" in str(error) and not overwrite:
                return False
            if "inputs failed" not in str(error):
                raise
        return True

    def record_edit(self, path, previous_content):
        self.edits.discard(previous_content)  # the user replaced it
        self.edits.add(path.read_bytes())
        self.edit_count += 1

    @rule(name=st.sampled_from(NAMES), size=st.sampled_from([1, 2, 4, 5, None]))
    def add_or_replace_input(self, name, size):
        self.write_input(name, size or 1)
        if size is None:
            self.get_input_path(name).write_bytes(b"unreadable")
        self.input_sizes[name] = size

    @rule(variant=st.integers(0, 2), overwrite=st.booleans())
    def change_option_and_run(self, variant, overwrite):
        self.variant = variant
        self.run_command(overwrite)

    @rule(overwrite=st.sampled_from([False, False, True]))
    def run_command(self, overwrite):
        if self.try_command(overwrite):
            self.unmeasured_names.clear()
            assert self.table_path.read_bytes() not in self.edits
            assert not stubs.list_temporary_files(self.output_directory)
            self.check_complete(overwrite)

    @rule(
        operation_index=st.sampled_from(range(32)),
        can_clean_up=st.booleans(),
        overwrite=st.booleans(),
        variant=st.integers(0, 2),
        size=st.integers(1, 5),
    )
    def change_and_kill(self, operation_index, can_clean_up, overwrite, variant, size):
        """Give the command work to do, and kill it."""
        self.add_or_replace_input(NAMES[0], size)
        if overwrite:
            self.variant = variant
        with stubs.kill_at_file_operation(operation_index, can_clean_up):
            self.try_command(overwrite)

    @rule(index=st.integers(0, 2), use_other_format=st.booleans())
    def edit_result(self, index, use_other_format):
        if names := self.list_result_names():
            name = names[index % len(names)]
            path = self.get_edited_path(name, use_other_format)
            previous_content = path.read_bytes() if path.exists() else None
            if self.apply_edit(path):
                self.record_edit(path, previous_content)
                self.unmeasured_names.add(name)

    @rule()
    def resave_table(self):
        if self.table_path.exists():
            previous_content = self.table_path.read_bytes()
            self.table_path.write_bytes(previous_content.replace(b",", b";") + b"note %d" % self.edit_count)
            self.record_edit(self.table_path, previous_content)

    @invariant()
    def check_no_edit_is_lost(self):
        assert self.edits <= set(stubs.read_visible_files(self.output_directory).values())

    @invariant()
    def check_table_agrees_with_files(self):
        if self.table_path.exists() and self.table_path.read_bytes() not in self.edits:
            self.check_table(read_rows(self.table_path))


class CohortMachine(OutputMachine):
    label_column = ""

    def check_table(self, rows):
        rows_by_name = {}
        for row in rows:
            rows_by_name.setdefault(row[self.label_column].removesuffix(".png"), []).append(row)
        assert set(self.list_result_names()) <= rows_by_name.keys()
        for name, input_rows in rows_by_name.items():
            if input_rows[0]["status"] != "failed" and name not in self.unmeasured_names:
                assert name in self.list_result_names()
                self.check_rows(name, input_rows)

    def check_complete(self, overwrite):
        rows = {row[self.label_column].removesuffix(".png"): row for row in read_rows(self.table_path)}
        assert rows.keys() == self.input_sizes.keys()
        for name, size in self.input_sizes.items():
            status = rows[name]["status"]
            if size is None or overwrite:
                assert status == ("predicted" if size else "failed")
            elif status == "failed":
                assert "were changed" in rows[name]["flags"]  # two corrections at once
            if status == "predicted":
                assert self.measure_result_size(name) == size
        assert len({row["model"] for row in rows.values() if row["status"] != "failed"}) <= 1
        assert (self.output_directory / "report.html").exists()
        stubs.predicted_counts.clear()
        assert self.try_command(overwrite=False)
        assert not stubs.predicted_counts


class NucleiMachine(CohortMachine):
    table_name = "summary.csv"
    result_pattern = "{}.tif"
    label_column = "image"

    def get_input_path(self, name):
        return self.root / "images" / f"{name}.png"

    def write_input(self, name, size):
        stubs.write_image(self.get_input_path(name), size)

    def execute(self, overwrite):
        model, um_per_px = [("model", None), ("model", 0.5), ("other_model", None)][self.variant]
        images = {name: self.get_input_path(name) for name in self.input_sizes}
        predict_images(Path(model), images, self.output_directory, overwrite, options=PredictionOptions(um_per_px))

    def get_edited_path(self, name, use_other_format):
        return self.output_directory / (f"{name}.tif" if use_other_format else f"{name}.geojson")

    def apply_edit(self, path):
        """Add a nucleus at a position that no earlier edit used."""
        if not path.exists():
            return False
        left = 6 * self.edit_count
        if path.suffix == ".tif":
            labels = tifffile.imread(path)
            labels[30:35, left : left + 5] = 100 + self.edit_count
            tifffile.imwrite(path, labels)
        else:
            with stubs.edit_features(path) as features:
                features.append(stubs.create_feature(shapely.box(left, 30, left + 5, 35), objectType="detection"))
        return True

    def measure_result_size(self, name):
        return np.count_nonzero(np.unique(tifffile.imread(self.output_directory / f"{name}.tif")))

    def check_rows(self, name, rows):
        count = sum(int(row["count"]) for row in rows)
        nuclei = read_rows(self.output_directory / f"{name}.csv")
        assert Counter({row["class"]: int(row["count"]) for row in rows}) == Counter(row["class"] for row in nuclei)
        assert {bool(row["area_um2"]) for row in nuclei} == {bool(rows[0]["area_mm2"])}
        assert self.measure_result_size(name) == count
        assert len(json.loads((self.output_directory / f"{name}.geojson").read_text())["features"]) == count
        if (self.output_directory / "coco.json").exists():
            coco = json.loads((self.output_directory / "coco.json").read_text())
            (image_id,) = (image["id"] for image in coco["images"] if image["file_name"] == f"{name}.png")
            assert sum(annotation["image_id"] == image_id for annotation in coco["annotations"]) == count


class ScanInputs:
    def get_input_path(self, name):
        return self.root / "scans" / f"{name}.nii.gz"

    def write_input(self, name, size):
        stubs.write_scan(self.get_input_path(name), size)

    def get_scans(self):
        return {name: self.get_input_path(name) for name in self.input_sizes}


class VolumeMachine(ScanInputs, CohortMachine):
    table_name = "volumes.csv"
    result_pattern = "{}.nii.gz"
    label_column = "scan"

    def execute(self, overwrite):
        model = Path("other_model" if self.variant == 2 else "model")
        predict_scans(model, self.get_scans(), self.output_directory, overwrite)

    def get_edited_path(self, name, use_other_format):
        return self.output_directory / (f"{name}.seg.nrrd" if use_other_format else f"{name}.nii.gz")

    def apply_edit(self, path):
        mask = stubs.create_mask(6)
        mask[: self.edit_count + 1, 10, 3] = 1
        write_nifti(self.root / "edit.nii.gz", mask, stubs.SCAN_AFFINE)
        SimpleITK.WriteImage(SimpleITK.ReadImage(self.root / "edit.nii.gz"), path)
        return True

    def measure_result_size(self, name):
        paths = [self.get_edited_path(name, use_other_format) for use_other_format in (True, False)]
        return np.count_nonzero(open_scan(next(filter(Path.exists, paths))).read_labels()) / 4

    def check_rows(self, name, rows):
        (row,) = rows
        assert float(row["volume_ml"]) == pytest.approx(4 * self.measure_result_size(name) * stubs.VOXEL_ML)


class GridMachine(ScanInputs, OutputMachine):
    table_name = "sources.csv"
    result_pattern = "{}.grid.json"

    def execute(self, overwrite):
        write_grids(self.get_scans(), None, self.output_directory, GridSettings(stride=2 + self.variant), overwrite)

    def get_edited_path(self, name, use_other_format):
        return self.output_directory / f"{name}.grid.json"

    def apply_edit(self, path):
        grid = read_grid(path)
        values = np.zeros_like(grid.sections[0].values)
        values[: self.edit_count] = 1
        sections = (replace(grid.sections[0], values=values), *grid.sections[1:])
        path.write_text(serialise_grid(replace(grid, sections=sections)))
        return True

    def check_table(self, rows):
        assert [row["scan"] for row in rows] == self.list_result_names()

    def check_complete(self, overwrite):
        paths = find_files([self.output_directory], GRID_SUFFIXES)
        assert list(paths) == self.list_result_names()  # and none that was set aside
        for name in (name for name, size in self.input_sizes.items() if size):
            grid = read_grid(paths[name])
            assert not (overwrite and grid.labelled_point_count)
            assert grid.labelled_point_count or grid.stride_uv[0] == 2 + self.variant


@pytest.fixture(autouse=True)
def stub_models():
    """Use one thread, so that the order of file operations repeats."""
    with stubs.use_stub_models(), mock.patch("dotseg.inference.workers.get_thread_count", return_value=1):
        yield


@pytest.mark.parametrize("machine", [NucleiMachine, VolumeMachine, GridMachine])
def test_random_command_sequences_keep_edits_and_true_tables(machine):
    run_state_machine_as_test(machine, settings=SETTINGS)


@pytest.mark.parametrize(
    ("target", "replacement"),
    [
        ("dotseg.launch.runs.results.set_aside_file", lambda directory, file: (directory / file).unlink()),
        ("dotseg.launch.runs.results.OutputDirectory._remove_summary_files", lambda self: None),
    ],
    ids=["deletes_edits", "keeps_stale_tables"],
)
def test_state_machine_detects_injected_bug(target, replacement):
    with mock.patch(target, replacement), pytest.raises(AssertionError):
        run_state_machine_as_test(VolumeMachine, settings=settings(SETTINGS, max_examples=200))


@pytest.mark.parametrize("can_clean_up", [False, True], ids=["SIGKILL", "SIGTERM"])
def test_kill_at_every_file_operation_keeps_edits_and_true_tables(can_clean_up):
    for operation_index in range(1000):
        machine = VolumeMachine()
        machine.edit_result(0, use_other_format=True)
        machine.resave_table()
        machine.add_or_replace_input("b", 5)
        with stubs.kill_at_file_operation(operation_index, can_clean_up) as state:
            machine.try_command(overwrite=False)
        machine.check_no_edit_is_lost()
        machine.unmeasured_names.clear()  # any table that dotseg has written since must account for the edit
        machine.check_table_agrees_with_files()
        machine.run_command(overwrite=False)
        machine.check_table_agrees_with_files()
        assert stubs.read_column(machine.table_path, "status") == ["corrected", "predicted"]
        machine.teardown()
        if not state.is_killed:
            break
    assert 20 < operation_index < 999
