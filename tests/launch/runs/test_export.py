import json
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest

import dotseg
from dotseg.launch.annotate import commands
from dotseg.launch.runs.model_file import get_extracted_directory
from dotseg.launch.runs.stored_model import STARTER_PATH


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def copy_with_edited_member(source, destination, name, edit_json):
    members = read_members(source)
    document = json.loads(members[name])
    edit_json(document)
    with zipfile.ZipFile(destination, "w") as archive:
        for member_name, content in (members | {name: json.dumps(document)}).items():
            archive.writestr(member_name, content)
    return destination


def test_model_file_predicts_like_its_run_and_contains_no_names(cli, either_run, tissue, tmp_path):
    file, image = tmp_path / "model.dotseg", tissue / "images/tissue_0_0.png"
    cli("export", either_run, "--out", file)
    expected, actual = dotseg.load(either_run).predict(image), dotseg.load(file).predict(image)
    assert expected.labels.any()
    assert np.array_equal(expected.labels, actual.labels)
    assert expected.summary == actual.summary
    content = b"".join(read_members(file).values())
    assert not any(word in content for word in (b"tissue_0", str(tmp_path.parent).encode(), b"JFIF", b"site-packages"))
    assert "is there already" in cli("export", either_run, "--out", file, status=1).err


def test_volume_model_file_predicts_and_can_be_fine_tuned(cli, scans, tmp_path):
    tiny = {"tracking": {"mode": "disabled"}, "default": {"width": 4, "steps": 3, "networks": 2}}
    dotseg.train("volume", scans / "images", scans / "grids", out=tmp_path / "run", **tiny)
    cli("export", tmp_path / "run", "--out", file := tmp_path / "model.dotseg")
    scan = scans / "images/scan_0_0.nii.gz"
    (file_row,) = dotseg.predict(file, scan, out=tmp_path / "a")
    (run_row,) = dotseg.predict(tmp_path / "run", scan, out=tmp_path / "b")
    assert file_row | {"model": ""} == run_row | {"model": ""}
    assert b"scan_0" not in b"".join(read_members(file).values())
    assert dotseg.train("volume", scans / "images", scans / "grids", out=tmp_path / "on", start=file, **tiny) == {}
    assert "not a volume model" in cli("volume", "predict", "starter", scan, "--out", tmp_path / "c", status=1).err


def test_model_file_that_could_run_code_is_rejected(cli, paper_run, tmp_path):
    cli("export", paper_run, "--out", file := tmp_path / "model.dotseg")
    touch = {"type": "os.system", "command": f"touch {tmp_path / 'ran'}"}
    for source, name, change in [
        (file, "mmdet_config.json", lambda config: config["model"].update(neck=touch)),
        (file, "mmdet_config.json", lambda config: config.update(custom_imports={"imports": ["this"]})),
        (STARTER_PATH, "model.json", lambda spec: spec["architecture"].update(name=f"local-dir:{tmp_path}")),
        (STARTER_PATH, "model.json", lambda spec: spec["architecture"].update(options={"checkpoint_path": "a.pth"})),
    ]:
        with pytest.raises(dotseg.DotsegError, match="could run code"):
            dotseg.load(copy_with_edited_member(source, tmp_path / "changed.dotseg", name, change))
    assert not (tmp_path / "ran").exists()


def test_newer_or_truncated_model_file_is_named(tmp_path):
    with pytest.raises(dotseg.DotsegError, match=r"new\.dotseg: was written by a newer"):
        dotseg.load(
            copy_with_edited_member(
                STARTER_PATH, tmp_path / "new.dotseg", "dotseg.json", lambda head: head.update(format=3)
            )
        )
    (tmp_path / "cut.dotseg").write_bytes(STARTER_PATH.read_bytes()[:99_999])
    with pytest.raises(dotseg.DotsegError, match=r"cut\.dotseg: cannot be read"):
        dotseg.load(tmp_path / "cut.dotseg")


def test_changed_model_file_replaces_its_extracted_directory(tmp_path):
    directories = []
    for min_score in (0.3, 0.4):
        file = copy_with_edited_member(
            STARTER_PATH, tmp_path / "model.dotseg", "config.yaml", lambda v, s=min_score: v.update(min_score=s)
        )
        assert dotseg.load(file).min_score == min_score
        directories.append(get_extracted_directory(file))
    assert [directory.exists() for directory in directories] == [False, True]


def test_annotate_reports_that_an_existing_run_overrides_from(cli, nuclei_run, tissue, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "run_in_background", lambda work: nullcontext())
    monkeypatch.setattr(commands, "serve_page", lambda *_: None)
    printed = cli(
        "nuclei", "annotate", tissue / "images", tmp_path / "clicks", "--from", "starter", "--out", nuclei_run
    ).out
    assert "has a model already, which goes on learning; to start from starter again" in printed
