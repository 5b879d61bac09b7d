"""Writing a mask as a DICOM Segmentation (SEG) that refers to its source series, through highdicom."""

import io
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.uid import CTImageStorage, generate_uid

from dotseg.core.colours import Colour, assign_organ_colours
from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.organs import format_default_name, normalise_organ_name
from dotseg.datamodules.volumes.dicom import DicomSeries
from dotseg.datamodules.volumes.dicom_headers import Frame
from dotseg.datamodules.volumes.export_digest import DIGEST_PLACEHOLDER, write_with_digest

# The required (type 2) attributes by which an archive assigns an object to its patient and study. No other is copied.
_IDENTITY_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber"),
)
_SHARED_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
_SERIES_NUMBER = 900  # after the acquired series
_MAX_LABEL_LENGTH = 64  # of the value representation LO
_PROPERTY_TYPES = {normalise_organ_name(code.meaning): code for code in codes.CID7151.concepts.values()}


def write_dicom_seg(
    path: Path,
    labels: np.ndarray,
    series: DicomSeries,
    geometry: Geometry,
    names: Mapping[int, str],
    is_automatic: bool,
) -> None:
    """Write a binary SEG with one segment per class. Each frame refers to the source image that it lies on.

    Args:
        labels: (columns, rows, frames) class numbers, in the order of `series.frames`.
        names: The name of every class, including those without a voxel.
        is_automatic: False if the user's points or corrections have shaped the mask.
    """
    segment_numbers = np.zeros(max(names) + 1, np.min_scalar_type(len(names)))
    segment_numbers[list(names)] = np.arange(1, len(names) + 1)
    descriptions = [
        _describe_segment(number, label, names[label], colour, is_automatic)
        for number, (label, colour) in enumerate(assign_organ_colours(list(names)).items(), 1)
    ]
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # most exports have values that violate the standard
        header = _read_source_header(series)
        slice_spacing_mm = 1000 * geometry.voxel_ml / np.prod(series.frames[0].pixel_spacing_mm)
        segmentation = highdicom.seg.Segmentation(
            source_images=[
                _build_source_image(header, frame, index, slice_spacing_mm) for index, frame in enumerate(series.frames)
            ],
            pixel_array=segment_numbers[labels.T],
            segmentation_type="BINARY",
            segment_descriptions=descriptions,
            series_instance_uid=generate_uid(),
            series_number=_SERIES_NUMBER,
            series_description="dotseg segmentation",
            sop_instance_uid=generate_uid(),
            instance_number=1,
            manufacturer="dotseg",
            manufacturer_model_name="dotseg",
            software_versions=version("dotseg"),
            device_serial_number="0",
            content_label="DOTSEG",
        )
        # highdicom validates these on construction, which would reject an anonymiser's placeholders.
        for keyword in _IDENTITY_KEYWORDS:
            setattr(segmentation, keyword, str(header.get(keyword) or ""))
        _set_source_references(segmentation, header, series.frames)
        segmentation.preamble = DIGEST_PLACEHOLDER.ljust(128, b"\0")
        segmentation.save_as(buffer)
    write_with_digest(path, buffer.getvalue())


def _read_source_header(series: DicomSeries) -> pydicom.Dataset:
    """Read the first image's header, and derive the UIDs that an anonymiser has removed, since a SEG requires them."""
    header = pydicom.dcmread(series.frames[0].path, stop_before_pixels=True, force=True)
    header.SOPClassUID = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or CTImageStorage
    for keyword in _SHARED_UID_KEYWORDS:
        derived_uid = generate_uid(entropy_srcs=[keyword, series.frames[0].instance_uid])
        setattr(header, keyword, header.get(keyword) or derived_uid)
    return header


def _describe_segment(
    number: int, label: int, name: str, colour: Colour, is_automatic: bool
) -> highdicom.seg.SegmentDescription:
    description = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=name.replace("\\", "/")[:_MAX_LABEL_LENGTH],
        segmented_property_category=codes.SCT.AnatomicalStructure,
        segmented_property_type=_PROPERTY_TYPES.get(normalise_organ_name(name), codes.SCT.Tissue),
        algorithm_type="AUTOMATIC" if is_automatic else "SEMIAUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            "dotseg", codes.DCM.ArtificialIntelligence, version("dotseg")
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*colour),
    )
    description.SegmentDescription = format_default_name(label)  # segment numbers must be consecutive
    return description


def _build_source_image(header: pydicom.Dataset, frame: Frame, index: int, slice_spacing_mm: float) -> pydicom.Dataset:
    """Describe one frame as a single-frame image, since highdicom copies all patient attributes of its sources."""
    image = pydicom.Dataset()
    for keyword in _IDENTITY_KEYWORDS:
        setattr(image, keyword, None)
    image.SpecificCharacterSet = "ISO_IR 192"  # UTF-8, for the class names
    image.SOPClassUID = CTImageStorage
    image.SOPInstanceUID = f"1.{index}"  # until `_set_source_references`, since frames may share their true UID
    for keyword in _SHARED_UID_KEYWORDS:
        setattr(image, keyword, header.get(keyword))
    image.Rows, image.Columns = frame.size
    image.ImagePositionPatient = _format_decimals(frame.position)
    image.ImageOrientationPatient = _format_decimals(frame.orientation)
    image.PixelSpacing = _format_decimals(frame.pixel_spacing_mm)
    thickness_mm = frame.thickness_mm or slice_spacing_mm
    image.SliceThickness, image.SpacingBetweenSlices = _format_decimals([thickness_mm, slice_spacing_mm])
    image.LossyImageCompression = header.get("LossyImageCompression") or "00"
    return image


def _format_decimals(values: Sequence[float]) -> list[str]:
    return [pydicom.valuerep.format_number_as_ds(float(value)) for value in values]


def _set_source_references(segmentation: pydicom.Dataset, header: pydicom.Dataset, frames: Sequence[Frame]) -> None:
    """Replace the references to the results of `_build_source_image` by those to the true images and frames."""
    frame_groups = segmentation.PerFrameFunctionalGroupsSequence
    references = [groups.DerivationImageSequence[0].SourceImageSequence[0] for groups in frame_groups]
    # The segments of one slice share their reference, so all are resolved before any is changed.
    source_frames = [frames[int(reference.ReferencedSOPInstanceUID.removeprefix("1."))] for reference in references]
    for reference, frame in zip(references, source_frames, strict=True):
        reference.ReferencedSOPClassUID = header.SOPClassUID
        reference.ReferencedSOPInstanceUID = frame.instance_uid
        if "PerFrameFunctionalGroupsSequence" in header:
            reference.ReferencedFrameNumber = frame.index + 1
    instances = []
    for instance_uid in dict.fromkeys(frame.instance_uid for frame in frames):
        instance = pydicom.Dataset()
        instance.ReferencedSOPClassUID = header.SOPClassUID
        instance.ReferencedSOPInstanceUID = instance_uid
        instances.append(instance)
    segmentation.SourceImageSequence = instances
    segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = instances
