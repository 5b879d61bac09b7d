"""Storage of the gallery's labels: one `x,y,class` table per image, as `dotseg nuclei classify` reads them."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.files import set_aside_file
from dotseg.core.nuclei.clicks import Clicks
from dotseg.datamodules.directories import list_files
from dotseg.datamodules.nuclei.clicks.files import read_single_image_annotations
from dotseg.datamodules.nuclei.clicks.table import write_clicks
from dotseg.launch.annotate.file_cache import FileCache

Pixel = tuple[int, int]  # x and y indices
ImageLabels = Mapping[Pixel, str]
_HEADER = b"x,y,class"


class GalleryLabels:
    """Reads and writes the class of single nuclei.

    Raises:
        DotsegError: If `directory` holds other files, whose labels the classifier would mix with these.
    """

    def __init__(self, directory: Path, image_names: Collection[str]) -> None:
        self._paths = {name: directory / f"{name}.csv" for name in image_names}
        self._caches = {name: FileCache([path], partial(_read_labels, path)) for name, path in self._paths.items()}
        if other_paths := sorted(set(list_files(directory)) - set(self._paths.values())):
            raise DotsegError(
                f"{other_paths[0]}: is not the gallery's table of one of these images; give the gallery a directory "
                "of its own"
            )

    def read_labels(self, name: str) -> ImageLabels:
        """Return the class of each labelled pixel of one image."""
        return self._caches[name].get_value()

    def read_all_labels(self) -> dict[str, ImageLabels]:
        """Return the labels of the images that have any, by image name."""
        return {name: labels for name in self._paths if (labels := self.read_labels(name))}

    def write_label(self, name: str, pixel: Pixel, class_name: str | None) -> None:
        """Set one label, or remove it with None. A table with other columns is set aside first."""
        path = self._paths[name]
        changed_labels = {**self.read_labels(name), pixel: class_name}
        labels = {point: label for point, label in changed_labels.items() if label}
        if path.exists() and path.read_bytes().splitlines()[:1] != [_HEADER]:
            set_aside_file(path.parent, path.name)
        if labels:
            write_clicks(path, Clicks(np.array(list(labels)), list(labels.values())))
        else:
            path.unlink(missing_ok=True)
        self._caches[name].clear()


def _read_labels(path: Path) -> ImageLabels:
    if not path.exists():
        return {}
    annotations = read_single_image_annotations(path)
    pixels_xy = np.floor(annotations.points_xy).astype(int).tolist()
    return {(x, y): name for (x, y), name in zip(pixels_xy, annotations.classes, strict=True)}
