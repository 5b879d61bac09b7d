"""One training image with its annotation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance
from dotseg.datamodules.decode_cache import DecodeCache
from dotseg.datamodules.nuclei.clicks.annotations import ImageAnnotations
from dotseg.datamodules.nuclei.clicks.regions import Regions
from dotseg.datamodules.nuclei.coverage import resize_mask
from dotseg.datamodules.nuclei.images.channels import choose_channel
from dotseg.datamodules.nuclei.images.files import list_source_files, open_raster
from dotseg.datamodules.nuclei.images.levels import IntensityLevels
from dotseg.datamodules.nuclei.images.raster import MAX_PIXELS
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.datamodules.nuclei.masks import check_same_size, find_class_table, read_nuclei
from dotseg.datamodules.tables import normalise_text
from dotseg.postprocess.nuclei.formats.coco import CocoImage

AnnotationKind = Literal["clicks", "masks"]


@dataclass(frozen=True, eq=False)
class AnnotatedImage:
    """An image, or a box of a slide, with its clicks, COCO instances or label image.

    Nothing is decoded until a `read_` method is called, which also checks that the annotation fits the image.
    """

    image_name: str
    image_path: Path
    annotation_path: Path
    annotations: ImageAnnotations | None = None
    coco: CocoImage | None = None
    regions: Regions = field(default_factory=Regions)
    channel: str | None = None  # as the user specified it
    box_xyxy: tuple[int, ...] | None = None
    levels: IntensityLevels | None = None  # of the whole slide, fitted once for all its boxes
    is_format_1: bool = False  # whether to preprocess it as a run of format 1 did
    decode_cache: DecodeCache = field(default_factory=DecodeCache)
    exclusion_mask: np.ndarray | None = None  # of tissue with unclicked nuclei; boolean, at any resolution
    has_sparse_clicks: bool = False  # only scattered nuclei are clicked, which cannot show a false positive

    @property
    def name(self) -> str:
        """The image's name, followed by the box's corner if it is part of a slide."""
        if not self.box_xyxy:
            return self.image_name
        return f"{self.image_name}_x{self.box_xyxy[0]}_y{self.box_xyxy[1]}"

    @property
    def kind(self) -> AnnotationKind:
        return "clicks" if self.annotations else "masks"

    @property
    def is_suggested(self) -> bool:
        """Whether any clicks began as a model's predictions, so that a score against them would be biased."""
        return any(area.suggested for area in self.regions.finished)

    @property
    def is_validation(self) -> bool:
        """Whether the labelling page reserved any of its tiles for the validation set."""
        return any(area.validation for area in self.regions.finished)

    @property
    def files(self) -> list[Path]:
        """The files that its fingerprint covers."""
        # Released runs fingerprint a MIRAX slide by its .mrxs file alone, and must resume.
        is_mirax = self.image_path.suffix.lower() == ".mrxs"
        image_files = [self.image_path] if is_mirax else list_source_files(self.image_path)
        class_table = None if self.annotations or self.coco else find_class_table(self.annotation_path)
        return [path for path in (*image_files, self.annotation_path, class_table, self.regions.source) if path]

    def open_reader(self) -> ImageReader:
        """Open the whole image or slide.

        Raises:
            DotsegError: If the part to train on is too large to hold in memory.
        """
        raster = open_raster(self.image_path)
        x1, y1, x2, y2 = self.box_xyxy or (0, 0, *raster.shape_hw[::-1])
        if (x2 - x1) * (y2 - y1) > MAX_PIXELS:
            raise DotsegError(
                f"{self.image_path}: is too large to train on whole; mark regions of under {MAX_PIXELS:,} pixels"
            )
        channel = choose_channel(raster, self.channel, keep_rgb=self.is_format_1)
        return ImageReader(raster, channel, self.levels, self.is_format_1)

    def read_image(self) -> np.ndarray:
        """Return the image or box as (H, W, 3) uint8."""
        decode_parameters = (self.channel, self.box_xyxy, self.is_format_1)
        return self.decode_cache.get_or_decode([self.image_path], decode_parameters, self._decode_image)

    def _decode_image(self) -> np.ndarray:
        if not self.box_xyxy:
            return self.open_reader().read()
        x1, y1, x2, y2 = self.box_xyxy
        return self.open_reader().read(np.s_[y1:y2, x1:x2])

    def read_with_clicks(self) -> tuple[np.ndarray, Clicks]:
        """Return the image and its clicks. Instance masks give a click at each centre."""
        if not self.annotations:
            image, nuclei = self.read_with_nuclei()
            return image, Clicks.from_instance_centres(nuclei)
        image = self.read_image()
        return image, self.annotations.to_clicks(image.shape)

    def read_with_nuclei(self) -> tuple[np.ndarray, list[Instance]]:
        """Return the image and its instance masks."""
        image = self.read_image()
        nuclei, shape_hw = self._read_nuclei()
        check_same_size(self.annotation_path, shape_hw, self.image_path, image.shape)
        return image, nuclei

    def read_coco(self) -> CocoImage:
        """Return the instance masks, without decoding the image."""
        nuclei, shape_hw = self._read_nuclei()
        return self.to_coco_image(shape_hw, nuclei)

    def _read_nuclei(self) -> tuple[list[Instance], tuple[int, ...]]:
        return (self.coco.instances, self.coco.shape_hw) if self.coco else read_nuclei(self.annotation_path)

    def get_annotated_mask(self, shape_hw: tuple[int, ...]) -> np.ndarray:
        """Return an (H, W) boolean mask of the pixels that count in losses and scores."""
        mask = self.regions.rasterise_mask(shape_hw)
        if self.coco and self.coco.ignore_region:
            mask[self.coco.ignore_region.window] &= ~self.coco.ignore_region.mask
        if self.exclusion_mask is not None:
            mask &= ~resize_mask(self.exclusion_mask, shape_hw)
        return mask

    def to_coco_image(
        self, shape_hw: tuple[int, ...], nuclei: list[Instance], ignored: Sequence[Instance] = ()
    ) -> CocoImage:
        """Return a COCO entry with `nuclei`, and an ignore region for all else that is unannotated or in `ignored`."""
        unlabelled_mask = ~self.get_annotated_mask(shape_hw)
        for instance in ignored:
            unlabelled_mask[instance.window] |= instance.mask
        for nucleus in nuclei:
            unlabelled_mask[nucleus.window] &= ~nucleus.mask
        file_name = self.name + self.image_path.suffix
        return CocoImage(file_name, (shape_hw[0], shape_hw[1]), nuclei, Instance.from_mask(unlabelled_mask))


def normalise_categories(image: CocoImage) -> CocoImage:
    """Return a COCO entry whose class names are normalised as those of clicks are."""
    names = {category: normalise_text(category) for category in {instance.category for instance in image.instances}}
    if all(category == name for category, name in names.items()):
        return image
    instances = [replace(instance, category=names[instance.category]) for instance in image.instances]
    return replace(image, instances=instances)
