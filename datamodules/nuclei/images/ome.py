"""The files of an OME-TIFF image. tifffile assembles the planes, from OME-XML that has been checked here."""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tifffile import TiffFile

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.images.references import resolve_reference
from dotseg.datamodules.nuclei.images.truncation import check_file_complete, is_tiff

_TIFF_DATA_PATH = "{*}Pixels/{*}TiffData"


@dataclass(frozen=True)
class OmeLayout:
    """The OME images that have a plane in one TIFF file.

    Attributes:
        xml: OME-XML that describes only these images, for `TiffFile(omexml=...)`. None if there is no usable XML.
        other_files: The UUID of each other file that holds planes of these images.
        metadata_file: The companion or master file that holds the XML, if the TIFF file does not.
    """

    xml: str | None = None
    other_files: dict[Path, str] = field(default_factory=dict)
    metadata_file: Path | None = None

    def check_files_complete(self, path: Path) -> None:
        """Raise a `DotsegError` if another file of the image at `path` is missing, truncated or of another image."""
        for other_file, uuid in self.other_files.items():
            if not other_file.is_file():
                raise DotsegError(
                    f"{path}: is part of a multi-file image whose file {other_file.name} is missing; "
                    "copy all of its files, under their original names"
                )
            check_file_complete(other_file)
            xml = _read_embedded_xml(other_file)
            if xml and uuid not in xml:
                raise DotsegError(
                    f"{path}: refers to {other_file.name}, which belongs to another image; "
                    "give each image a directory, and its files their original names"
                )


def read_ome_layout(path: Path) -> OmeLayout:
    """Read which files hold the image in the TIFF file at `path`, without opening those that hold only pixels.

    Raises:
        DotsegError: If one of them lies outside the directory of `path`.
    """
    root = _parse_xml(_read_embedded_xml(path))
    if root is None:
        return OmeLayout()
    file_uuid = root.get("UUID")
    real_path = path.resolve() if path.is_symlink() else path  # tifffile looks for the other files beside this one

    metadata_file = None
    if (binary_only := root.find("{*}BinaryOnly")) is not None:
        metadata_file = resolve_reference(path, binary_only.get("MetadataFile", ""), real_path.parent)
        root = _parse_xml(_read_metadata_file(metadata_file))
        if root is None:
            return OmeLayout()

    recorded_name = _find_recorded_name(root, real_path.name, file_uuid)
    images = [deepcopy(image) for image in root.iterfind("{*}Image") if _has_plane_in_file(image, recorded_name)]
    if not images:
        return OmeLayout()

    other_files = {}
    for tiff_data in (element for image in images for element in image.iterfind(_TIFF_DATA_PATH)):
        for reference in tiff_data.findall("{*}UUID"):
            name = reference.get("FileName", recorded_name)
            if name == recorded_name:
                tiff_data.remove(reference)
            else:
                other_files[resolve_reference(path, name, real_path.parent)] = (reference.text or "").strip()
                reference.text = name  # tifffile tells files apart by this text, which some writers repeat
    reduced_root = Element(root.tag)
    reduced_root.extend([*images, *root.iterfind("{*}StructuredAnnotations")])
    return OmeLayout(ElementTree.tostring(reduced_root, "unicode"), other_files, metadata_file)


def _read_embedded_xml(path: Path) -> str | None:
    with TiffFile(path) as file:
        return file.ome_metadata


def _read_metadata_file(path: Path) -> str | bytes | None:
    if not path.is_file():
        return None
    return _read_embedded_xml(path) if is_tiff(path) else path.read_bytes()


@lru_cache(maxsize=4)  # all files of a plate share one large document
def _parse_xml(xml: str | bytes | None) -> Element | None:
    try:
        return ElementTree.fromstring(xml) if xml else None
    except ElementTree.ParseError:
        return None


def _find_recorded_name(root: Element, file_name: str, uuid: str | None) -> str:
    """Return what the XML calls a file that may have been renamed since."""
    references = root.iterfind(f"{{*}}Image/{_TIFF_DATA_PATH}/{{*}}UUID[@FileName]")
    uuids_by_name = {reference.attrib["FileName"]: reference.text for reference in references}
    names_with_uuid = [name for name, other_uuid in uuids_by_name.items() if uuid and other_uuid == uuid]
    if len(names_with_uuid) == 1:
        return names_with_uuid[0]
    return next(iter(uuids_by_name)) if len(uuids_by_name) == 1 else file_name


def _has_plane_in_file(image: Element, file_name: str) -> bool:
    references = (tiff_data.find("{*}UUID") for tiff_data in image.iterfind(_TIFF_DATA_PATH))
    return any(reference is None or reference.get("FileName", file_name) == file_name for reference in references)
