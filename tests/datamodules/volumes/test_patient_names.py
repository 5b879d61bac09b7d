"""Patient names and ids stay out of scan names, tables and messages."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK

from dotseg.core.errors import DotsegError
from dotseg.core.volumes.grid import generate_grid
from dotseg.datamodules.pseudonyms import PatientIdentifiers, contains_pseudonym
from dotseg.datamodules.volumes.cases import find_cases_with_grids, find_cases_with_labels
from dotseg.datamodules.volumes.dataset import assign_case_groups
from dotseg.datamodules.volumes.grid_file import serialise_grid
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.references import make_source_reference, resolve_source_reference
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sequences import group_sequence_files
from dotseg.datamodules.volumes.sources import (
    build_scan_aliases,
    describe_location,
    find_label_volumes,
    find_scans,
    get_former_names,
    list_source_files,
    make_source_row,
)
from dotseg.launch.commands.volumes.evaluate import score_predictions

MUELLER = PatientIdentifiers.from_values(["Müller-Lee^José"], ["MRN-0098765"])


def assert_no_identifier(*values):
    text = " ".join(map(str, values)).lower()
    assert not any(word in text for word in ("doe", "jane", "4711"))


@pytest.mark.parametrize(
    "text",
    ["MULLER", "mueller_ct", "Mu\u0308ller", "jose.lee", "LeeJ", "jlee", "scanJoseLee2", "98765", "mrn0098765_t1"],
)
def test_identifiers_match_common_spellings(text):
    assert MUELLER.matches_text(text)


@pytest.mark.parametrize("text", ["case1", "sleep_study", "9876", "liver", "t1_mprage"])
def test_identifiers_do_not_match_other_text(text):
    assert not MUELLER.matches_text(text)


def test_placeholders_are_ignored_and_short_ids_match_whole_numbers():
    assert PatientIdentifiers.from_values(["Anonymous", "Test^Patient"], ["none", "0"]) == PatientIdentifiers()
    short = PatientIdentifiers.from_values(["山田^太郎"], ["007"])
    assert [short.matches_text(text) for text in ("case7", "case_007", "山田CT", "case17")] == [True, True, True, False]


def test_redact_path_keeps_other_components_and_the_suffix():
    assert MUELLER.redact_path(Path("/data/Jose Lee/ct/98765.dcm")) == Path("/data/[patient]/ct/[patient].dcm")
    assert MUELLER.redact_path(Path("/data/Jose.Lee")) == Path("/data/[patient]")


@pytest.mark.parametrize("directory_name", ["DOE_JANE_ID4711", "Doe, Jane", "janedoe", "ct-4711", "Doe^Jane/SE2"])
def test_patient_directory_is_absent_from_names_rows_and_messages(dicom, tmp_path, warnings_log, directory_name):
    directory = dicom.write_series(tmp_path / directory_name, prefix="Doe", SeriesDescription="liver of J. Doe")
    dicom.write_file(directory / "report.dcm", Modality="SR", SeriesInstanceUID="1.2.2")
    (directory / "viewer.exe").touch()
    ((name, source),) = find_scans([tmp_path]).items()
    assert contains_pseudonym(name)
    assert len(warnings_log) == 2
    assert_no_identifier(name, source, repr(source), make_source_row(name, source), *warnings_log)
    assert str(directory) in describe_location(source)

    reference = json.dumps(make_source_reference(source))
    assert_no_identifier(reference.split('"digest"')[0])
    assert resolve_source_reference(json.loads(reference)) == source

    scan = open_scan(source)
    (directory / "Doe96").write_bytes(b"")
    for read in (scan.read_intensities, lambda: open_scan(directory)):
        with pytest.raises(DotsegError) as error:
            read()
        assert_no_identifier(error.value)


def test_pseudonyms_are_stable_and_independent_of_the_patient(dicom, tmp_path):
    dicom.write_series(tmp_path / "first/Doe^Jane")
    dicom.write_series(tmp_path / "second/Roe", PatientName="Roe^Richard", PatientID="815")
    names = list(find_scans([tmp_path / "first"]))
    assert names == list(find_scans([tmp_path / "second"]))
    dicom.write_series(tmp_path / "first/ID4711/ST1/SE2", SeriesInstanceUID="1.2.7")
    assert set(names) < set(find_scans([tmp_path / "first"]))


@pytest.mark.parametrize("series_uid", ["1.2.1", ""])
def test_series_with_one_uid_get_distinct_pseudonyms(dicom, tmp_path, series_uid):
    dicom.write_series(tmp_path / "Roe", PatientName="Roe^Richard", PatientID="815", SeriesInstanceUID=series_uid)
    shutil.copytree(dicom.write_series(tmp_path / "Doe", SeriesInstanceUID=series_uid), tmp_path / "Doe copy")
    scans = find_scans([tmp_path])
    assert list(get_former_names(scans)) == ["Doe", "Doe copy", "Roe"]
    assert all(map(contains_pseudonym, scans))


def test_files_named_after_a_dicom_patient_get_pseudonyms(dicom, tmp_path):
    dicom.write_series(tmp_path / "dicom")
    for name in ("Jane_Doe_0000", "Jane_Doe_0001", "other"):
        write_nifti(tmp_path / f"{name}.nii.gz", dicom.voxels, np.eye(4))
    scans = group_sequence_files(find_scans([tmp_path]))
    name = get_former_names(scans)["Jane_Doe"]
    assert set(scans) == {"dicom", "other", name}
    assert len(open_scan(scans[name]).sequences) == 2
    resolved = resolve_source_reference(make_source_reference(scans[name]))
    assert list_source_files(resolved) == list_source_files(scans[name])
    (tmp_path / "Jane_Doe_0001.nii.gz").write_bytes(b"")
    with pytest.raises(DotsegError, match="cut short") as error:
        open_scan(scans[name])
    assert_no_identifier(scans[name], resolved, error.value, make_source_row("", scans[name]))


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_file_named_after_the_patient_in_its_itk_header_gets_a_pseudonym(dicom, tmp_path, suffix):
    image = SimpleITK.GetImageFromArray(dicom.voxels)
    image.SetMetaData("0010|0010", "Doe^Jane")
    for name in ("jane-doe", "case1"):
        SimpleITK.WriteImage(image, tmp_path / f"{name}{suffix}")
    scans = find_scans([tmp_path])
    assert set(scans) == {"case1", get_former_names(scans)["jane-doe"]}
    assert_no_identifier(scans)


def test_reference_selects_one_volume_of_a_split_series(dicom, tmp_path):
    for echo in (1, 2):
        dicom.write_series(tmp_path / "a", dicom.voxels + echo, prefix=f"e{echo}_", EchoNumbers=echo)
    source = find_scans([tmp_path])["a-echo2"]
    reference = make_source_reference(source)
    assert resolve_source_reference(reference) == source
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(DotsegError, match="moved or changed"):
        resolve_source_reference(reference)


@pytest.fixture
def cohort(dicom, tmp_path):
    """Two patients' scans, with grids and masks that are named after their directories."""
    dicom.write_series(tmp_path / "scans/Doe_Jane")
    dicom.write_series(tmp_path / "scans/Roe", PatientName="Roe^R", PatientID="815", SeriesInstanceUID="1.2.2")
    (tmp_path / "grids").mkdir()
    for index, name in enumerate(("Doe_Jane", "Roe")):
        scan = open_scan(tmp_path / "scans" / name)
        scan.write_labels(tmp_path / f"masks/{name}.nii.gz", (scan.read_intensities() > 500 * index).astype(np.uint8))
        grid = generate_grid(scan.geometry, 2, (2, 2), 1, np.random.default_rng(0))
        (tmp_path / f"grids/{name}.grid.json").write_text(serialise_grid(grid))
    return tmp_path


def test_annotations_under_former_names_pair_in_the_former_order(cohort):
    cases = find_cases_with_grids(cohort / "scans", cohort / "grids")
    assert [case.grid_file.name for case in cases] == ["Doe_Jane.grid.json", "Roe.grid.json"]
    assert all(contains_pseudonym(case.name) for case in cases)
    assert [case.name for case in find_cases_with_labels(cohort / "scans", cohort / "masks")] == [c.name for c in cases]
    assert len(set(assign_case_groups(cases, None))) == 2
    for names in (["Doe_Jane", "Roe"], [case.name for case in cases]):
        (cohort / "groups.csv").write_text("name,group\n" + "".join(f"{name},a\n" for name in names))
        assert assign_case_groups(cases, cohort / "groups.csv") == ["a", "a"]

    cases[0].grid_file.write_text("{}")
    with pytest.raises(DotsegError, match="grid file") as error:
        cases[0].read_grid()
    assert_no_identifier(error.value, cases[0].annotation_label)


def test_grid_under_pseudonym_pairs_when_another_directory_is_searched(dicom, tmp_path):
    directory = dicom.write_series(tmp_path / "export/Doe^Jane/SE2")
    ((name, source),) = find_scans([tmp_path / "export"]).items()
    grid = generate_grid(open_scan(source).geometry, 2, (2, 2), 1, np.random.default_rng(0))
    (tmp_path / f"{name}.grid.json").write_text(serialise_grid(grid))
    assert [case.name for case in find_cases_with_grids(directory, tmp_path)] == ["SE2"]


def test_evaluate_pairs_former_names_with_pseudonyms(cohort):
    scans = find_scans([cohort / "scans"])
    pseudonyms = get_former_names(scans)
    (cohort / "results").mkdir()
    for former_name, name in pseudonyms.items():
        shutil.copy(cohort / f"masks/{former_name}.nii.gz", cohort / f"results/{name}.nii.gz")
    truth = find_label_volumes(cohort / "masks")
    with pytest.raises(DotsegError, match="pass --scans"):  # both scans have the same geometry
        score_predictions(truth, cohort / "results", False)
    scores = score_predictions(truth, cohort / "results", False, aliases=build_scan_aliases(scans))
    assert [(row["scan"], row["dice"]) for row in scores["per_case"]] == [(name, 1) for name in scans]

    (cohort / f"results/{pseudonyms['Roe']}.nii.gz").unlink()
    (row,) = score_predictions({"Doe_Jane": truth["Doe_Jane"]}, cohort / "results", False)["per_case"]
    assert (row["scan"], row["dice"]) == (pseudonyms["Doe_Jane"], 1)
