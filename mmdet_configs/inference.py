"""Running an MMDetection model on one tile."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate

from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.outlines import resample_to_box
from dotseg.mmdet_configs.build import build_pipeline
from dotseg.mmdet_configs.loading import DetectorConfig
from dotseg.mmdet_configs.pipelines import get_prediction_transforms

_MASK_BATCH_SIZE = 256
_STANDARD_MODULE_TYPES = {
    "": "MaskRCNN",
    "neck": "FPN",
    "rpn_head": "RPNHead",
    "roi_head": "StandardRoIHead",
    "roi_head.bbox_roi_extractor": "SingleRoIExtractor",
    "roi_head.bbox_roi_extractor.roi_layers.0": "RoIAlign",
    "roi_head.mask_roi_extractor": "SingleRoIExtractor",
    "roi_head.mask_roi_extractor.roi_layers.0": "RoIAlign",
    "roi_head.mask_head": "FCNMaskHead",
}


def is_standard_mask_rcnn(model: Any) -> bool:
    """Return whether the model is a stock Mask R-CNN on any backbone, for which dotseg has fast paths."""
    parts = dict(model.named_modules())
    if not all(type(parts.get(name)).__name__ == kind for name, kind in _STANDARD_MODULE_TYPES.items()):
        return False
    return not model.roi_head.mask_head.class_agnostic


class TileDetector:
    """Predicts on tiles with a model in eval mode.

    Attributes:
        core_and_margin_px: The side of a tile's core and the width of its overlap, for `detect_in_tiles`.
    """

    def __init__(self, model: Any, config: DetectorConfig) -> None:
        steps = get_prediction_transforms(config)
        self.model, self.pipeline, self.classes = model, build_pipeline(steps), config["dotseg"]["classes"]
        keeps_geometry = all(step["type"].endswith(("PackDetInputs", "ToBGR")) for step in steps)
        self.uses_fast_path = keeps_geometry and is_standard_mask_rcnn(model)
        # A pipeline that resizes must get tiles of the training crops' size, or the nuclei would change scale.
        self.tile_size_px = None if keeps_geometry else config["dotseg"]["crop_px"]
        self.core_and_margin_px = (
            (288, 48) if self.tile_size_px is None else (self.tile_size_px * 5 // 8, self.tile_size_px * 3 // 16)
        )

    def build_batch(self, tile: np.ndarray) -> dict[str, list[Any]]:
        """Pack an (H, W, 3) uint8 RGB tile as the input of the model's preprocessor."""
        if self.tile_size_px:
            tile = np.pad(
                tile, [(0, self.tile_size_px - side) for side in tile.shape[:2]] + [(0, 0)], constant_values=255
            )
        sizes = {"img_shape": tile.shape[:2], "ori_shape": tile.shape[:2], "scale_factor": (1.0, 1.0)}
        return dict(pseudo_collate([self.pipeline({"img": np.array(tile), **sizes})]))

    @torch.inference_mode()
    def __call__(self, tile: np.ndarray) -> list[Instance]:
        """Return the scored instances in an (H, W, 3) uint8 RGB tile."""
        predict = self._predict_with_fast_path if self.uses_fast_path else self._predict_with_test_step
        detections = []
        for mask, x, y, box, score, label in predict(tile):
            if instance := Instance.from_mask(mask, x, y, round(score, 6), self.classes[label]):
                detections.append(replace(instance, predicted_box_xyxy=tuple(box) if any(box) else None))
        return detections

    def _predict_with_test_step(self, tile: np.ndarray) -> list[tuple[Any, ...]]:
        detections = self.model.test_step(self.build_batch(tile))[0].pred_instances
        if "masks" not in detections:
            raise ValueError("its model gives boxes alone; choose one that segments instances")
        height, width = tile.shape[:2]
        masks = torch.as_tensor(detections.masks)[:, :height, :width].cpu().numpy()
        boxes = detections.bboxes.clamp(min=0).minimum(detections.bboxes.new_tensor([width, height] * 2)).tolist()
        fields = zip(masks, boxes, detections.scores.tolist(), detections.labels.tolist(), strict=True)
        return [(mask, 0, 0, box, score, label) for mask, box, score, label in fields]

    def _predict_with_fast_path(self, tile: np.ndarray) -> list[tuple[Any, ...]]:
        """Resample each mask within its box. MMDetection would paste it into a full-size image."""
        model, heads = self.model, self.model.roi_head
        batch = model.data_preprocessor(self.build_batch(tile), training=False)
        maps, samples = model.extract_feat(batch["inputs"]), batch["data_samples"]
        proposals = model.rpn_head.predict(maps, samples, rescale=False)
        (detections,) = heads.predict_bbox(maps, [samples[0].metainfo], proposals, heads.test_cfg)
        if not len(detections):
            return []
        rois = torch.nn.functional.pad(detections.bboxes, (1, 0))  # (N, 5): the image index, and the box
        logits = torch.cat([heads._mask_forward(maps, part)["mask_preds"] for part in rois.split(_MASK_BATCH_SIZE)])
        probabilities = logits[range(len(logits)), detections.labels].sigmoid().cpu().numpy()  # (N, cells, cells)
        results = []
        for probability, box, score, label in zip(
            probabilities,
            detections.bboxes.tolist(),
            detections.scores.tolist(),
            detections.labels.tolist(),
            strict=True,
        ):
            pixel_probabilities, x, y = resample_to_box(probability, box, tile.shape)
            results.append((pixel_probabilities >= heads.test_cfg["mask_thr_binary"], x, y, box, score, label))
        return results
