import numpy as np
import pytest
from PIL import Image

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.masks import read_labels, read_nuclei

Y, X = np.mgrid[:128, :128]
DISCS = np.where((Y % 32 - 16) ** 2 + (X % 32 - 16) ** 2 < 64, Y // 32 * 4 + X // 32 + 1, 0).astype(np.uint8)


def save_labels(directory, labels):
    Image.fromarray(labels).save(directory / "a.png")
    return directory / "a.png"


@pytest.mark.parametrize(
    "mask", [DISCS > 0, np.uint8(255) * (DISCS > 0), (DISCS + 2) // 3, np.uint8(255) * np.isin(DISCS, (1, 16))]
)
def test_read_nuclei_rejects_binary_and_semantic_masks(tmp_path, mask):
    with pytest.raises(DotsegError, match=r"a\.png: the value \d+ covers \d+ separate nuclei"):
        read_nuclei(save_labels(tmp_path, mask))


def test_read_nuclei_accepts_occluded_nucleus_in_two_pieces(tmp_path):
    labels = DISCS.copy()
    labels[:, 15:17] = 0
    assert len(read_nuclei(save_labels(tmp_path, labels))[0]) == 16


def test_read_labels_returns_palette_indices_and_rejects_rgb(tmp_path):
    image = Image.fromarray(DISCS)
    image.putpalette(bytes(range(255, 0, -1)))
    image.save(tmp_path / "palette.png")
    assert np.array_equal(read_labels(tmp_path / "palette.png"), DISCS)
    with pytest.raises(DotsegError, match=r"a\.png.*one channel"):
        read_labels(save_labels(tmp_path, np.dstack([DISCS] * 3)))


@pytest.mark.parametrize("header", ["ID;Class", "label;class", "id;label", "Instance_ID;Cell type"])
def test_read_nuclei_takes_classes_from_adjacent_table(tmp_path, header):
    path = save_labels(tmp_path, np.array([[70, 0, 3]], np.uint8))
    (tmp_path / "a.csv").write_text(f"{header}\n70;b\n3;a\n")
    assert [(n.x, n.category) for n in read_nuclei(path)[0]] == [(2, "a"), (0, "b")]
    (tmp_path / "a.csv").write_text(f"{header}\n3;a\n")
    with pytest.raises(DotsegError, match=r"a\.csv: has no row for id 70"):
        read_nuclei(path)
