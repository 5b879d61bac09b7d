"""The roles of shapes beside the clicks, on a 200x100 image."""

import json
from pathlib import Path

import numpy as np
import pytest
import roifile
import shapely
from shapely.geometry import mapping

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.clicks.files import read_corrected_nuclei
from dotseg.datamodules.nuclei.directory import attach_annotations

SHAPE = (100, 200)
LEFT, RIGHT = shapely.box(0, 0, 50, 50), shapely.box(100, 0, 200, 100)
POINTS = shapely.MultiPoint([(10.5, 10.5), (30.5, 20.5)])


def make_feature(shape, name=None, kind="annotation", **geometry):
    properties = {"objectType": kind} | ({"classification": {"name": name}} if name else {})
    return {"type": "Feature", "geometry": mapping(shape) | geometry, "properties": properties}


def read_clicks_and_area(directory, content, name="a.geojson"):
    """Write `content`, and return its classes by click position and its annotated area."""
    if content is not None:
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    (annotated_image,) = attach_annotations({"a": Path("a.png")}, directory / name, None)
    clicks = annotated_image.annotations.to_clicks(SHAPE)
    classes_by_point = dict(zip(map(tuple, clicks.points_xy.tolist()), clicks.classes, strict=True))
    return classes_by_point, annotated_image.get_annotated_mask(SHAPE).sum()


@pytest.mark.parametrize(
    ("other", "area"),
    [
        (make_feature(RIGHT, "Tumor"), 2500),
        (make_feature(shapely.box(0, 0, 200, 100), "Tumor"), 2500),
        (make_feature(RIGHT, "Ignore*"), 2500),
        (make_feature(RIGHT, kind="tmaCore"), 2500),
        (make_feature(RIGHT, kind="tile"), 2500),
        (make_feature(shapely.box(40, 40, 60, 60), "Ignore*"), 2400),
        (make_feature(RIGHT, "Region*"), 12_500),
        (make_feature(RIGHT), 12_500),
    ],
)
def test_only_plain_regions_less_ignored_ones_are_annotated(tmp_path, other, area):
    assert read_clicks_and_area(tmp_path, [make_feature(LEFT), make_feature(POINTS), other])[1] == area


def test_anatomical_shape_is_annotated_only_if_clicked(tmp_path):
    assert (
        read_clicks_and_area(
            tmp_path, [make_feature(LEFT, "Tumor"), make_feature(POINTS), make_feature(RIGHT, "Stroma")]
        )[1]
        == 2500
    )
    with pytest.raises(DotsegError, match=r"the 'Tumor' polygon from x=100, y=0 .*a\.geojson: holds no click"):
        read_clicks_and_area(tmp_path, [make_feature(RIGHT, "Tumor")])


def make_nucleus(x, y, name, kind="detection"):
    return make_feature(shapely.box(x - 3, y - 3, x + 4, y + 4), name, kind)


def test_corrected_detections_become_clicks_within_regions(tmp_path):
    kept = [
        make_nucleus(10, 10, "a"),
        make_nucleus(20, 40, "b"),
        make_nucleus(40, 40, "b", "cell"),
        make_nucleus(150, 50, "a"),
    ]
    corrections = [make_feature(POINTS, "c"), make_nucleus(40, 10, "d", "annotation")]
    within = {(10, 10): "c", (30, 20): "c", (20, 40): "b", (40, 40): "b", (40, 10): "d"}
    assert read_clicks_and_area(tmp_path, [*kept, *corrections, make_feature(LEFT)]) == (within, 2500)
    assert read_clicks_and_area(tmp_path, [*kept, *corrections]) == (within | {(150, 50): "a"}, 20_000)


def test_detections_are_dropped_when_majority_is_clicked(tmp_path):
    content = [
        make_nucleus(10, 10, "a"),
        make_nucleus(30, 20, "a"),
        make_nucleus(80, 80, "false"),
        make_feature(POINTS, "c"),
    ]
    assert read_clicks_and_area(tmp_path, content)[0] == {(10, 10): "c", (30, 20): "c"}


@pytest.mark.parametrize(
    "shape",
    ['<polygon label="done" points="0,0;50,0;50,50;0,50"/>', '<box label="x" xtl="0" ytl="0" xbr="50" ybr="50"/>'],
)
def test_cvat_shapes_are_regions_and_untouched_images_are_unannotated(tmp_path, shape):
    images = f'<image name="a.png" width="200" height="100">{shape}<points label="n" points="10,10"/></image>'
    images += '<image name="b.png" width="200" height="100"/>'
    assert read_clicks_and_area(tmp_path, f"<annotations>{images}</annotations>", "all.xml") == ({(10, 10): "n"}, 2500)
    assert len(attach_annotations({"a": Path("a.png"), "b": Path("b.png")}, tmp_path, None)) == 1


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("polygonlabels", {"points": [[0, 0], [25, 0], [25, 50], [0, 50]], "polygonlabels": ["done"]}),
        ("rectangle", {"x": 25, "y": 0, "width": 25, "height": 50, "rotation": 90}),
    ],
)
def test_label_studio_shapes_are_regions_and_linked_result_gives_class(tmp_path, kind, value):
    results = [("1", kind, value), ("2", "keypoint", {"x": 5, "y": 10}), ("2", "labels", {"labels": ["tumour"]})]
    size = {"original_width": 200, "original_height": 100}
    annotation = {"result": [{"id": id_, "type": type_, "value": fields, **size} for id_, type_, fields in results]}
    task = {"data": {"image": "a.png"}, "annotations": [annotation]}
    assert read_clicks_and_area(tmp_path, [task], "all.json") == ({(10, 10): "tumour"}, 2500)


def test_points_on_two_planes_raise_in_every_format(tmp_path):
    rois = [roifile.ImagejRoi.frompoints([(3, 4)], name=str(z), z=z) for z in (0, 1)]
    for roi in rois:
        roi.roitype = roifile.ROI_TYPE.POINT
    roifile.roiwrite(tmp_path / "a.zip", rois)
    files = {
        "a.zip": None,
        "a.geojson": [make_feature(POINTS, plane={"c": -1, "z": z, "t": 0}) for z in (1, 2)],
        "a.json": [make_feature(POINTS), make_feature(POINTS, plane={"c": -1, "z": 0, "t": 1})],
        "a.csv": "X,Y,Frame\n1,1,1\n1,1,2\n",
    }
    for name, content in files.items():
        with pytest.raises(DotsegError, match=f"{name}: has points on 2 planes"):
            read_clicks_and_area(tmp_path, content, name)


@pytest.mark.parametrize(
    ("column", "cells", "classes"),
    [
        ("Label", "a b a b b", {"a", "b"}),
        ("label", "1 2 1 1 2", {"1", "2"}),
        ("cell_type", "a b a b b", {"a", "b"}),
        ("label", "1 2 3 4 5", {"nucleus"}),
        ("Label", "a.tif:1 a.tif:1 a.tif:2 a.tif:2 a.tif:2", {"nucleus"}),
    ],
)
def test_label_column_gives_classes_unless_it_has_ids_or_titles(tmp_path, column, cells, classes):
    table = f"x,y,{column}\n" + "".join(f"{x},1,{cell}\n" for x, cell in enumerate(cells.split()))
    assert set(read_clicks_and_area(tmp_path, table, "a.csv")[0].values()) == classes


def test_unknown_categorical_column_raises(tmp_path):
    with pytest.raises(DotsegError, match="its column 'sort' may hold classes"):
        read_clicks_and_area(
            tmp_path,
            "x,y,sort\n" + "".join(f"{x},1,{name}\n" for x, name in enumerate(np.repeat(["a", "b"], 3))),
            "a.csv",
        )


def nest_features(parent, *children):
    return parent | {"properties": parent["properties"] | {"childObjects": list(children)}}


def test_nested_objects_are_read_once_at_any_depth(tmp_path):
    points = make_feature(POINTS, "c") | {"id": "17c4"}
    cell = nest_features(make_nucleus(40, 40, "b", "cell"), make_nucleus(46, 46, "spot"))
    core = nest_features(make_feature(RIGHT, kind="tmaCore"), nest_features(make_feature(LEFT), points, cell))
    root = nest_features({"type": "Feature", "properties": {"objectType": "root"}}, core)
    expected = ({(10, 10): "c", (30, 20): "c", (40, 40): "b"}, 2500)
    assert read_clicks_and_area(tmp_path, root) == expected
    assert read_clicks_and_area(tmp_path, [core, points]) == expected
    (annotated_image,) = attach_annotations({"a": Path("a.png")}, tmp_path, None)
    assert len(annotated_image.annotations.classes) == 3


@pytest.mark.parametrize("ignored_class", ["Ignore*", "ignore", "Tumor: Artefact*"])
def test_points_and_detections_of_ignored_classes_are_dropped(tmp_path, caplog, ignored_class):
    ignored = [make_feature(shapely.Point(70, 70), ignored_class), make_nucleus(90, 90, ignored_class)]
    expected = ({(10, 10): "c", (30, 20): "c"}, 20_000)
    assert read_clicks_and_area(tmp_path, [make_feature(POINTS, "c"), *ignored]) == expected
    assert "are skipped: 2 of 4" in caplog.text
    assert read_clicks_and_area(tmp_path, f"x,y,class\n70,70,{ignored_class}\n10,10,c\n30,20,c\n", "a.csv") == expected


def make_discs(count, radius_px=5):
    return [shapely.Point(10.5 + 15 * index, 20.5).buffer(radius_px) for index in range(count)]


@pytest.mark.parametrize("count", [1, 3, 12])
def test_nuclei_drawn_as_annotations_equal_detections(tmp_path, count):
    for regions in ([], [make_feature(shapely.box(0, 0, 200, 50))]):
        detections = [make_feature(disc, "t", "detection") for disc in make_discs(count)]
        annotations = [make_feature(disc, "t") for disc in make_discs(count)]
        expected = read_clicks_and_area(tmp_path, [*detections, *regions])
        assert len(expected[0]) == count
        assert read_clicks_and_area(tmp_path, [*annotations, *regions]) == expected


def test_large_nucleus_among_small_outlines_is_not_region(tmp_path):
    outlines = [*make_discs(6), shapely.Point(150.5, 60.5).buffer(25)]
    classes_by_point, area = read_clicks_and_area(tmp_path, [make_feature(outline) for outline in outlines])
    assert (len(classes_by_point), area) == (7, 20_000)


def test_small_rectangles_beside_clicks_remain_regions(tmp_path):
    rectangles = [make_feature(shapely.box(x, 60, x + 20, 80)) for x in range(0, 180, 30)]
    classes_by_point, area = read_clicks_and_area(tmp_path, [make_feature(LEFT), make_feature(POINTS), *rectangles])
    assert (len(classes_by_point), area) == (2, 2500 + 6 * 400)


def test_imagej_outlines_are_nuclei_with_their_class_property(tmp_path):
    rois = [
        roifile.ImagejRoi.frompoints(shapely.get_coordinates(disc), name=str(index))
        for index, disc in enumerate(make_discs(2))
    ]
    rois[1].props = "class: tumour\n"
    ignored = roifile.ImagejRoi(roitype=roifile.ROI_TYPE.RECT, left=100, right=110, bottom=10, name="Ignore-1")
    roifile.roiwrite(tmp_path / "a_rois.zip", [*rois, ignored])
    assert read_clicks_and_area(tmp_path, None, "a_rois.zip") == ({(10, 20): "nucleus", (25, 20): "tumour"}, 19_900)


def test_read_corrected_nuclei_returns_outlines_classes_and_added_points(tmp_path):
    detection = make_nucleus(10, 10, "e\u0301")
    detection["properties"]["name"] = "7"
    region = nest_features(make_feature(RIGHT), make_nucleus(150, 50, None), make_nucleus(160, 50, "Ignore*"))
    features = [detection, region, make_nucleus(60, 60, "b", "annotation"), make_feature(POINTS, "c")]
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    nuclei = [(area.name, area.label, area.shape.area) for area in read_corrected_nuclei(tmp_path / "a.geojson")]
    assert nuclei == [("7", "\xe9", 49), ("", "nucleus", 49), ("", "b", 49), ("", "c", 0)]
