"""The files of `--regions`, on a 200x100 image."""

import gzip
import json
import zipfile

import cv2
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from shapely.geometry import mapping

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.clicks.shape_roles import build_regions
from dotseg.datamodules.nuclei.region_files import find_region_sources, read_regions
from dotseg.datamodules.nuclei.study_regions import build_named_regions

IMAGE = np.zeros((100, 200, 3), np.uint8)
LEFT = shapely.box(10, 10, 50, 60)
RIGHT = shapely.box(120, 10, 180, 60)
DISC = cv2.circle(np.zeros((100, 200), np.uint8), (100, 50), 40, 255, -1)
FRAME = {
    "type": "Polygon",
    "coordinates": [[(2, 1), (8, 1), (8, 5), (2, 5), (2, 1)], [(4, 2), (5, 2), (5, 3), (4, 3), (4, 2)]],
}
FEATURE = {"type": "Feature", "geometry": FRAME, "properties": None}


def make_feature(shape, name=None, class_name=None, **properties):
    classification = {"name": class_name} if class_name else None
    return {"geometry": mapping(shape), "properties": {"name": name, "classification": classification, **properties}}


def write_features(path, *features):
    path.write_text(json.dumps(features))
    return path


def read_named_regions(path):
    return build_named_regions(read_regions(path, IMAGE), IMAGE.shape[:2])


def read_areas_px(path):
    return {name: shape.area for name, shape in read_named_regions(path).shapes.items()}


def save_mask(path, values):
    if path.suffix == ".tif":
        tifffile.imwrite(path, values)
    else:
        Image.fromarray(values).save(path)
    return path


@pytest.mark.parametrize("content", [FRAME, FEATURE, [FEATURE], {"type": "FeatureCollection", "features": [FEATURE]}])
def test_polygon_with_hole_and_its_mask_give_same_pixels(tmp_path, content):
    expected = np.zeros((6, 7), bool)
    expected[1:5, 2:] = True
    expected[2, 4] = False
    (tmp_path / "a.geojson").write_text(json.dumps(content))
    save_mask(tmp_path / "a.png", expected)
    for name in ("a.geojson", "a.png"):
        regions = build_regions(read_regions(tmp_path / name, IMAGE[:6, :7]))
        assert np.array_equal(regions.rasterise_mask((6, 7)), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", "marks no region"),
        ("{", "cannot be read"),
        ("3", "cannot be read"),
        *(
            (f'{{"type": "Polygon", "coordinates": [[[0,0],[{value},0],[9,9],[0,0]]]}}', "has a shape with the vertex")
            for value in ("Infinity", "NaN", "1e999", "-1e200")
        ),
    ],
)
def test_invalid_region_file_fails_only_its_image(tmp_path, text, cause):
    (tmp_path / "a.geojson").write_text(text)
    write_features(tmp_path / "b.geojson", make_feature(LEFT))
    sources = find_region_sources(tmp_path, {name: tmp_path / f"{name}.png" for name in "ab"})
    assert [area.shape.area for area in sources["b"].read().areas] == [2000]
    with pytest.raises(DotsegError, match=f"a.geojson: {cause}"):
        sources["a"].read()


def test_dangling_and_duplicate_region_files_fail_on_read(tmp_path):
    (tmp_path / "a.geojson").symlink_to("missing")
    write_features(tmp_path / "b.geojson", make_feature(LEFT))
    write_features(tmp_path / "b.json", make_feature(LEFT))
    sources = find_region_sources(tmp_path, {name: tmp_path / f"{name}.png" for name in "ab"})
    for name, cause in (("a", "link to a missing file"), ("b", "both fit")):
        with pytest.raises(DotsegError, match=cause):
            sources[name].read()


def test_unmatched_region_file_raises_only_if_an_image_lacks_regions(tmp_path, caplog):
    for name in ("a", "bb"):
        write_features(tmp_path / f"{name}.geojson", make_feature(LEFT))
    assert list(find_region_sources(tmp_path, {"a": tmp_path / "a.png"})) == ["a"]
    assert "bb.geojson" in caplog.text
    with pytest.raises(DotsegError, match=r"b\.png: no regions .*bb\.geojson fits no input"):
        find_region_sources(tmp_path, {name: tmp_path / f"{name}.png" for name in "ab"})


def test_single_file_belongs_to_single_image_whatever_its_name(tmp_path):
    path = write_features(tmp_path / "tumour.geojson", make_feature(LEFT))
    assert find_region_sources(path, {"a": tmp_path / "a.png"})["a"].path == path


def test_images_and_tables_in_region_directory_are_not_regions(tmp_path):
    images = {name: save_mask(tmp_path / f"{name}.png", IMAGE) for name in "ab"}
    path = write_features(tmp_path / "a.geojson", make_feature(LEFT))
    (tmp_path / "a.csv").write_text("id,class\n1,Tumor\n")
    (tmp_path / "b.csv").write_text("x,y\n1,1\n")
    sources = find_region_sources(tmp_path, images)
    assert list(sources) == ["a"]
    assert sources["a"].read().source == path


def test_one_cvat_file_gives_each_image_its_regions(tmp_path):
    image = '<image name="{}.png" width="200" height="100"><box label="T" xtl="0" ytl="0" xbr="{}" ybr="10"/></image>'
    with zipfile.ZipFile(tmp_path / "task.zip", "w") as archive:
        archive.writestr("annotations.xml", f"<annotations>{image.format('a', 5)}{image.format('b', 7)}</annotations>")
    sources = find_region_sources(tmp_path, {name: tmp_path / f"{name}.png" for name in "ab"})
    assert {name: source.read().areas[0].shape.area for name, source in sources.items()} == {"a": 50, "b": 70}


def test_compressed_geojson_gives_same_regions(tmp_path):
    content = json.dumps([make_feature(LEFT, "Tumor")]).encode()
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("b.geojson", content)
    sources = find_region_sources(tmp_path, {name: tmp_path / f"{name}.png" for name in "ab"})
    assert [read_areas_px(source.path) for source in sources.values()] == [{"Tumor": 2000}] * 2


def test_tma_cores_are_regions_unless_missing(tmp_path):
    cores = [
        make_feature(LEFT, "A-1", objectType="tmaCore", isMissing=False),
        make_feature(RIGHT, "A-2", objectType="tmaCore"),
        make_feature(shapely.box(60, 10, 100, 60), "A-3", objectType="tmaCore", isMissing=True),
    ]
    assert read_areas_px(write_features(tmp_path / "a.geojson", *cores)) == {"A-1": 2000, "A-2": 3000}
    cores[0]["properties"]["childObjects"] = [make_feature(shapely.box(10, 10, 20, 20), class_name="Tumor")]
    path = write_features(tmp_path / "a.geojson", *cores)
    assert read_areas_px(path) == {"A-1": 2000, "A-2": 3000, "Tumor": 100}
    assert [area.label for area in read_regions(path, IMAGE, always_include_cores=False).areas] == ["Tumor"]


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (("1", "Tumor"), ("1", "Stroma"), {"1 (Tumor)": 2000, "1 (Stroma)": 3000}),
        (("1", "Tumor"), ("1", None), {"1 (Tumor)": 2000, "1": 3000}),
        (("1", "Tumor"), ("1", "tumor"), {"1": 5000}),
        (("Tumor", None), (None, "tumor"), {"Tumor": 5000}),
        ((None, "c\xf4lon"), (None, "co\u0302lon"), {"c\xf4lon": 5000}),
        ((None, None), ("Region 1", None), {"region 2": 2000, "Region 1": 3000}),
        ((None, "Region*"), ("exclude", None), {"region 1": 2000}),
    ],
)
def test_shapes_merge_only_if_name_and_class_agree(tmp_path, left, right, expected):
    path = write_features(tmp_path / "a.geojson", make_feature(LEFT, *left), make_feature(RIGHT, *right))
    assert read_areas_px(path) == expected


def test_shape_mostly_outside_image_is_flagged(tmp_path):
    overhanging = make_feature(shapely.box(150, 0, 210, 50), "edge")
    assert read_named_regions(write_features(tmp_path / "a.geojson", overhanging)).flags == []
    outside = make_feature(shapely.box(194, 0, 294, 50), "T")
    (flag,) = read_named_regions(write_features(tmp_path / "a.geojson", make_feature(LEFT, "T"), outside)).flags
    assert flag.startswith("94% of 'T' lies outside the image")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("blurred.png", cv2.GaussianBlur(DISC, (0, 0), 0.8)),
        ("feathered.png", cv2.GaussianBlur(DISC, (0, 0), 3)),
        ("antialiased.png", cv2.resize(cv2.resize(DISC, (1600, 800)), (200, 100), interpolation=cv2.INTER_AREA)),
        ("lossy.jpg", DISC),
        ("probability.tif", cv2.GaussianBlur(DISC / np.float32(255), (0, 0), 2)),
        ("rgb.png", np.dstack([DISC] * 3)),
        ("layer.png", np.dstack([IMAGE, DISC])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_soft_and_painted_masks_give_one_region(tmp_path, name, values):
    expected = {"region 1": pytest.approx(np.count_nonzero(DISC), rel=0.01)}
    assert read_areas_px(save_mask(tmp_path / name, values)) == expected


def test_label_mask_keeps_adjacent_and_thin_regions_but_raises_if_interpolated(tmp_path):
    labels = np.kron(np.arange(50, dtype=np.uint8).reshape(5, 10) * 5, np.ones((20, 20), np.uint8))
    labels[2, 2:12] = 251
    expected = {f"region {5 * index}": 400 for index in range(1, 50)} | {"region 251": 10}
    assert read_areas_px(save_mask(tmp_path / "a.png", labels)) == expected
    with pytest.raises(DotsegError, match="nearest-neighbour"):
        read_areas_px(save_mask(tmp_path / "a.png", cv2.GaussianBlur(labels, (0, 0), 1)))


@pytest.mark.parametrize("size_xy", [(50, 25), (12, 6), (13, 7)])
def test_mask_at_lower_level_is_scaled_to_image(tmp_path, size_xy):
    width, height = size_xy
    mask = np.zeros((height, width), np.uint8)
    mask[2:, 3:] = 1
    regions = read_named_regions(save_mask(tmp_path / "a.png", mask))
    assert regions.union.bounds == pytest.approx((3 * 200 / width, 2 * 100 / height, 200, 100))


@pytest.mark.parametrize("shape_hw", [(50, 50), (90, 180), (200, 400), (50, 25)])
def test_mask_of_unrelated_size_raises(tmp_path, shape_hw):
    with pytest.raises(DotsegError, match=f"is for a {shape_hw[1]}x{shape_hw[0]} image, not 200x100"):
        read_areas_px(save_mask(tmp_path / "a.png", np.ones(shape_hw, np.uint8)))


def format_vertices(tag, *vertices_xy):
    return "".join(f'<{tag} X="{x}" Y="{y}"/>' for x, y in vertices_xy)


def test_asap_groups_are_classes_and_exclusions_are_subtracted(tmp_path):
    template = '<Annotation Name="Annotation 0" Type="{}" PartOfGroup="{}"><Coordinates>{}</Coordinates></Annotation>'
    annotations = [
        template.format("Polygon", "Tumor", format_vertices("Coordinate", (0, 0), (40, 0), (0, 40))),
        template.format("Rectangle", "None", format_vertices("Coordinate", (50, 0), (60, 0), (60, 10), (50, 10))),
        template.format("Spline", "Exclusion", format_vertices("Coordinate", (0, 0), (10, 0), (0, 10))),
        template.format("Measurement", "None", format_vertices("Coordinate", (0, 0), (90, 90))),
    ]
    text = f"<ASAP_Annotations><Annotations>{''.join(annotations)}</Annotations></ASAP_Annotations>"
    (tmp_path / "a.xml").write_text(text)
    assert read_areas_px(tmp_path / "a.xml") == {"Tumor": 750, "region 1": 100}


def test_imagescope_negative_regions_are_holes_and_ellipses_have_two_corners(tmp_path):
    template = '<Region Type="{}" Text="{}" NegativeROA="{}"><Vertices>{}</Vertices></Region>'
    regions = [
        template.format(1, "", 0, format_vertices("Vertex", (0, 0), (40, 0), (40, 40), (0, 40))),
        template.format(0, "", 1, format_vertices("Vertex", (10, 10), (20, 10), (10, 20))),
        template.format(2, "Nodule", 0, format_vertices("Vertex", (100, 0), (140, 20))),
        template.format(4, "ruler", 0, format_vertices("Vertex", (0, 0), (90, 90))),
    ]
    text = f'<Annotations><Annotation Name="Tumor"><Regions>{"".join(regions)}</Regions></Annotation></Annotations>'
    (tmp_path / "a.xml").write_text(text)
    assert read_areas_px(tmp_path / "a.xml") == {"Tumor": 1550, "Nodule": pytest.approx(np.pi * 200, rel=0.01)}


def test_napari_shapes_are_read_as_row_and_column(tmp_path):
    corners_yx = [(9.5, 99.5), (9.5, 179.5), (29.5, 179.5), (29.5, 99.5)]
    rows = [
        f"{index},{shape_type},{vertex},{y},{x}"
        for index, shape_type in enumerate(["rectangle", "ellipse", "path"])
        for vertex, (y, x) in enumerate(corners_yx)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["index,shape-type,vertex-index,axis-0,axis-1", *rows]))
    regions = read_named_regions(tmp_path / "a.csv")
    assert [shape.bounds for shape in regions.shapes.values()] == [pytest.approx((100, 10, 180, 30))] * 2
    assert read_areas_px(tmp_path / "a.csv") == {"region 1": 1600, "region 2": pytest.approx(np.pi * 400, rel=0.01)}
