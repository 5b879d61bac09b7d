"""An early check of the pixel sizes, which would otherwise matter only after the labelling is done."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.datamodules.nuclei.images.files import open_raster


def check_pixel_sizes(image_paths: Iterable[Path]) -> str:
    """Return a warning if any image states no pixel size, or else an empty string."""
    sized_names: list[str] = []
    unsized_names: list[str] = []
    for path in image_paths:
        with suppress(DotsegError):  # an unreadable image is reported when it is opened for labelling
            names = sized_names if open_raster(path).pixel_size else unsized_names
            names.append(path.name)
    if not unsized_names:
        return ""
    if not sized_names:
        return "The images state no pixel size, so results will have no densities. Start again with --um-per-px."
    return (
        f"No pixel size is stated in {format_truncated_list(unsized_names)}, but one is in {sized_names[0]}, and "
        "training cannot mix the two kinds. Start again with --default-um-per-px."
    )
