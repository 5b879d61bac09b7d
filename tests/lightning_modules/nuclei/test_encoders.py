import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from dotseg import DenseModule, DotsegError, EntropyModule
from dotseg.lightning_modules.nuclei.dense import DenseDetector
from dotseg.lightning_modules.nuclei.encoders import get_timm_model

OPTIONS_BY_ENCODER = {
    "convnext_atto": {},
    "efficientnet_b0": {},
    "vgg11": {"mlp_ratio": 0.01},  # shrinks the classifier, which is built and then discarded
    "swin_tiny_patch4_window7_224": {"depths": [1, 1, 1, 1]},
    "vit_tiny_patch16_224": {"depth": 3},
    "vit_small_patch14_reg4_dinov2": {"depth": 3, "mlp_layer": "SwiGLUPacked"},
}


def build_settings(name, **changes):
    return {
        "encoder": name,
        "encoder_options": OPTIONS_BY_ENCODER.get(name, {}),
        "pretrained": False,
        "crop_px": 64,
        "width": 8,
    } | changes


@pytest.mark.parametrize("name", OPTIONS_BY_ENCODER)
def test_encoder_family_backpropagates_and_reloads_for_any_input_size(name):
    module = DenseModule(["a"], 1, build_settings(name))
    maps = module.unet(torch.rand(2, 3, 64, 64))
    maps.square().mean().backward()
    assert maps.shape[2:] == (32, 32)
    assert all(p.grad is not None for p in module.unet.parameters() if p.requires_grad)  # DDP needs them all
    rebuilt = DenseDetector(type(module.spec).model_validate_json(module.spec.model_dump_json()))
    rebuilt.load_state_dict(module.state_dict())
    image = torch.rand(1, 3, 96, 160)
    with torch.no_grad():
        torch.testing.assert_close(rebuilt.eval().unet(image), module.eval().unet(image))
    entropy = EntropyModule(build_settings(name)).eval().compute_entropy_map(np.zeros((50, 75, 3), np.uint8))
    assert entropy.shape == (50, 75)


@pytest.mark.parametrize("source", ["file", "local-dir"])
def test_local_weights_load_and_stay_unchanged_when_frozen(tmp_path, source):
    original = timm.create_model("vit_tiny_patch16_224", depth=3, num_classes=0)
    timm.models._hub.save_for_hf(original, tmp_path, model_args={"depth": 3}, safe_serialization=True)
    weights = tmp_path / "model.safetensors"
    weight_settings = (
        {"encoder_weights": str(weights)}
        if source == "file"
        else {"encoder": f"local-dir:{tmp_path}", "encoder_options": {}}
    )
    module = DenseModule(
        ["a"], 1, build_settings("vit_tiny_patch16_224", pretrained=True, frozen=True) | weight_settings
    )
    optimizer = module.create_optimizer()
    module.unet(torch.rand(2, 3, 64, 64)).square().mean().backward()
    optimizer.step()
    loaded = get_timm_model(module.unet.encoder).model.blocks[1].mlp.fc1.weight
    assert torch.equal(loaded, safetensors.torch.load_file(weights)["blocks.1.mlp.fc1.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder": "convnext_tini"}, "it has convnext_tiny"),
        ({"encoder": "resnet18.in9k"}, "no weights named"),
        ({"encoder": "hf-hub:nobody/nothing"}, "cannot get the description"),
        ({"encoder_weights": "missing.pth"}, "missing.pth"),
        ({"encoder_options": {"depht": 3}}, "depht"),
    ],
)
def test_invalid_encoder_setting_raises_one_line_error(changes, message):
    with pytest.raises(DotsegError, match=message) as error:
        DenseModule(["a"], 1, build_settings("resnet18", **changes))
    assert "\n" not in str(error.value)
