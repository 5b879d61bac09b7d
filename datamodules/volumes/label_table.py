"""Class names in a NIfTI extension: the label table of Connectome Workbench, which TotalSegmentator also writes."""

from colorsys import hsv_to_rgb
from typing import Any
from xml.etree import ElementTree

from nibabel.nifti1 import Nifti1Extension

from dotseg.core.volumes.organs import OrganNames

_CARET_EXTENSION_CODE = 30


def read_label_names(header: Any) -> OrganNames:
    """Return the names in the label table of a nibabel NIfTI header, or {} if it has none."""
    for extension in header.extensions:
        if b"<LabelTable>" in (content := extension.content):
            labels = ElementTree.fromstring(content.strip(b"\0 \n")).iter("Label")
            names = {int(label.attrib["Key"]): (label.text or "").strip() for label in labels}
            return {number: name for number, name in names.items() if number > 0 and name}
    return {}


def add_label_names(header: Any, names: OrganNames) -> None:
    """Append a label table with `names` to a nibabel NIfTI header, unless `names` is empty."""
    if not names:
        return
    root = ElementTree.Element("CaretExtension")
    volume = ElementTree.SubElement(root, "VolumeInformation", Index="0")
    table = ElementTree.SubElement(volume, "LabelTable")
    for number, name in names.items():
        hue = 0.618 * number % 1  # the golden ratio keeps consecutive classes distinct
        red, green, blue = (f"{component:.2f}" for component in hsv_to_rgb(hue, 0.7, 1))
        ElementTree.SubElement(table, "Label", Key=str(number), Red=red, Green=green, Blue=blue, Alpha="1").text = name
    ElementTree.SubElement(volume, "VolumeType").text = "Label"
    header.extensions.append(Nifti1Extension(_CARET_EXTENSION_CODE, ElementTree.tostring(root, "utf-8")))
