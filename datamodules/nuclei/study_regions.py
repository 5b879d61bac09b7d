"""The regions of `predict --regions`: their names, and their geometry within the image."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import shapely

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.datamodules.names import fold_name
from dotseg.datamodules.nuclei.clicks.annotations import Area, ImageAnnotations, check_declared_size
from dotseg.datamodules.tables import normalise_text
from dotseg.postprocess.nuclei.named_regions import NamedRegions

MAX_REGIONS = 5000
_MAX_OUTSIDE_FRACTION = 0.5  # of a shape's area, before it is flagged


def build_named_regions(annotations: ImageAnnotations, shape_hw: tuple[int, int]) -> NamedRegions:
    """Merge shapes of one name into regions, clip them to the image, and subtract the ignored shapes.

    Raises:
        DotsegError: If there is no region, there are too many, or one lies wholly outside the image.
    """
    check_declared_size(annotations.source, annotations.size_xy, shape_hw)
    height, width = shape_hw
    counted_areas = [area for area in annotations.areas if not area.is_ignored]
    shapes_by_name: dict[str, list[shapely.Geometry]] = defaultdict(list)
    for name, area in zip(_assign_names(counted_areas), counted_areas, strict=True):
        shapes_by_name[name].append(_repair_shape(area))
    if len(shapes_by_name) > MAX_REGIONS:
        raise DotsegError(f"{annotations.source}: has {len(shapes_by_name)} regions; the limit is {MAX_REGIONS}")
    if not shapes_by_name:
        raise DotsegError(f"{annotations.source}: marks only what to ignore; draw a region to count in too")

    image_box = shapely.box(0, 0, width, height)
    ignored_shape = shapely.union_all([_repair_shape(area) for area in annotations.areas if area.is_ignored])
    countable_shape = image_box.difference(ignored_shape)
    regions = {}
    clipped_descriptions = []
    for name, shapes in shapes_by_name.items():
        region = shapely.union_all(shapes)
        if region.intersection(image_box).area == 0:
            raise DotsegError(f"{annotations.source}: '{name}' has no area within its {width}x{height} image")
        outside_fraction = max(shape.difference(image_box).area / shape.area for shape in shapes if shape.area)
        if outside_fraction > _MAX_OUTSIDE_FRACTION:
            clipped_descriptions.append(f"{outside_fraction:.0%} of '{name}'")
        regions[name] = region.intersection(countable_shape).buffer(0)

    flags = []
    if clipped_descriptions:
        flags.append(
            f"{format_truncated_list(clipped_descriptions)} lies outside the image: "
            "the regions may have been drawn on another image or at another scale"
        )
    return NamedRegions(regions, flags)


def _assign_names(areas: Sequence[Area]) -> list[str]:
    """Name each shape by its name, else its class, else a number.

    Where one name has several classes, each is appended: `1 (Tumor)` and `1 (Stroma)`. Names that differ only in
    letter case get the first one's spelling.
    """
    names, qualifiers = [], []
    qualifiers_by_name = defaultdict(set)
    for area in areas:
        label = "" if area.is_plain_region else normalise_text(area.label)
        name = normalise_text(area.name) or label
        qualifier = "" if fold_name(label) == fold_name(name) else label
        names.append(name)
        qualifiers.append(qualifier)
        qualifiers_by_name[fold_name(name)].add(fold_name(qualifier))

    numbered_names = (f"region {number}" for number in count(1))
    unused_names = (name for name in numbered_names if name not in qualifiers_by_name)
    spellings: dict[str, str] = {}
    assigned_names = []
    for name, qualifier in zip(names, qualifiers, strict=True):
        is_ambiguous = qualifier and len(qualifiers_by_name[fold_name(name)]) > 1
        full_name = f"{name} ({qualifier})" if is_ambiguous else name or next(unused_names)
        assigned_names.append(spellings.setdefault(fold_name(full_name), full_name))
    return assigned_names


def _repair_shape(area: Area) -> shapely.Geometry:
    """Return a valid geometry. A freehand outline may intersect itself."""
    return shapely.make_valid(area.shape, method="structure", keep_collapsed=False)
