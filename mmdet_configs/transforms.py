"""Pipeline transforms that keep all instances in one label image until after the crop."""

from typing import Any

import mmcv
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from pycocotools import mask as coco_mask
from scipy import ndimage

from dotseg.mmdet_configs.augment import Augmentation

TransformResults = dict[str, Any]


class LoadRGBImage(BaseTransform):
    """Loads the file `img_path` for mmengine's Runner."""

    def transform(self, results: TransformResults) -> TransformResults:
        """Add `img`, (H, W, 3) uint8 RGB, and its shapes."""
        image = mmcv.imread(results["img_path"], "color_ignore_orientation", channel_order="rgb")
        shape_hw = image.shape[:2]
        return results | {"img": image, "img_shape": shape_hw, "ori_shape": shape_hw, "scale_factor": (1.0, 1.0)}


class LoadLabelImage(BaseTransform):
    """Rasterises a COCO image's run-length masks one at a time."""

    def transform(self, results: TransformResults) -> TransformResults:
        """Add the (H, W) `label_image`, with -1 in crowd regions, and each id's class index in `classes`."""
        labels = np.zeros(results["ori_shape"], np.int32)
        for number, instance in enumerate(results["instances"], 1):
            labels[coco_mask.decode(instance["mask"]) > 0] = -1 if instance["ignore_flag"] else number
        classes = np.array([instance["bbox_label"] for instance in results["instances"]], np.int64)
        return results | {"label_image": labels, "classes": classes}


class Augment(BaseTransform):
    """Applies `Augmentation` with crops of `crop_px`."""

    def __init__(self, crop_px: int) -> None:
        self.augment = Augmentation(crop_px)

    def transform(self, results: TransformResults) -> TransformResults:
        """Replace `img` and `label_image` by their augmented crops."""
        seed = results["seed"] if "seed" in results else np.random.randint(2**31)  # noqa: NPY002  (Runner seeds it)
        image, labels = self.augment(results["img"], results["label_image"], seed)
        return results | {
            "img": np.array(image),
            "label_image": labels,
            "img_shape": image.shape[:2],
            "ori_shape": image.shape[:2],
        }


class ToBGR(BaseTransform):
    """Converts to the channel order of a pipeline that loads its files through OpenCV."""

    def transform(self, results: TransformResults) -> TransformResults:
        """Reverse the channels of `img`."""
        return results | {"img": np.ascontiguousarray(results["img"][..., ::-1])}


class SplitLabelImage(BaseTransform):
    """Makes one box and mask per id, and drops instances that the crop leaves narrower than `min_side_px`."""

    def __init__(self, min_side_px: int = 2) -> None:
        self.min_side_px = min_side_px

    def transform(self, results: TransformResults) -> TransformResults:
        """Add MMDetection's `gt_bboxes`, `gt_bboxes_labels`, `gt_ignore_flags` and `gt_masks`."""
        labels = results["label_image"]
        ids, numbers = np.unique(np.append(labels, 0), return_inverse=True)
        windows = ndimage.find_objects(numbers[:-1].reshape(labels.shape))
        boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in windows], np.float32).reshape(-1, 4)
        keep = (boxes[:, 2:] - boxes[:, :2]).min(1) >= self.min_side_px
        return results | {
            "gt_bboxes": HorizontalBoxes(boxes[keep]),
            "gt_bboxes_labels": results["classes"][ids[1:][keep] - 1],
            "gt_ignore_flags": np.zeros(keep.sum(), bool),
            "gt_masks": BitmapMasks((labels == ids[1:][keep, None, None]).view(np.uint8), *labels.shape),
        }
