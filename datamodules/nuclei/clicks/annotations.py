"""The format-independent content of an annotation file for one image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Literal, Self

import numpy as np
import shapely
import shapely.affinity
from numpy.typing import ArrayLike

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.clicks import Clicks
from dotseg.datamodules.tables import normalise_class_name

UNNAMED_IMAGE = ""  # the key of annotations whose file does not name their image
PIXEL_CENTRE_OFFSET = 0.5  # converts from the centre convention, in which pixel i is centred on i

_REGION_CLASS_PATTERN = re.compile(
    r"(regions?|roi|done|finished|complete|completed|annotated|clicked)\*?", re.IGNORECASE
)
_IGNORED_WORDS = r"ignored?|excluded?|exclusion"
_IGNORED_CLASS_PATTERN = re.compile(
    rf"{_IGNORED_WORDS}|.*\*", re.IGNORECASE
)  # QuPath ignores classes that end in a star
_IGNORED_NAME_PATTERN = re.compile(
    rf"({_IGNORED_WORDS})\*?([-_ ]?\d+)?", re.IGNORECASE
)  # ImageJ numbers repeated names


def is_ignored_class(name: str) -> bool:
    """Return whether objects of this class are not nuclei: `Ignore`, `Exclude`, or any class that ends in a star."""
    return _IGNORED_CLASS_PATTERN.fullmatch(name.strip()) is not None


@dataclass(frozen=True, eq=False)
class Area:
    """A shape that was drawn or detected."""

    shape: shapely.Geometry
    label: str = ""  # its class
    name: str = ""  # of this one shape
    suggested: bool = False  # whether the clicks in it began as a model's predictions
    tile: str = ""  # the labelling page's tile, if the page wrote it
    validation: bool = False  # whether the page reserved the tile for the validation set

    @property
    def has_region_class(self) -> bool:
        """Whether its class, such as `Region*` or `Done`, says that it is a region and nothing more."""
        return _REGION_CLASS_PATTERN.fullmatch(self.label.strip()) is not None

    @property
    def is_ignored(self) -> bool:
        """Whether it delimits tissue to leave out: by its class or, if it has none, by its name."""
        if not self.label:
            return _IGNORED_NAME_PATTERN.fullmatch(self.name.strip()) is not None
        return is_ignored_class(self.label) and not self.has_region_class

    @property
    def is_plain_region(self) -> bool:
        """Whether it is neither ignored nor of an anatomical class, such as Tumor."""
        return self.has_region_class or not (self.label or self.is_ignored)

    def __str__(self) -> str:
        x1, y1, x2, y2 = self.shape.bounds
        label = f"'{self.label}' " if self.label else ""
        return f"the {label}polygon from x={x1:.0f}, y={y1:.0f} to x={x2:.0f}, y={y2:.0f}"


@dataclass(frozen=True, eq=False)
class ImageAnnotations:
    """One image's points and shapes, in the corner convention. They are not yet validated against the image."""

    source: Path
    points_xy: np.ndarray  # (N, 2)
    classes: Sequence[str]  # per point
    areas: Sequence[Area] = ()  # drawn shapes; `shape_roles.py` decides what each denotes
    detections: Sequence[Area] = ()  # nuclei that a program outlined
    size_xy: tuple[int, int] | None = None  # of the image, if the file states it
    line_numbers: Sequence[int] = ()  # per point, in a table
    tma_cores: Sequence[Area] = ()  # QuPath generates these and `tiles`, so they do not show what was annotated
    tiles: Sequence[Area] = ()
    unit: Literal["px", "um"] = "px"  # of the points
    # 2 if the file has nested or ignored objects, which dotseg 0.2 misread. It invalidates stages trained on them.
    reader_version: int = 1

    @classmethod
    def from_points(cls, source: Path, points_xy: ArrayLike, classes: Sequence[object], offset: float = 0) -> Self:
        """Create annotations from points, adding `offset` to each coordinate and normalising the class names."""
        texts = [str(name) for name in classes]
        names_by_text = {text: normalise_class_name(text, source) for text in set(texts)}
        return cls(source, np.array(points_xy, float).reshape(-1, 2) + offset, [names_by_text[text] for text in texts])

    @property
    def has_only_areas(self) -> bool:
        return bool(self.areas) and not (self.classes or self.detections)

    def select_points(self, keep_mask: np.ndarray) -> Self:
        """Return a copy with the points where the (N,) `keep_mask` is true."""
        return replace(
            self,
            points_xy=self.points_xy[keep_mask],
            classes=list(compress(self.classes, keep_mask)),
            line_numbers=list(compress(self.line_numbers, keep_mask)),
        )

    def convert_to_pixels(self, pixel_size_um_xy: ArrayLike) -> Self:
        """Return a copy whose points, which are in micrometres, are in pixels."""
        # Rounded, so that a coordinate on a pixel's edge is not moved to the previous pixel.
        return replace(self, points_xy=np.round(self.points_xy / np.asarray(pixel_size_um_xy), 6), unit="px")

    def to_clicks(self, shape_hw: Sequence[int]) -> Clicks:
        """Return the points as pixel indices.

        Raises:
            DotsegError: If a point is outside the image or not in pixels, or the file states another image size.
        """
        if self.unit != "px":
            raise DotsegError(f"{self.source}: gives positions in µm; save them in pixels")
        height, width = shape_hw[:2]
        check_declared_size(self.source, self.size_xy, shape_hw)
        is_inside = _is_inside_image(self.points_xy, width, height)
        if not is_inside.all():
            index = int(is_inside.argmin())
            x, y = self.points_xy[index] - PIXEL_CENTRE_OFFSET
            location = f"{self.source}, line {self.line_numbers[index]}" if self.line_numbers else self.source
            hint = "; are x and y swapped?" if _is_inside_image(self.points_xy, height, width).all() else ""
            raise DotsegError(f"{location}: the click x={x:g}, y={y:g} is outside its {width}x{height} image{hint}")
        indices_xy = np.minimum(np.floor(self.points_xy), (width - 1, height - 1))
        return Clicks(indices_xy.astype(np.int64), list(self.classes))

    def crop_to_box(self, box_xyxy: Sequence[int]) -> Self:
        """Return the points in a box, relative to its top left corner. Shapes are unchanged."""
        corner_xy = np.array(box_xyxy[:2])
        is_inside = np.asarray(((self.points_xy >= corner_xy) & (self.points_xy < box_xyxy[2:])).all(1))
        selected = self.select_points(is_inside)
        return replace(selected, points_xy=selected.points_xy - corner_xy, size_xy=None, line_numbers=())


def check_declared_size(source: Path | None, size_xy: tuple[int, int] | None, shape_hw: Sequence[int]) -> None:
    """Raise DotsegError if `source` states an image size, `size_xy`, that differs from the image's."""
    height, width = shape_hw[:2]
    if size_xy and size_xy != (width, height):
        hint = "; was it displayed rotated?" if size_xy == (height, width) else ""
        raise DotsegError(f"{source}: is for a {size_xy[0]}x{size_xy[1]} image, not {width}x{height}{hint}")


def check_single_plane(source: Path, planes: ArrayLike) -> None:
    """Raise DotsegError unless all objects have the same entry in `planes`, such as one (z, t)."""
    plane_count = len(np.unique(planes, axis=0))
    if plane_count > 1:
        raise DotsegError(
            f"{source}: has points on {plane_count} planes of a stack; dotseg takes 2-D images, so keep one plane"
        )


def create_ellipse(x: float, y: float, radius_x: float, radius_y: float) -> shapely.Geometry:
    """Return a polygon that approximates an axis-aligned ellipse centred on (x, y)."""
    return shapely.affinity.scale(shapely.Point(x, y).buffer(1), radius_x, radius_y)


def _is_inside_image(points_xy: np.ndarray, width: int, height: int) -> np.ndarray:
    # Some tools put a click on the last pixel exactly at the image's edge.
    limit_xy = (width + PIXEL_CENTRE_OFFSET, height + PIXEL_CENTRE_OFFSET)
    return np.asarray(((points_xy >= 0) & (points_xy < limit_xy)).all(1))
