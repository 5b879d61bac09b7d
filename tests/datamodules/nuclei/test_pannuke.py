import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import Image

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import build_label_image
from dotseg.datamodules.nuclei import pannuke
from dotseg.datamodules.nuclei.directory import match_images_with_labels
from dotseg.datamodules.splits import split_80_20


@pytest.mark.parametrize("unpacked", [False, True])
def test_convert_fold_keeps_every_patch_with_bounded_memory(tmp_path, write_fold, unpacked):
    images, labels = write_fold(tmp_path, 2, count=40)
    if unpacked:
        zipfile.ZipFile(tmp_path / "fold_2.zip").extractall(tmp_path / "copy")
    source = pannuke.find_fold(tmp_path / "copy" if unpacked else tmp_path, 2)

    tracemalloc.start()
    written_paths = pannuke.convert_fold(source, 2, tmp_path / "out")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak_bytes < 3 * images.nbytes / 4  # a quarter of the two arrays
    assert sorted(written_paths) == sorted((tmp_path / "out").rglob("*.*"))
    converted_images = match_images_with_labels(tmp_path / "out/images", tmp_path / "out/labels")
    for converted, image, truth in zip(converted_images, images, labels, strict=True):
        nuclei = converted.read_with_nuclei()[1]
        read_labels = build_label_image(nuclei, truth.shape)
        true_ids = [truth[nucleus.window][nucleus.mask][0] for nucleus in nuclei]
        assert [nucleus.category for nucleus in nuclei] == [pannuke.CLASSES[true_id % 5] for true_id in true_ids]
        assert pannuke.read_tissue_types(converted)[converted.name] == "Breast"
        assert np.array_equal(Image.open(converted.image_path), image)
        assert (
            len(set(zip(read_labels.flat, truth.flat, strict=True))) == len(np.unique(truth)) == read_labels.max() + 1
        )


def test_merge_channels_identifies_instances_by_channel_and_id():
    mask = np.zeros((1, 8, 6))
    mask[0, [0, 1, 2, 6], 0] = 3517  # in two pieces
    mask[0, 2:4, 4] = 3517  # another class, which shares a pixel with the first
    mask[0, [0, 7], 5] = 1  # the background channel disagrees
    assert build_label_image(pannuke.merge_channels(mask), (1, 8)).tolist() == [[1, 1, 2, 2, 0, 0, 1, 0]]


def test_truncated_archive_is_named_in_the_error(tmp_path, write_fold):
    write_fold(tmp_path, 1)
    archive = tmp_path / "fold_1.zip"
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(DotsegError, match=r"fold_1\.zip: cannot be read"):
        pannuke.convert_fold(archive, 1, tmp_path / "out")


def test_paper_split_has_the_published_sizes_and_is_shuffled():
    train, test = split_80_20(range(2656))
    assert (len(train), len(test), len({*train, *test})) == (2125, 531, 2656)
    assert test[0] < 50 and test[-1] > 2600  # noqa: PT018


def test_official_splits_use_different_folds(tmp_path, write_fold):
    for fold in (1, 2, 3):
        write_fold(tmp_path, fold, count=2)
        pannuke.convert_fold(tmp_path / f"fold_{fold}.zip", fold, tmp_path / str(fold))
    splits = [pannuke.load_split(f"official-{n}", lambda fold: tmp_path / str(fold)) for n in (1, 2, 3)]
    assert [[images[0].image_path.name[4] for images in split] for split in splits] == [
        ["1", "3"],
        ["2", "3"],
        ["3", "1"],
    ]
