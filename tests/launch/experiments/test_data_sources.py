import hashlib
import json
import shutil
import tarfile
import zipfile

import pytest

from dotseg.datamodules.decode_cache import DecodeCache
from dotseg.datamodules.nuclei import pannuke
from dotseg.datamodules.volumes import decathlon
from dotseg.launch.config.base import merge_config
from dotseg.launch.config.nuclei import StudyConfig
from dotseg.launch.config.volumes import SweepConfig
from dotseg.launch.experiments.nuclei.data import locate_study_data
from dotseg.launch.experiments.nuclei.study import open_study
from dotseg.launch.experiments.volumes.data import locate_sweep_data
from dotseg.launch.experiments.volumes.sweep import open_sweep


def compute_checksum(path):
    return "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def cache(tmp_path, write_fold, monkeypatch):
    """A cache directory with a fold 1 that has the published checksum."""
    directory = tmp_path / "cache"
    directory.mkdir()
    write_fold(directory, 1, count=2)
    monkeypatch.setitem(pannuke.CHECKSUMS, 1, compute_checksum(directory / "fold_1.zip"))
    return directory


def load_images(cache, data=None, split="paper"):
    return locate_study_data(data, cache, split).load_images(channel=None)


def add_image(directory, private_image):
    for name in ("images", "labels"):
        shutil.copy(private_image.parents[1] / name / private_image.name, directory / name / "fold1_0002.png")


def swap_image(directory, private_image):
    shutil.copy(private_image, directory / "images/fold1_0001.png")


def link_image(directory, private_image):
    (directory / "images/fold1_0001.png").unlink()
    (directory / "images/fold1_0001.png").symlink_to(private_image)


def rename_class(directory, _):
    path = directory / "labels/fold1_0001.csv"
    path.write_text(path.read_text().replace("neoplastic", "smith") + "\n")


def remove_digests(directory, _):
    """Leave the record that version 0.2 wrote."""
    record = json.loads((directory / "stage.json").read_bytes())
    (directory / "stage.json").write_text(json.dumps(record | {"result": {}}))


@pytest.mark.parametrize("modify", [add_image, swap_image, link_image, rename_class, remove_digests])
def test_modified_conversion_is_private(cache, tissue, modify):
    assert load_images(cache).is_public
    assert load_images(cache).is_public
    modify(cache / "converted-fold1", min(tissue.glob("images/*")))
    assert not load_images(cache).is_public


def test_files_present_before_the_conversion_are_not_recorded_as_public(cache, tissue):
    for name in ("images", "labels"):
        (cache / "converted-fold1" / name).mkdir(parents=True)
    add_image(cache / "converted-fold1", min(tissue.glob("images/*")))
    assert not load_images(cache).is_public


def test_only_a_copy_with_the_published_checksum_is_public(cache, tmp_path):
    copy_directory = shutil.copytree(cache, tmp_path / "copy")
    assert load_images(cache, copy_directory).is_public
    zipfile.ZipFile(cache / "fold_1.zip").extractall(tmp_path / "unpacked")
    assert not load_images(cache, tmp_path / "unpacked").is_public


def test_private_archive_in_the_cache_does_not_replace_the_public_conversion(cache, write_fold):
    public_image = load_images(cache).test[0].image_path
    public_bytes = public_image.read_bytes()
    write_fold(cache, 1, count=3)
    images = load_images(cache)
    assert not images.is_public
    assert images.test[0].image_path.parent != public_image.parent
    assert public_image.read_bytes() == public_bytes


def test_split_is_private_if_any_fold_is(cache, write_fold):
    write_fold(cache, 3, count=2)
    assert not load_images(cache, split="official-1").is_public


@pytest.mark.parametrize(
    ("tracking", "expected"),
    [({}, (True, True)), ({"share_images": False}, (False, True)), ({"share_files": False}, (True, False))],
)
def test_public_study_shares_unless_disabled(tmp_path, tracking, expected):
    data = locate_study_data(None, tmp_path / "cache", "paper", tmp_path / "generated")
    study = open_study(data, tmp_path, merge_config(StudyConfig(), {"tracking": tracking}), DecodeCache())
    _, (seed_study,) = study.create_seed_studies("pipeline")
    job = seed_study.create_job("run", None, seed_study.config, lambda config: config.tracking.model_dump(), {})
    job_settings = job.compute_result(study.config.hardware)
    assert (job_settings["share_images"], job_settings["share_files"]) == expected


def test_task07_is_public_until_a_split_is_added_beside_it(tmp_path, scans, monkeypatch):
    archive = tmp_path / decathlon.ARCHIVE
    with tarfile.open(archive, "w") as tar:
        for path in [*scans.glob("images/*"), *scans.glob("labels/*")]:
            tar.add(path, f"Task07_Pancreas/{path.parent.name}Tr/{path.name}")
            tar.add(__file__, f"Task07_Pancreas/{path.parent.name}Tr/._{path.name}")
    monkeypatch.setattr(decathlon, "CHECKSUM", compute_checksum(archive))
    sweep = open_sweep(locate_sweep_data(tmp_path, tmp_path / "cache"), tmp_path, SweepConfig(), [], DecodeCache())
    assert (len(sweep.train_cases), len(sweep.test_cases)) == (5, 1)
    assert sweep.config.tracking.share_images is True

    (tmp_path / "cache/Task07_Pancreas/train").symlink_to(scans)
    assert not locate_sweep_data(tmp_path, tmp_path / "cache").prepare().is_public


def test_generated_data_is_reused_but_added_files_are_moved_aside(tmp_path):
    source = locate_sweep_data(None, tmp_path / "cache", tmp_path / "generated")
    source.prepare()
    source.prepare()
    assert not (tmp_path / "replaced").exists()

    (tmp_path / "generated/images/smith.nii.gz").write_text("private")
    assert source.prepare().is_public
    assert not (tmp_path / "generated/images/smith.nii.gz").exists()
    assert (tmp_path / "replaced/generated-1/images/smith.nii.gz").read_text() == "private"
