"""The nuclei model that `dotseg.load` returns."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.files import PathLike
from dotseg.core.nuclei.predictions import FoundNuclei
from dotseg.core.nuclei.table import concatenate_tables
from dotseg.datamodules.nuclei.clicks.annotations import ImageAnnotations
from dotseg.datamodules.nuclei.images.files import open_image_reader
from dotseg.datamodules.nuclei.images.raster import MAX_PIXELS
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.datamodules.nuclei.region_files import read_regions
from dotseg.inference.nuclei.calibrated_detector import CalibratedDetector
from dotseg.inference.nuclei.predictor import ImagePredictor, MeasuredBand, PredictionOptions

log = logging.getLogger("dotseg")


class NucleiModel(CalibratedDetector):
    """A trained nuclei model, which segments, classifies and measures the nuclei of an image.

    Attributes:
        classes: The class names that it predicts.
        um_per_px: The pixel size of its training images, if known.
        channel: The channel that it was trained on, if any.
    """

    def predict(
        self,
        image: np.ndarray | PathLike,
        um_per_px: float | None = None,
        channel: str | int | None = None,
        regions: PathLike | None = None,
        dab_threshold: float | None = None,
        default_um_per_px: float | None = None,
    ) -> FoundNuclei:
        """Segment and measure the nuclei of one image, in memory. For a whole slide, use `dotseg.predict`.

        Args:
            image: A path, or a grey, colour or multi-channel array.
            um_per_px: The pixel size. It overrides the file's metadata.
            channel: The name or 1-based number of the nuclear channel.
            regions: A file of the shapes to count in.
            dab_threshold: The mean DAB optical density from which a nucleus is positive.
            default_um_per_px: The pixel size to use if the image states none.

        Raises:
            DotsegError: If the image cannot be read, or its label image would be too large for memory.
        """
        channel_name = None if channel is None else str(channel)
        options = PredictionOptions(um_per_px, channel_name, dab_threshold, default_um_per_px)
        source = image if isinstance(image, np.ndarray) else Path(image)
        region_annotations = read_regions(Path(regions), source) if regions else None
        reader = self.open_image(source, channel_name, region_annotations)
        if math.prod(reader.shape_hw) > MAX_PIXELS:
            raise DotsegError(f"labels of over {MAX_PIXELS:,} pixels are not held in memory; use dotseg.predict")
        bands: list[MeasuredBand] = []
        summary = ImagePredictor(self, reader, options, region_annotations).predict(bands.extend)
        nuclei = [nucleus for band in bands for nucleus in band.nuclei]
        table = concatenate_tables([band.table for band in bands])
        prediction = FoundNuclei.from_instances(nuclei, reader.shape_hw)
        return replace(prediction, flags=summary.flags, table=table, summary=summary.rows)

    @property
    def reader_options(self) -> dict[str, Any]:
        """The keyword arguments of `open_image_reader` that depend on the model. They are JSON-serialisable."""
        return {
            "training_channel": self.channel,
            "is_format_1": self.stored.uses_format_1_levels,
            "keep_rgb": self.stored.uses_rgb_fluorescence,
        }

    def open_image(
        self, source: Path | np.ndarray, channel: str | None = None, region_annotations: ImageAnnotations | None = None
    ) -> ImageReader:
        """Open an image with the channel and the intensity normalisation that this model expects.

        Args:
            channel: Overrides the choice of the nuclear channel.
            region_annotations: Restricts reading to these regions, for a slide without a pyramid.
        """
        focus_areas = region_annotations.areas if region_annotations else ()
        reader = open_image_reader(source, channel, focus_areas=focus_areas, **self.reader_options)
        if reader.channel.label or reader.channel.is_inferred:
            channel_name = reader.channel.label or reader.raster.channels[reader.channel.indices[0]]
            log.info("%s: the nuclei are read from the channel %s", reader.raster.source, channel_name)
        return reader
