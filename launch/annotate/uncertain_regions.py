"""Reading the uncertain regions that `predict` writes, so that the page can offer them as tiles."""

from collections.abc import Collection
from pathlib import Path

import shapely

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.datamodules.nuclei.clicks.geojson import read_features
from dotseg.launch.annotate.tile_choice import Tile

UNCERTAIN_REGIONS_DIRECTORY = "places"


def read_uncertain_tiles(results_directory: Path, image_names: Collection[str]) -> list[Tile]:
    """Return the uncertain regions of the named images, the most uncertain first.

    Args:
        results_directory: The output directory of `predict`, or its `places` sub-directory.

    Raises:
        DotsegError: If there is no region for any of the images.
    """
    directory = results_directory
    if (results_directory / UNCERTAIN_REGIONS_DIRECTORY).is_dir() or directory.name != UNCERTAIN_REGIONS_DIRECTORY:
        directory = results_directory / UNCERTAIN_REGIONS_DIRECTORY
    uncertainties: dict[Tile, float] = {}
    for name in image_names:
        path = directory / f"{name}.geojson"
        with wrap_read_errors(path, "uncertain regions"):
            for feature in read_features(path) if path.exists() else ():
                left, top, right, bottom = map(round, shapely.geometry.shape(feature["geometry"]).bounds)
                uncertainties[name, (left, top, right, bottom)] = feature["properties"]["measurements"]["doubt"]
    if not uncertainties:
        raise DotsegError(
            f"--places: {directory} has no region in these images; "
            "give the directory that `dotseg nuclei predict` wrote for them, or leave the option out"
        )
    return sorted(uncertainties, key=lambda tile: -uncertainties[tile])
