import numpy as np
import shapely

from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import compute_centroids, extract_instances
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.launch.runs.loading import load_labeller, load_starter_tracer, open_labeller

CPU = Hardware(accelerator="cpu")


def test_click_tracer_outlines_each_clicked_nucleus():
    image, labels = generate_tissue((96, 112), np.random.default_rng(0))
    nuclei = sorted(extract_instances(labels), key=lambda nucleus: -nucleus.area)
    clicks_xy = compute_centroids(nuclei)
    polygons = shapely.polygons(load_starter_tracer(CPU).trace_polygons_xy(image, 1.25, clicks_xy[:5], clicks_xy[5:]))
    np.testing.assert_allclose(shapely.get_coordinates(shapely.centroid(polygons)), clicks_xy[:5] + 0.5, atol=1)
    np.testing.assert_allclose(shapely.area(polygons), [nucleus.area for nucleus in nuclei[:5]], rtol=0.3)


def test_labeller_returns_instances_only_for_clicks(either_run):
    image, labels = generate_tissue((96, 112), np.random.default_rng(0))
    points_xy = compute_centroids(extract_instances(labels)).round().astype(int)
    stored = open_labeller(either_run)
    labeller = load_labeller(stored, CPU)
    assert labeller.predict(image, None).instances is None
    entropy_map, instances = labeller.predict(image, Clicks(points_xy, ["tumour"] * len(points_xy)))
    assert 0 < len(instances) <= len(points_xy)
    assert {nucleus.category for nucleus in instances} == {"tumour"}
    assert getattr(entropy_map, "shape", None) == {"tracer": None, "entropy": labels.shape}[stored.kind]
