import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.runner import Runner

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.directory import match_images_with_labels
from dotseg.datamodules.nuclei.modules.mmdet import load_fitted_config
from dotseg.datamodules.nuclei.samples.detection_crops import DetectionCrops
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.datamodules.store import ArrayStore
from dotseg.lightning_modules.nuclei.mmdet_module import MMDetModule
from dotseg.mmdet_configs.backbone import create_timm_encoder
from dotseg.mmdet_configs.build import compute_lr_curve
from dotseg.mmdet_configs.loading import load_detector_config
from dotseg.postprocess.nuclei.formats.coco import CocoImage, write_coco

PAPER_CONFIGS = ["mask-rcnn-r50", "mask-rcnn-swin-t", "mask-rcnn-swin-s"]
FEW_BOXES = {
    "model.train_cfg.rcnn.sampler.num": 16,
    "model.test_cfg.rpn.max_per_img": 10,
}
# These keep every feature width, so that the configs' modules must still fit together.
SHALLOW_SWIN = {"model.backbone.options.depths": [2, 1, 1, 1]}
SHALLOW_BACKBONE_BY_CONFIG = {
    "mask-rcnn-r50": {"model.backbone.options.layers": [1, 1, 1, 1]},
    "mask-rcnn-swin-t": SHALLOW_SWIN,
    "mask-rcnn-swin-s": SHALLOW_SWIN,
    "mask-rcnn-light": {},
}
SMALL_HEADS = {"model.roi_head.bbox_head.fc_out_channels": 32, "model.roi_head.mask_head.num_convs": 1}


def load_small_config(name, overrides=FEW_BOXES):
    return load_fitted_config(name, ["nucleus"], crop_px=64, pretrained=False, overrides=overrides)


def build_batch(module, store):
    crops = DetectionCrops(store, [np.zeros(99, int)], module.config, seed=0)
    return module.transfer_batch_to_device(crops.collate_samples([crops[0], crops[1]]), module.device, 0)


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
@pytest.mark.parametrize("name", SHALLOW_BACKBONE_BY_CONFIG)
def test_builtin_config_takes_training_step_and_predicts(tmp_path, name):
    torch.manual_seed(0)
    image, labels = generate_tissue((96, 112), np.random.default_rng(0))
    overrides = FEW_BOXES | SMALL_HEADS | SHALLOW_BACKBONE_BY_CONFIG[name]
    module = MMDetModule(load_small_config(name, overrides)).train()
    model = module.model
    optimizer = module.create_optimizer()
    parts = (model.backbone, model.neck, model.rpn_head, model.roi_head.bbox_head, model.roi_head.mask_head)
    before = [next(part.parameters()).clone() for part in parts]

    module.training_step(build_batch(module, ArrayStore(tmp_path, [(image, labels)]))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())  # DDP needs them all
    optimizer.step()
    assert not any(torch.equal(old, next(part.parameters())) for old, part in zip(before, parts, strict=True))
    model.roi_head.mask_head.conv_logits.bias.data.fill_(100)  # every box gets a mask
    boxes = np.array([instance.box_xyxy for instance in module.eval().detect(image[:50, :75])])
    assert len(boxes) > 0
    assert (boxes[:, 2:] <= (75, 50)).all()


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_blank_batch_gives_every_parameter_a_gradient_for_ddp(tmp_path):
    module = MMDetModule(load_small_config("mask-rcnn-light")).train()
    store = ArrayStore(tmp_path, [(np.full((64, 64, 3), 255, np.uint8), np.zeros((64, 64), np.int32))])
    module.training_step(build_batch(module, store)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("name", PAPER_CONFIGS)
def test_paper_configs_use_adamw_with_linear_decay(name):
    config = load_detector_config(name)
    optimizer = config["optim_wrapper"]["optimizer"]
    curve = compute_lr_curve(config)
    assert (optimizer["type"], optimizer["lr"], config["model"]["backbone"]["pretrained"]) == ("AdamW", 8e-5, True)
    assert curve[300:] == pytest.approx(np.linspace(1, 0, len(curve) - 300), abs=1e-3)


def test_detection_limit_exceeds_400_nuclei_per_patch():
    module = MMDetModule(load_small_config("mask-rcnn-light", {})).eval()
    module.model.roi_head.mask_head.conv_logits.bias.data.fill_(100)  # every box gets a mask
    assert len(module.detect(np.random.default_rng(0).integers(0, 255, (256, 256, 3), np.uint8))) > 400


def test_mmengine_runner_trains_and_tests_builtin_config(tmp_path, tissue):
    images = match_images_with_labels(tissue / "images", tissue / "labels")
    write_coco(
        tmp_path / "coco.json",
        (CocoImage(image.image_path.name, (96, 112), image.read_with_nuclei()[1]) for image in images),
    )
    overrides = {
        "train_cfg.max_iters": 2,
        "train_dataloader.num_workers": 0,
        "test_evaluator.out_file_path": str(tmp_path / "detections.pkl"),
    }
    for loader in ("train_dataloader", "test_dataloader"):
        overrides[f"{loader}.dataset.ann_file"] = str(tmp_path / "coco.json")
        overrides[f"{loader}.dataset.data_prefix.img"] = str(tissue / "images")
    runner = Runner.from_cfg(
        Config(load_small_config("mask-rcnn-light", FEW_BOXES | overrides) | {"work_dir": str(tmp_path)})
    )
    runner.train()
    assert runner.iter == 2
    assert runner.message_hub.get_scalar("train/loss_mask").current() > 0
    runner.test()
    assert (tmp_path / "detections.pkl").exists()


def test_compiled_op_raises_explanatory_error():
    from mmcv.ops import soft_nms

    with pytest.raises(NotImplementedError, match=r"softnms.*compiled mmcv"):
        soft_nms(torch.tensor([[0.0, 0, 1, 1]]), torch.ones(1))


def test_unavailable_pretrained_weights_raise(tmp_path):
    with pytest.raises(DotsegError, match="resnet10t"):
        create_timm_encoder("resnet10t", [0], pretrained=True, cache_dir=tmp_path)
