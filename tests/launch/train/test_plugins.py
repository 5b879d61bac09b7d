import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import dotseg
from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.plugins import import_plugin
from dotseg.core.volumes.plan import build_paper_plan
from dotseg.launch.config.base import load_config
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.runs.model_file import write_model_file
from dotseg.launch.train.custom_labeller import CustomLabeller
from dotseg.lightning_modules.custom_loss import CustomLoss

PLUGINS = """
import numpy as np
from torch import nn

class MarkLastClick:
    def __init__(self, examples):
        self.side_px = len(examples)

    def __call__(self, image, points_xy):
        labels = np.zeros(image.shape[:2], np.uint16)
        labels[: self.side_px, : self.side_px] = len(points_xy)
        return labels

class Encoder(nn.ModuleList):
    def __init__(self, stride=2):
        super().__init__([nn.Conv2d(3, 4, 2, 2), nn.Conv2d(4, 4, stride, stride)])

    def forward(self, images):
        return [self[0](images), self[1](self[0](images))]

build_network = lambda in_channels, class_count: nn.Conv3d(in_channels, class_count, 1)
sum_logits = lambda logits, target: logits.sum()
return_floats = lambda image, points_xy: np.zeros(image.shape[:2])
return_large_ids = lambda image, points_xy: np.full(image.shape[:2], 999)
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "my_plugins.py").write_text(PLUGINS)
    return tmp_path / "my_plugins.py"


@pytest.fixture(scope="module")
def clicked_images(tissue):
    return tuple(dotseg.open_images(tissue / "images", tissue / "clicks", check_clicks=False).annotated_images)


def test_module_beside_the_config_counts_by_content_and_not_by_directory(tmp_path):
    results = []
    for name, value in (("a", 1), ("b", 1), ("c", 2)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "method.py").write_text(f"compute = lambda: {value}")
        (tmp_path / name / "config.yaml").write_text("loss: method:compute")
        config = load_config(NucleiConfig, tmp_path / name / "config.yaml")
        assert import_plugin(config.loss)() == value
        results.append(compute_fingerprint(config.get_fingerprint_settings()))
    assert results[0] == results[1] != results[2]


def test_labeller_class_gets_the_training_set_and_instances_get_their_click_classes(
    plugins, clicked_images, monkeypatch
):
    image, clicks = clicked_images[0].read_with_clicks()
    clicks = replace(clicks, classes=[f"class {index}" for index in range(len(clicks))])
    monkeypatch.setattr(type(clicked_images[0]), "read_with_clicks", lambda _: (image, clicks))
    (instance,) = CustomLabeller(f"{plugins}:MarkLastClick", clicked_images, 0).label_image(clicked_images[0]).instances
    assert (instance.area, instance.category) == (len(clicked_images) ** 2, clicks.classes[-1])


@pytest.mark.parametrize(("name", "expected"), [("return_floats", "float64"), ("return_large_ids", "999 to 999")])
def test_invalid_labeller_output_is_rejected(plugins, clicked_images, name, expected):
    with pytest.raises(DotsegError, match=rf"{name} returned .*{expected}.*expected integers from 0"):
        CustomLabeller(f"{plugins}:{name}", clicked_images, 0).label_image(clicked_images[0])


def test_custom_network_and_loss_replace_the_volume_defaults(plugins):
    plan = build_paper_plan([1, 2], (4, 4, 2), 2).model_copy(update={"architecture": f"{plugins}:build_network"})
    module = dotseg.DefaultSegmenter(plan, "masks")
    module.custom_loss = CustomLoss(f"{plugins}:sum_logits")
    loss = module.compute_losses({"image": torch.zeros(1, 1, 4, 4, 2), "target": torch.zeros(1, 4, 4, 2)})["loss"]
    assert loss.item() == pytest.approx(32 * module.network.bias.sum().item(), abs=0.2)  # bfloat16 on some CPUs
    with pytest.raises(DotsegError, match="must return a scalar"):
        CustomLoss("torch:mul")(torch.ones(2), torch.ones(2))


def test_custom_encoder_needs_doubling_strides(plugins):
    module = dotseg.DenseModule(["a"], 1, {"encoder": f"{plugins}:Encoder", "width": 4})
    assert module.compute_maps(torch.zeros(2, 3, 32, 32))[0].shape == (2, 1, 16, 16)
    with pytest.raises(DotsegError, match=r"has strides \[2, 8\]"):
        dotseg.DenseModule(["a"], 1, {"encoder": f"{plugins}:Encoder", "encoder_options": {"stride": 4}})


@pytest.mark.parametrize("kind", ["nuclei", "volume"])
def test_model_file_never_imports_code(tmp_path, kind):
    (tmp_path / "network.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    import_path = f"{tmp_path / 'network.py'}:build"
    dense_spec = {"plan": {}, "architecture": {"name": import_path, "indices": []}, "classes": ["a"], "scale": 1}
    plan = build_paper_plan([1], (64, 64, 2), 2).model_dump() | {"architecture": import_path}
    documents = {"model.json": dense_spec} if kind == "nuclei" else {"plan.json": plan}
    documents |= {"stage.json": {"fingerprint": "0", "result": {}}, "config.yaml": {}, "validation.json": {}}
    write_model_file(
        tmp_path / "a.dotseg", kind, {name: json.dumps(value).encode() for name, value in documents.items()}
    )
    with pytest.raises(DotsegError, match="a model file may not hold"):
        dotseg.load(tmp_path / "a.dotseg").predict(np.zeros((8, 8, 3), np.uint8))
    assert not (tmp_path / "imported").exists()
