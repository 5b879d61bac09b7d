from pathlib import Path

import pytest

from dotseg.core.errors import DotsegError
from dotseg.core.files import SET_ASIDE_MARKER
from dotseg.datamodules.directories import check_link_target, find_files, skip_output_directories
from dotseg.datamodules.nuclei.images.files import find_images
from dotseg.datamodules.pairing import match_files_by_name


def test_find_files_ignores_suffix_case_and_hidden_files(tmp_path):
    for name in ("b.1.PNG", "a.nii.gz", "._a.nii.gz", "notes.txt"):
        (tmp_path / name).touch()
    assert list(find_files([tmp_path, tmp_path / "a.nii.gz"], (".png", ".nii.gz"))) == ["a", "b.1"]


def test_find_files_rejects_duplicate_names(tmp_path):
    for name in ("a.png", "a.tif"):
        (tmp_path / name).touch()
    with pytest.raises(DotsegError, match=r"a\.png and .*a\.tif share the name"):
        find_files([tmp_path], (".png", ".tif"))


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_find_images_searches_recursively_and_logs_skipped_files(tmp_path, caplog):
    caplog.set_level("INFO", "dotseg")
    create_files(
        tmp_path, "a.png", "b.BMP", "day2/a.qptiff", "day2/x/c.czi", "notes.txt", "masks/a.png", "__MACOSX/a.png"
    )
    create_files(tmp_path, "results/.dotseg/record.json", "results/a.tif", "run/run.json", "run/a.jpg")
    unsupported_names = [f"{number}.xyz" for number in range(9)]
    create_files(tmp_path, *unsupported_names)
    (tmp_path / "day2/loop").symlink_to(tmp_path)
    assert list(find_images([tmp_path], excluded_directories=[tmp_path / "masks"])) == ["a", "b", "day2/a", "day2/x/c"]
    assert all(str(tmp_path / name) in caplog.text for name in (*unsupported_names, "results", "run"))
    assert "notes" not in caplog.text


@pytest.mark.parametrize(
    ("inputs", "annotations", "expected"),
    [
        (["x.ome", "y"], ["x", "Y.png_mask"], {"x.ome": "x", "y": "Y.png_mask"}),
        (
            ["day1/a", "day2/a", "day2/b"],
            ["day2/a", "day1/a", "b"],
            {"day1/a": "day1/a", "day2/a": "day2/a", "day2/b": "b"},
        ),
        (["a", "day2/a"], ["a"], {"a": "a"}),
        (["co\u0302lon/e\u0301"], ["C\xd4LON/\xe9"], {"co\u0302lon/e\u0301": "C\xd4LON/\xe9"}),
        (["a", "b"], ["a_cp_masks", "b_RoiSet"], {"a": "a_cp_masks", "b": "b_RoiSet"}),
        (["a"], ["old/a", "a"], {"a": "a"}),
        (["a", "A", "a_mask"], ["A", "a_mask"], {"A": "A", "a_mask": "a_mask"}),
    ],
)
def test_match_files_by_name_selects_closest_name(inputs, annotations, expected):
    matched = match_files_by_name(
        dict.fromkeys(inputs), {name: name for name in annotations}, "mask", Path(), require_all=False
    )
    assert matched == expected


@pytest.mark.parametrize(
    ("annotations", "cause"), [(["a"], "may mean day1/a or day2/a"), (["day1/a", "day3/a"], "day3/a fits no input")]
)
def test_match_files_by_name_rejects_ambiguous_and_misspelt_names(annotations, cause):
    with pytest.raises(DotsegError, match=cause):
        match_files_by_name(
            dict.fromkeys(["day1/a", "day2/a"]), {n: n for n in annotations}, "mask", Path(), require_all=False
        )


def test_dangling_symlink_is_listed_and_fails_only_when_opened(tmp_path):
    create_files(tmp_path, "a.png")
    link = tmp_path / "b.png"
    link.symlink_to("missing.png")
    assert find_files([tmp_path, link], (".png",)) == {"a": tmp_path / "a.png", "b": link}
    assert list(find_images([tmp_path])) == ["a", "b"]
    check_link_target(tmp_path / "a.png")
    with pytest.raises(DotsegError, match=r"b\.png: is a link to a missing file"):
        check_link_target(link)


@pytest.mark.parametrize("marker", [".dotseg/record.json", "run.json", f"replaced/1/{SET_ASIDE_MARKER}"])
def test_replaced_files_are_skipped(tmp_path, marker):
    create_files(tmp_path, "a.tif", "replaced/1/a.tif", marker)
    assert list(find_files([tmp_path], (".tif",))) == ["a"]


def test_skip_output_directories_keeps_them_only_if_named_alone(tmp_path):
    create_files(tmp_path, "a.png", "day2/b.png", "results/.dotseg/record.json", "run/run.json")
    assert skip_output_directories(sorted(tmp_path.iterdir())) == [tmp_path / "a.png", tmp_path / "day2"]
    assert list(find_images([tmp_path / "a.png", tmp_path / "results"])) == ["a"]
    assert skip_output_directories([tmp_path / "results"]) == [tmp_path / "results"]


def test_user_directory_named_replaced_is_searched(tmp_path):
    create_files(tmp_path, "replaced/a.tif")
    assert list(find_files([tmp_path], (".tif",))) == ["replaced/a"]


def test_find_images_skips_label_images_beside_their_images(tmp_path, caplog):
    label_names = ("well_0_masks.tif", "well_0_cp_masks.png", "B.ome-Labels.ome.tif")
    create_files(tmp_path, "well_0.tif", "b.ome.tif", "face_mask.png", "other/well_0_mask.png", *label_names)
    assert list(find_images([tmp_path])) == ["b.ome", "face_mask", "other/well_0_mask", "well_0"]
    assert all(name in caplog.text for name in label_names)
    assert list(find_images([tmp_path / "well_0_masks.tif"])) == ["well_0_masks"]
