"""Training MMDetection's stock configs through `--detector`."""

import json

import pytest

import dotseg

# These keep each family's modules, and reduce only widths, depths and box counts.
NARROW_RESNET = """
model = dict(
    backbone=dict(depth=18, base_channels=8),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=32),
)
"""
NARROW_RCNN = """
model["rpn_head"] = dict(in_channels=32, feat_channels=32)
model["roi_head"] = dict(
    bbox_roi_extractor=dict(out_channels=32),
    mask_roi_extractor=dict(out_channels=32),
    mask_head=dict(in_channels=32, conv_out_channels=8, num_convs=1),
)
model["train_cfg"] = dict(rpn_proposal=dict(max_per_img=10))
model["test_cfg"] = dict(rpn=dict(max_per_img=10))
"""
NARROW_BOX_HEAD = """
model["roi_head"]["bbox_head"] = dict(in_channels=32, fc_out_channels=16)
"""
NARROW_CASCADE_BOX_HEADS = """
model["roi_head"]["bbox_head"] = [
    dict(head, in_channels=32, fc_out_channels=16) for head in _base_.model.roi_head.bbox_head
]
"""
NARROW_SOLO = """
model["mask_head"] = dict(
    in_channels=32,
    feat_channels=32,
    num_grids=[16, 12, 8, 4, 4],
    mask_feature_head=dict(feat_channels=32, out_channels=32),
)
"""
NARROW_RTMDET = """
model = dict(
    backbone=dict(widen_factor=0.125),
    neck=dict(in_channels=[32, 64, 128], out_channels=16),
    bbox_head=dict(in_channels=16, feat_channels=16),
    test_cfg=dict(max_per_img=10, score_thr=0),
)
"""
MODEL_BY_BASE = {
    "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py": NARROW_RESNET + NARROW_RCNN + NARROW_BOX_HEAD,
    "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py": NARROW_RESNET + NARROW_RCNN + NARROW_CASCADE_BOX_HEADS,
    "solov2/solov2-light_r18_fpn_ms-3x_coco.py": NARROW_RESNET + NARROW_SOLO,
    "rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py": NARROW_RTMDET,
}
PIPELINES = """
load = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=(96, 96), keep_ratio=True)]
train_dataloader = dict(dataset=dict(pipeline=[*load, dict(type="RandomFlip", prob=0.5), dict(type="PackDetInputs")]))
test_dataloader = dict(dataset=dict(pipeline=[*load, dict(type="PackDetInputs")]))
"""
LIGHT_BASE = "_base_ = 'dotseg::mask_rcnn_light.py'\n"


@pytest.fixture
def train(cli, tissue, tmp_path, write_config, skip_exports):
    def run_training(config_text, status=0, **overrides):
        (tmp_path / "custom.py").write_text(config_text)
        config = write_config(mask_rcnn={"steps": 2, "overrides": overrides})
        options = ("--detector", tmp_path / "custom.py", "--out", tmp_path / "run", "--config", config)
        with skip_exports():
            return cli("nuclei", "train", tissue / "images", "--masks", tissue / "labels", *options, status=status).err

    return run_training


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor", "ignore:torch.meshgrid")
@pytest.mark.parametrize("base", MODEL_BY_BASE)
def test_stock_config_trains_and_predicts(train, tissue, tmp_path, base):
    train(f"_base_ = 'mmdet::{base}'\n{MODEL_BY_BASE[base]}\n{PIPELINES}")
    curves = json.loads((tmp_path / "run/detector/curves.json").read_text())
    assert curves["s2.loss_mask" if "cascade" in base else "loss_mask"][-1][1] > 0
    assert dotseg.load(tmp_path / "run").predict(tissue / "images/tissue_0_0.png").labels.shape == (96, 112)


@pytest.mark.parametrize(
    ("config_text", "overrides", "message"),
    [
        ("model = dict(", {}, "cannot be read as an MMDetection config"),
        (LIGHT_BASE + "custom_imports = dict(imports=['absent'])", {}, "No module named 'absent'"),
        (LIGHT_BASE + "model = dict(neck=dict(type='FNP'))", {}, "FNP"),
        (LIGHT_BASE + "model = dict(neck=dict(in_channels=[1, 2, 3]))", {}, "channels"),
        (LIGHT_BASE + "model = dict(test_cfg=dict(rcnn=dict(nms=dict(type='soft_nms'))))", {}, "compiled mmcv"),
        (LIGHT_BASE, {"model.test_cfg.rcnn.max_per_image": 5}, "meant to be 'max_per_img'"),
    ],
    ids=["syntax", "import", "module-type", "channels", "compiled-op", "misspelt-key"],
)
def test_invalid_config_fails_with_one_line_before_creating_run(train, tmp_path, config_text, overrides, message):
    assert message in train(config_text, status=1, **overrides).splitlines()[-1]
    assert not (tmp_path / "run").exists()
