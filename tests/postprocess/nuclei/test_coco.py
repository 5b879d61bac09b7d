import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import Instance, build_label_image, extract_instances
from dotseg.postprocess.nuclei.formats.coco import (
    CocoImage,
    decode_rle,
    encode_rles,
    merge_coco_files,
    read_coco,
    write_coco,
)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40)).filter(np.any))
def test_rle_matches_pycocotools_and_round_trips(mask):
    masks = [mask, np.ones_like(mask), mask[::-1]]
    for expected, rle in zip(masks, encode_rles(list(map(Instance.from_mask, masks)), mask.shape), strict=True):
        assert rle["counts"] == coco_mask.encode(np.asfortranarray(expected, np.uint8))["counts"].decode()
        assert np.array_equal(build_label_image([decode_rle(rle)], mask.shape), expected)


def test_tiny_ring_and_empty_instances_round_trip(tmp_path):
    labels = np.zeros((12, 20), int)
    labels[0, 0], labels[11, 16:], labels[3:8, 3:8] = 1, 2, 3
    labels[4:7, 4:7] = 0
    path = tmp_path / "coco.json"
    write_coco(
        path, [CocoImage("a.b.png", labels.shape, extract_instances(labels)), CocoImage("empty.png", (5, 5), [])]
    )

    images, stock = read_coco(path), COCO(path)
    assert np.array_equal(build_label_image(images["a.b"].instances, labels.shape), labels)
    assert images["empty"].instances == []
    assert np.array_equal(sum(stock.annToMask(a) * a["id"] for a in stock.anns.values()), labels)
    assert [a["bbox"] for a in stock.anns.values()] == [[0, 0, 1, 1], [16, 11, 4, 1], [3, 3, 5, 5]]


def test_classes_and_ignore_region_round_trip(tmp_path):
    dot = np.ones((1, 1), bool)
    image = CocoImage("a.png", (1, 5), [Instance(0, 0, dot, 1, "b"), Instance(1, 0, dot, 1, "A")], Instance(4, 0, dot))
    write_coco(tmp_path / "coco.json", [image], ["a", "b"])
    read = read_coco(tmp_path / "coco.json")["a"]
    assert [i.category for i in read.instances] == ["b", "a"]
    assert read.to_label_image().tolist() == [[1, 2, 0, 0, -1]]
    assert [(a["category_id"], a["iscrowd"]) for a in COCO(tmp_path / "coco.json").anns.values()] == [
        (2, 0),
        (1, 0),
        (1, 1),
    ]


def test_memory_is_independent_of_image_size(tmp_path):
    instances = [Instance(19 * i, 17 * i, np.ones((9, 9), bool)) for i in range(100)]
    tracemalloc.start()
    write_coco(tmp_path / "coco.json", [CocoImage("large.png", (8000, 8000), instances)])
    read = read_coco(tmp_path / "coco.json")["large"].instances
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [i.box_xyxy for i in read] == [i.box_xyxy for i in instances]
    assert peak < 8000 * 8000 / 10


@pytest.mark.parametrize(
    ("content", "cause"), [("{", "cannot be read"), (json.dumps({"info": {"dotseg_format": 2}}), "newer")]
)
def test_unreadable_file_is_named(tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(DotsegError, match=f"bad.json.*{cause}"):
        read_coco(tmp_path / "bad.json")


def test_merged_files_equal_one_file_of_all_images(tmp_path):
    dot = np.ones((1, 1), bool)
    images = [
        CocoImage("a.png", (2, 5), [Instance(0, 0, dot, 0.5, "b"), Instance(1, 1, dot, 1, "a")]),
        CocoImage("empty.png", (3, 3), []),
        CocoImage("c.png", (1, 5), [Instance(4, 0, dot, 0.25, "c"), Instance(2, 0, dot, 1, "B")]),
    ]
    for image, classes in zip(images, (["a", "b"], [], ["B", "c"]), strict=True):
        write_coco(tmp_path / image.file_name, [image], classes)
    merge_coco_files(tmp_path / "merged.json", [tmp_path / image.file_name for image in images], ["b"])
    write_coco(tmp_path / "expected.json", images, ["b", "a", "c"])
    assert json.loads((tmp_path / "merged.json").read_text()) == json.loads((tmp_path / "expected.json").read_text())
