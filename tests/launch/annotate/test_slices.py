from dataclasses import replace

import nibabel
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, ornt_transform

from dotseg.core.volumes.grid import generate_grid
from dotseg.datamodules.volumes.cases import Case
from dotseg.datamodules.volumes.grid_file import serialise_grid
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.launch.annotate.slices import ScanSlices, compute_pixels_xy, locate_voxel


def open_slices(source, axis=2):
    grid = generate_grid(open_scan(source).geometry, axis, (3, 3), 1, np.random.default_rng(0))
    grid_path = source.with_name("scan.grid.json")
    grid_path.write_text(serialise_grid(grid))
    return ScanSlices(Case("scan", source, grid_path))


@pytest.mark.parametrize(
    ("axis_codes", "axis", "directions"),
    [("LPS", 2, ("inferior", "superior")), ("IRP", 0, ("superior", "inferior")), ("ASL", 2, ("right", "left"))],
)
def test_each_point_is_drawn_on_its_voxel_and_the_direction_is_named(grids, axis_codes, axis, directions):
    path = grids.directory / "reoriented.nii"
    transform = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(axis_codes))
    nibabel.load(grids.scans / "a.nii").as_reoriented(transform).to_filename(path)
    slices = open_slices(path, axis)
    section = slices.grid.sections[8]
    voxels = replace(slices.grid, sections=(section,)).compute_point_indices()
    x, y = compute_pixels_xy(slices.grid, voxels).T
    assert [locate_voxel(slices.grid, 8, *pixel) for pixel in zip(x, y, strict=True)] == voxels.tolist()
    hu = nibabel.load(path).get_fdata().take(8, axis)[slices.grid.compute_points_uv(section.offset)]
    assert slices.render_slice(8, 0, -160, 240)[y, x] == pytest.approx(np.interp(hu, (-160, 240), (0, 255)), abs=0.501)
    assert slices.describe_layout()["directions"] == directions


def test_scan_without_an_orientation_has_no_sides_or_directions(tmp_path):
    image = nibabel.Nifti1Image(np.arange(512, dtype=np.int16).reshape(8, 8, 8), None)
    image.header.set_zooms((2, 2, 3))
    image.to_filename(tmp_path / "scan.nii")
    layout = open_slices(tmp_path / "scan.nii").describe_layout()
    assert (layout["sides"], layout["directions"], layout["image_numbers"]) == (None, None, None)
