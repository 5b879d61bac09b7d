import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

import dotseg
from dotseg.datamodules.volumes.cases import find_cases_with_grids
from dotseg.datamodules.volumes.grid_file import read_grid, serialise_grid
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.inference.volumes.fill import match_model_classes
from dotseg.launch.annotate.grid_service import GridAnnotationService
from dotseg.launch.annotate.grid_suggestions import GridSuggestions, SuggestionJob
from dotseg.launch.annotate.project import ProjectStore
from dotseg.postprocess.volumes.soft_mask import SoftMask


@pytest.mark.parametrize(
    ("model_names", "grid_names", "expected"),
    [
        ({1: ""}, {1: "amygdala"}, {}),
        ({1: "liver"}, {1: "spleen"}, {}),
        ({1: "liver", 2: "spleen"}, {1: "Spleen", 5: "liver"}, {2: 1, 1: 5}),
        ({1: "", 2: ""}, {2: "", 3: ""}, {2: 2}),
        ({1: "liver"}, {1: ""}, {1: 1}),
    ],
)
def test_named_grid_class_matches_only_by_name(model_names, grid_names, expected):
    model, grid = (
        SimpleNamespace(classes=list(names), names={label: name for label, name in names.items() if name})
        for names in (model_names, grid_names)
    )
    assert match_model_classes(model, grid) == expected


def test_job_writes_the_models_hits_or_the_reason(grids, monkeypatch):
    class StubModel:
        classes = (3,)
        names = {3: "liver"}  # noqa: RUF012

        def predict_source(self, source):
            predicted_names.append(source.name)
            return SoftMask.from_labels(3 * (open_scan(source).read_intensities() > -500))

    predicted_names = []
    monkeypatch.setattr("dotseg.launch.runs.loading.load_volume_model", lambda path: StubModel())
    for name, organ in {"a": "liver", "b": "spleen", "c": "liver"}.items():
        grids.write_grid(replace(grids.read_grid(name), names={1: organ}), name)
    cases = grids.open_service().cases
    first_key, second_key, third_key = cases
    job = SuggestionJob(grids.directory / "model", cases, grids.directory)
    suggestions = GridSuggestions(job)
    assert suggestions.get_status(first_key) == {"state": "pending"}
    suggestions.prioritise_scan(third_key)
    job.write_suggestions()

    assert predicted_names == ["c.nii", "a.nii"]
    assert "knows none of the grids' classes (spleen); it has liver" in suggestions.get_status(second_key)["reason"]
    grid = grids.read_grid()
    points_uv = zip(*grid.compute_points_uv(grid.sections[2].offset), strict=True)
    expected = {str(index): 1 for index, (u, v) in enumerate(points_uv) if 6 <= u < 30 and 6 <= v < 30}
    assert grids.open_service(has_model=True).describe_unit(f"{first_key}-2")["suggestions"] == expected


def test_process_that_keeps_dying_gives_a_reason(grids, monkeypatch):
    key = next(iter(grids.open_service(has_model=True).cases))
    monkeypatch.setattr(grids.suggestions.worker, "start", lambda: None)
    monkeypatch.setattr(grids.suggestions.worker, "get_exit_code", lambda: -9)
    for _ in range(3):
        grids.suggestions.run_background_step()
    assert grids.suggestions.get_status(key) == {"state": "pending"}
    grids.suggestions.run_background_step()
    assert "exit code -9" in grids.suggestions.get_status(key)["reason"]


def test_unreadable_grid_file_is_listed_with_its_error(grids):
    (grids.grids / "a.grid.json").write_text("{")
    service = GridAnnotationService(ProjectStore(grids.grids), find_cases_with_grids(grids.scans, grids.grids))
    assert ["a.grid.json" in scan["error"] for scan in service.describe_inputs()["scans"]] == [True, False, False]


def test_suggested_grids_are_neither_held_out_nor_evaluated(scans, tmp_path, cli):
    shutil.copytree(scans / "grids", tmp_path, dirs_exist_ok=True)
    for path in sorted(tmp_path.glob("*.grid.json"))[1:]:
        grid = read_grid(path)
        sections = (replace(grid.sections[0], suggested=True), *grid.sections[1:])
        path.write_text(serialise_grid(replace(grid, sections=sections)))
    scan_set = dotseg.open_scans(scans / "images", tmp_path)
    assert {case.name for seed in range(5) for case in scan_set.split_cases(0.4, seed)[1]} == {"scan_0_0"}
    assert "suggest" in cli("volume", "evaluate", path, scans / "labels", status=1).err
