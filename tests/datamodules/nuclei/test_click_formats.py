"""The same two clicks, at pixels (3, 4) and (199, 49) of a 200x50 image, as each tool saves them."""

import gzip
import json
import zipfile
from pathlib import Path

import pytest
import roifile

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.clicks.files import find_annotations

IMAGES = {"my slide.v2": Path("my slide.v2.png")}
CORNER, CENTRE = [(3.9, 4.1), (199.6, 49.9)], [(3.4, 3.6), (198.6, 49.4)]
CLASSIFIED_POINTS = list(zip(CORNER, "ab", strict=True))


def format_table(header, row, points):
    return "\n".join([header, *(row.format(x=x, y=y, c=c) for (x, y), c in zip(points, "ab", strict=True))])


def make_keypoint(x, y, name):
    value = {"x": x / 2, "y": y * 2, "keypointlabels": [name]}
    return {"type": "keypointlabels", "value": value, "original_width": 200, "original_height": 50}


def format_marker(x, y, name):
    position = f"<MarkerX>{x}</MarkerX><MarkerY>{y}</MarkerY>"
    return f"<Marker_Type><Type>1</Type><Name>{name}</Name><Marker>{position}</Marker></Marker_Type>"


FILES = {
    "all.csv": format_table("Image;X;Y;Class", r"C:\scans\My Slide.v2.PNG;{x};{y};{c}", CENTRE) + "\nother.png;1;1;a",
    "my slide.v2.png-points.tsv": format_table("x\ty\tclass\tname\tcolor\t", "{x}\t{y}\t{c}\tPoints\t-65536\t", CORNER),
    "my slide.v2.tsv": format_table("x\ty\tclass\t", "{x}\t{y}\t{c}\t", CORNER),
    "my slide.v2.geojson": [
        {"geometry": {"type": "Point", "coordinates": CORNER[0]}, "properties": {"classification": {"name": "a"}}},
        {"geometry": {"type": "MultiPoint", "coordinates": CORNER[1:]}, "properties": {"classification": "b"}},
    ],
    "my slide.v2.xls": format_table(" \tArea\tMean\tX\tY\tCounter", "1\t0\t90\t{x}\t{y}\t{c}", CENTRE),
    "my slide.v2.CSV": format_table("index,axis-0,axis-1,class", "0.0,{y},{x},{c}", CENTRE),
    "CellCounter_my slide.v2.xml": "<CellCounter_Marker_File>"
    f"{format_marker(3, 4, 'a')}{format_marker(199, 49, 'b')}</CellCounter_Marker_File>",
    "annotations.xml": '<annotations><image name="d/my slide.v2.jpg" width="200" height="50">'
    '<points label="a" points="3.9,4.1"/><points label="b" points="200,50"/></image></annotations>',
    "project-1.json": [
        {
            "data": {"image": "/data/upload/1/0a1b2c3d-my_slide.v2.png"},
            "annotations": [
                {"result": [make_keypoint(*xy, name) for xy, name in CLASSIFIED_POINTS]},
                {"was_cancelled": True, "result": [make_keypoint(1, 1, "a")]},
            ],
        }
    ],
    "my slide.v2.xml": '<ASAP_Annotations><Annotations><Annotation Name="Annotation 0" Type="Dot" PartOfGroup="a">'
    '<Coordinates><Coordinate Order="0" X="3,9" Y="4,1"/></Coordinates></Annotation>'
    '<Annotation Name="Annotation 1" Type="PointSet" PartOfGroup="b">'
    '<Coordinates><Coordinate Order="0" X="199.6" Y="49.9"/></Coordinates></Annotation></Annotations>'
    '<AnnotationGroups><Group Name="a" PartOfGroup="None"/></AnnotationGroups></ASAP_Annotations>',
    "my slide.v2.annotations": '<Annotations><Annotation Name="a"><Regions><Region Type="Pin">'
    '<Vertices><V X="3" Y="4"/></Vertices></Region></Regions></Annotation><Annotation Name="b"><Regions>'
    '<Region Type="Pin"><Vertices><V X="199" Y="49"/></Vertices></Region></Regions></Annotation></Annotations>',
    "measurements.tsv": format_table(
        "Image\tObject type\tClassification\tCentroid X px\tCentroid Y px\nmy slide.v2.png\tAnnotation\tTumor\t9\t9",
        "my slide.v2.png\tDetection\t{c}\t{x}\t{y}",
        CORNER,
    ),
    "my slide.v2_points.csv": format_table("label,centroid-0,centroid-1,class", "1,{y},{x},{c}", CENTRE),
    "my slide.v2.txt": format_table("Location_Center_X,Location_Center_Y,class", "{x},{y},{c}", CENTRE),
    "keypoints.json": {
        "images": [{"id": 7, "file_name": "my slide.v2.png", "width": 200, "height": 50}],
        "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
        "annotations": [
            {"image_id": 7, "category_id": 1, "keypoints": [3, 4, 2, 0, 0, 0]},
            {"image_id": 7, "category_id": 2, "keypoints": [199, 49, 1]},
        ],
    },
}


def write_sample(directory, name):
    content = FILES[name]
    (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))


def read_clicks(source, shape=(50, 200)):
    clicks = find_annotations(source, IMAGES)["my slide.v2"].to_clicks(shape)
    return clicks.points_xy.tolist(), clicks.classes


@pytest.mark.parametrize("name", FILES)
def test_all_formats_give_same_pixels_and_classes(tmp_path, name):
    write_sample(tmp_path, name)
    assert read_clicks(tmp_path) == read_clicks(tmp_path / name) == ([[3, 4], [199, 49]], ["a", "b"])


@pytest.mark.parametrize("compression", [".gz", ".zip"])
@pytest.mark.parametrize("name", FILES)
def test_compressed_files_give_same_pixels_and_classes(tmp_path, name, compression):
    write_sample(tmp_path, name)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    path = tmp_path / (name + compression)
    if compression == ".gz":
        path.write_bytes(gzip.compress(content))
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"export/{name}", content)
            archive.writestr(f"__MACOSX/export/._{name}", b"\x00")
            archive.writestr("images/other.png", b"\x00")
    assert read_clicks(tmp_path) == read_clicks(path) == ([[3, 4], [199, 49]], ["a", "b"])


def test_archive_members_are_matched_to_images_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("clicks/a.csv", "x,y\n1,2\n")
        archive.writestr("clicks/b.geojson", '{"type": "Point", "coordinates": [3.5, 4.5]}')
        archive.writestr("README.txt", "exported on Monday")
    annotations = find_annotations(tmp_path, {"a": Path("a.png"), "b": Path("b.png")})
    assert {name: item.points_xy.tolist() for name, item in annotations.items()} == {
        "a": [[1.5, 2.5]],
        "b": [[3.5, 4.5]],
    }


@pytest.mark.parametrize("compression", [".gz", ".zip"])
def test_size_limit_applies_after_decompression(tmp_path, monkeypatch, compression):
    monkeypatch.setattr("dotseg.datamodules.tables.MAX_ANNOTATION_BYTES", 1000)
    content = b"x,y\n" + b"1,1\n" * 1000
    path = tmp_path / f"my slide.v2.csv{compression}"
    if compression == ".gz":
        path.write_bytes(gzip.compress(content))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", content)
    assert path.stat().st_size < 1000
    with pytest.raises(DotsegError, match="larger than the limit"):
        read_clicks(tmp_path)


def test_imagej_counters_are_classes_and_area_rois_are_regions(tmp_path):
    points = roifile.ImagejRoi.frompoints(CENTRE, name="points")
    points.roitype = roifile.ROI_TYPE.POINT
    points.counters, points.counter_positions = (
        points.integer_coordinates[:, 0].clip(0, 1).astype("u1"),
        points.integer_coordinates[:, 0].astype("u4") * 0,
    )
    box = roifile.ImagejRoi(roitype=roifile.ROI_TYPE.RECT, left=1, top=2, right=11, bottom=7, name="box")
    roifile.roiwrite(tmp_path / "my slide.v2.zip", [points, box])
    assert read_clicks(tmp_path) == ([[3, 4], [199, 49]], ["0", "1"])
    assert [area.shape.bounds for area in find_annotations(tmp_path, IMAGES)["my slide.v2"].areas] == [(1, 2, 11, 7)]


def test_row_without_coordinates_is_image_without_nuclei(tmp_path):
    (tmp_path / "all.csv").write_text("image,x,y\nmy slide.v2,,\n")
    assert read_clicks(tmp_path) == ([], [])


def test_regions_merge_across_files_but_duplicate_clicks_raise(tmp_path):
    write_sample(tmp_path, "all.csv")
    (tmp_path / "my slide.v2.geojson").write_text('{"type": "Polygon", "coordinates": [[[0,0],[9,0],[9,9],[0,0]]]}')
    (tmp_path / "notes.txt").write_text("clicked on Monday")
    assert len(find_annotations(tmp_path, IMAGES)["my slide.v2"].areas) == 1
    write_sample(tmp_path, "annotations.xml")
    with pytest.raises(DotsegError, match=r"all\.csv and .*annotations\.xml both hold clicks"):
        read_clicks(tmp_path)


@pytest.mark.parametrize("name", ["annotations.xml", "project-1.json", "keypoints.json"])
def test_declared_image_size_mismatch_raises(tmp_path, name):
    write_sample(tmp_path, name)
    with pytest.raises(DotsegError, match="is for a 200x50 image, not 400x100"):
        read_clicks(tmp_path, (100, 400))


@pytest.mark.parametrize("suffix", [".xml", ".json", ".roi", ".zip"])
def test_malformed_file_error_names_file(tmp_path, suffix):
    (tmp_path / f"my slide.v2{suffix}").write_text("{}")
    with pytest.raises(DotsegError, match=rf"v2\{suffix}: cannot be read"):
        read_clicks(tmp_path)
