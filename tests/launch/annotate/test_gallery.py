"""The gallery: its choice of nuclei, its label tables, its page, and its model."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy
from PIL import Image

import dotseg
from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import Instance
from dotseg.datamodules.nuclei.images.files import find_images
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.launch.annotate import gallery_command, gallery_pool
from dotseg.launch.annotate.gallery_choice import fit_gallery_classifier, select_nucleus
from dotseg.launch.annotate.gallery_labels import GalleryLabels
from dotseg.launch.annotate.gallery_pool import PoolTile
from dotseg.launch.annotate.gallery_service import GalleryService
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.routes import Request, create_gallery_router
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.postprocess.nuclei.classifier import NucleusFeatures


def build_features(values):
    return NucleusFeatures(np.asarray(values, np.float32), scipy.sparse.csr_array((len(values), len(values))))


@pytest.fixture
def gallery(nuclei, monkeypatch):
    """The stub project as a gallery, in which a nucleus's only feature is its row."""

    def extract_features(pixels, zoom):
        detections = nuclei.model.detect_candidates(pixels, zoom)
        return detections, build_features([[nucleus.y] for nucleus in detections])

    def open_service(classes=()):
        return GalleryService(ProjectStore(nuclei.clicks), find_images([nuclei.images]), None, NucleiConfig(), classes)

    vars(nuclei.model).update(stored=SimpleNamespace(directory=None), hardware=None, calibration=np.asarray)
    monkeypatch.setattr(
        gallery_pool, "load_feature_extractor", lambda *_: SimpleNamespace(extract_features=extract_features)
    )
    nuclei.open_service = open_service
    nuclei.create_router = create_gallery_router
    return nuclei


def test_selection_spreads_over_images_and_finds_a_rare_class():
    rng = np.random.default_rng(0)
    pixels = [(10 * index + 2, 2) for index in range(100)]
    detections = [Instance.from_mask(np.ones((5, 5), bool), x - 2, 0) for x, _ in pixels]
    rare_pixels = set(pixels[:2])
    tiles = []
    for name in "abcdefghijkl":
        values = rng.normal(size=(100, 6))
        values[:2, :2] += 6
        tiles.append(PoolTile(name, (0, 0, 1000, 10), detections, pixels, build_features(values), np.ones(100, bool)))
    taken, labels, fit = set(), {}, None
    for count in range(48):
        name, pixel = select_nucleus(tiles, taken, fit, rng)
        taken.add((name, pixel))
        labels.setdefault(name, {})[pixel] = "rare" if pixel in rare_pixels else "common"
        if count % 6 == 5:
            fit = fit_gallery_classifier(tiles, labels, ["common", "rare"])
    assert len(taken) == 48
    assert len(labels) == 12
    assert min(map(len, labels.values())) >= 2
    assert fit.label_counts[1] >= 8  # random draws would give 1
    assert fit.errors["rare"].f1 > 0.9


def test_label_table_with_other_columns_is_set_aside(tmp_path):
    content = "X;Y;Class;Area\n3;4;a;50\n"
    (tmp_path / "image.csv").write_text(content)
    labels = GalleryLabels(tmp_path, ["image"])
    labels.write_label("image", (7, 8), "=b")
    assert GalleryLabels(tmp_path, ["image"]).read_all_labels() == {"image": {(3, 4): "a", (7, 8): "=b"}}
    assert (tmp_path / "replaced/1/image.csv").read_text() == content


def test_gallery_refuses_one_class_and_a_directory_of_tiles(gallery):
    with pytest.raises(DotsegError, match="at least two classes"):
        gallery.open_service()
    (gallery.clicks / "a.geojson").write_text("{}")
    with pytest.raises(DotsegError, match=r"a\.geojson.*directory of its own"):
        gallery.open_service(["top", "bottom"])


def test_page_labels_one_nucleus_per_key_and_resumes_after_a_restart(gallery, open_tab):
    tab = open_tab(gallery.serve(classes=["top", "bottom"]))
    expected = {}
    for _ in range(12):
        name, (x, y) = tab.evaluate("[editor.nucleus.name, editor.nucleus.pixel]")
        expected.setdefault(name, {})[x, y] = "top" if y < 128 else "bottom"
        tab.press_keys("1" if y < 128 else "2")
        gallery.service.run_background_step()
    assert len(expected) > 1

    tab.page.keyboard.press("1")  # the second half of a double press
    tab.expect_text("notice", "only just appeared")
    tab.press_keys("s", "1", "z")
    assert gallery.service.labels.read_all_labels() == expected

    tab = open_tab(gallery.serve())
    for _ in range(8):
        gallery.service.run_background_step()
    tab.poll_server()
    tab.expect_text("progress", "12 nuclei labelled")
    top_count = sum(name == "top" for labels in expected.values() for name in labels.values())
    tab.expect_text("verdicts", f"top{top_count}1.00too few to tell")


def test_command_writes_a_model_with_the_labelled_classes(cli, tmp_path, monkeypatch):
    pixels, true_ids = generate_tissue((200, 200), np.random.default_rng(0))
    is_brown = true_ids % 2 == 1
    pixels[is_brown] = pixels[is_brown][:, ::-1]
    (tmp_path / "images").mkdir()
    Image.fromarray(pixels).save(tmp_path / "images/a.png")

    def label_nuclei(router, *_):
        for index in range(8):
            unit_id = router(Request("POST", ["next"], {}, {}))
            x, y = router(Request("GET", ["unit", unit_id], {}, None))["pixel"]
            revision = router(Request("GET", ["state"], {"unit": unit_id}, None))["units"][unit_id]["revision"]
            change = {"base": revision, "changes": {"class": "brown" if is_brown[y, x] else "blue"}}
            edit = {"id": f"{unit_id}-{index}", "visible_unit": unit_id, "units": {unit_id: change}}
            assert not router(Request("POST", ["edit"], {}, edit))["error"]

    monkeypatch.setattr(gallery_command, "serve_page", label_nuclei)
    cli("nuclei", "annotate", tmp_path / "images", tmp_path / "labels", "--gallery", "--classes", "brown,blue")
    cli("nuclei", "annotate", tmp_path / "images", tmp_path / "labels")
    assert len((tmp_path / "labels/a.csv").read_text().splitlines()) == 17
    table = dotseg.load(tmp_path / "labels-run").predict(pixels).table
    is_truly_brown = is_brown[np.rint(table["y"]).astype(int), np.rint(table["x"]).astype(int)]
    assert np.mean((np.asarray(table["class"]) == "brown") == is_truly_brown) > 0.9
