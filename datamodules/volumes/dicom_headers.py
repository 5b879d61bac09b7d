"""Parsing of DICOM headers into frames, for single-frame and enhanced multi-frame images alike."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from dotseg.core.errors import wrap_read_errors
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.datamodules.pseudonyms import PatientIdentifiers

DICOM_SUFFIXES = (".dcm", ".ima")
_SCAN_MODALITIES = ("CT", "MR", "PT", "NM", "US", "OT", "")
_SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"  # ends compressed pixel data (DICOM PS3.5, A.4)
_TAIL_BYTES = 2**16
# The attributes that distinguish the volumes of one series, in the order in which a series is split by them.
_KEYWORDS_BY_DIMENSION = {
    "type": ("FrameType", "ImageType"),
    "component": ("ComplexImageComponent",),
    "echo": ("EchoNumbers",),
    "te": ("EffectiveEchoTime", "EchoTime"),
    "ti": ("InversionTimes", "InversionTime"),
    "b": ("DiffusionBValue",),
    "direction": ("DiffusionGradientOrientation",),
    "kernel": ("ConvolutionKernel",),
    "stack": ("StackID",),
    "time": ("TemporalPositionIndex", "TemporalPositionIdentifier"),
    "acquisition": ("FrameAcquisitionNumber", "AcquisitionNumber"),
    "trigger": ("NominalCardiacTriggerDelayTime", "TriggerTime"),
    "start": ("FrameAcquisitionDateTime", "AcquisitionTime"),
}
DIMENSIONS = tuple(_KEYWORDS_BY_DIMENSION)
# The functional groups (DICOM PS3.3, C.7.6.16) that hold the attributes read here.
_FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "MRImageFrameTypeSequence",
    "CTImageFrameTypeSequence",
    "CTReconstructionSequence",
    "MREchoSequence",
    "MRModifierSequence",
    "MRDiffusionSequence",
    "CardiacSynchronizationSequence",
)


@dataclass(frozen=True, eq=False)
class Frame:
    """One 2-D image of a DICOM file. A tuple is empty, and a number is None, where the header has no value.

    Attributes:
        index: The frame's index in its file.
        size: (rows, columns).
        position: The centre of the first pixel, in LPS millimetres.
        orientation: The direction cosines of a row and then of a column.
        pixel_spacing_mm: The distance between rows and then between columns.
        rescale: The slope and intercept from stored values to physical units.
        image_number: The number that a viewer shows: InstanceNumber, or the position in a multi-frame stack.
        dimensions: The frame's value for each of `DIMENSIONS`.
    """

    path: Path
    index: int
    instance_uid: str
    size: tuple[int, int]
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing_mm: tuple[float, ...]
    thickness_mm: float | None
    slice_spacing_mm: float | None
    rescale: tuple[float, float]
    image_number: int | None
    dimensions: tuple[tuple[Any, ...], ...]


@dataclass(frozen=True, eq=False)
class DicomHeader:
    """What grouping needs from one DICOM file.

    Attributes:
        patient_digest: Equal for the files of one patient.
        frames: The frames that may be slices of a scan.
        declared_image_count: The number of images that the header states for the series, or 0.
        is_damaged: The file is empty, truncated or unparsable.
        rejection_reason: Why an intact file is not part of a scan, or None.
    """

    path: Path
    series_uid: str = ""
    series_number: str = ""
    description: str = ""
    modality: str = ""
    patient_digest: str = ""
    identifiers: PatientIdentifiers = PatientIdentifiers()  # noqa: RUF009  (it is immutable)
    frames: tuple[Frame, ...] = ()
    declared_image_count: int = 0
    is_damaged: bool = False
    rejection_reason: str | None = None


def is_dicom(path: Path) -> bool:
    """Return whether `path` has a DICOM suffix or, since slices often have none, the DICOM prefix."""
    if path.suffix.lower() in DICOM_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def read_header(path: Path) -> DicomHeader:
    """Parse the header of one file. A file that cannot be parsed is returned as damaged, and raises nothing."""
    import pydicom  # slow to import

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # most exports have values that violate the standard
            dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            return _parse_dataset(path, dataset, file)
    except Exception:  # pydicom raises many types on corrupt input
        return DicomHeader(path, is_damaged=True)


def count_indexed_images(dicomdir_path: Path) -> dict[str, int]:
    """Return the number of image files that a DICOMDIR lists for each series UID."""
    import pydicom

    counts: dict[str, int] = {}
    with wrap_read_errors(dicomdir_path, "a DICOMDIR"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        series_uid = ""
        for record in pydicom.dcmread(dicomdir_path).DirectoryRecordSequence:
            if record.DirectoryRecordType == "SERIES":
                series_uid = str(record.SeriesInstanceUID)
            elif record.DirectoryRecordType == "IMAGE":
                counts[series_uid] = counts.get(series_uid, 0) + 1
    return counts


def _parse_dataset(path: Path, dataset: Any, file: BinaryIO) -> DicomHeader:
    """Build the header of `dataset`. `file` is positioned at the pixel data."""
    modality = str(dataset.get("Modality", ""))
    frames: list[Frame] = []
    reason: str | None
    if modality not in _SCAN_MODALITIES or "Rows" not in dataset:
        reason = "it is DICOM, but no image of a scan"
        sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
        is_damaged = modality in _SCAN_MODALITIES and (not sop_class or "Image Storage" in sop_class.name)
    else:
        frames = parse_frames(path, dataset)
        reason = _get_rejection_reason(dataset, frames)
        is_damaged = reason is None and not _has_complete_pixel_data(dataset, file)
    return DicomHeader(
        path,
        series_uid=str(dataset.get("SeriesInstanceUID", "")),
        series_number=str(dataset.get("SeriesNumber") or ""),
        description=str(dataset.get("SeriesDescription", "")),
        modality=modality,
        patient_digest=compute_fingerprint(
            str(dataset.get("PatientID") or dataset.get("StudyInstanceUID") or path.parent)
        ),
        identifiers=PatientIdentifiers.from_dicom(dataset),
        frames=() if reason else tuple(frame for frame in frames if not _is_localizer(frame)),
        declared_image_count=_get_declared_image_count(dataset),
        is_damaged=is_damaged,
        rejection_reason=reason,
    )


def _get_rejection_reason(dataset: Any, frames: list[Frame]) -> str | None:
    if all(map(_is_localizer, frames)):
        return "it is a scout"
    if "MOSAIC" in (dataset.get("ImageType") or ()):
        return "it is a mosaic of slices; convert it to NIfTI with dcm2niix"
    is_positioned = frames[0].position and frames[0].orientation
    if dataset.get("SamplesPerPixel", 1) != 1 or not (is_positioned or len(frames) > 1):
        return "it is a screenshot or report, not a slice"
    return None


def _is_localizer(frame: Frame) -> bool:
    return "LOCALIZER" in frame.dimensions[DIMENSIONS.index("type")]


def _get_declared_image_count(dataset: Any) -> int:
    keywords = ("ImagesInAcquisition", "NumberOfSlices", "NumberOfSeriesRelatedInstances")
    return max(int(dataset.get(keyword) or 0) for keyword in keywords)


def _has_complete_pixel_data(dataset: Any, file: BinaryIO) -> bool:
    """Check the length of the pixel data without decoding it."""
    start = file.tell()
    stop = file.seek(0, 2)
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if syntax and (not syntax.is_transfer_syntax or syntax.is_deflated):
        return True  # the length cannot be predicted
    if syntax and syntax.is_encapsulated:
        file.seek(max(start, stop - _TAIL_BYTES))
        return _SEQUENCE_DELIMITER in file.read()
    pixel_count = dataset.Rows * dataset.Columns * int(dataset.get("NumberOfFrames") or 1)
    element_header_bytes = 12 if syntax and not syntax.is_implicit_VR else 8
    return bool(stop - start - element_header_bytes >= pixel_count * dataset.BitsAllocated // 8)


def parse_frames(path: Path, dataset: Any) -> list[Frame]:
    """Return every frame of a `pydicom.Dataset`, in stored order."""
    per_frame_groups = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if per_frame_groups and len(per_frame_groups) != frame_count:
        raise ValueError("NumberOfFrames contradicts the per-frame functional groups")
    shared_items = [
        item for groups in dataset.get("SharedFunctionalGroupsSequence") or () for item in _list_group_items(groups)
    ]
    frames = []
    for index in range(frame_count):
        frame_items = _list_group_items(per_frame_groups[index]) if per_frame_groups else []
        frames.append(_parse_frame(path, index, dataset, [*frame_items, *shared_items, dataset]))
    return frames


def _list_group_items(functional_groups: Any) -> list[Any]:
    items = [item for keyword in _FUNCTIONAL_GROUPS for item in functional_groups.get(keyword) or ()]
    return items + [nested for item in items for nested in item.get("DiffusionGradientDirectionSequence") or ()]


def _parse_frame(path: Path, index: int, dataset: Any, items: list[Any]) -> Frame:
    """Build one frame. `items` are the datasets to search for an attribute, in order of precedence."""
    keyword_sets = [set(item.dir()) if item is not dataset else dataset for item in items]

    def get_values(*keywords: str) -> tuple[Any, ...]:
        for keyword in keywords:
            for item, present in zip(items, keyword_sets, strict=True):
                if keyword in present and (element := item[keyword]).VM:
                    values = element.value if element.VM > 1 else [element.value]
                    return tuple(float(value) if isinstance(value, int | float) else str(value) for value in values)
        return ()

    def get_number(keyword: str) -> float | None:
        return next((value for value in get_values(keyword) if isinstance(value, float)), None)

    is_multi_frame = "PerFrameFunctionalGroupsSequence" in dataset and dataset.get("NumberOfFrames") != 1
    image_number = get_number("InStackPositionNumber" if is_multi_frame else "InstanceNumber")
    return Frame(
        path,
        index,
        instance_uid=str(dataset.get("SOPInstanceUID") or dataset.file_meta.get("MediaStorageSOPInstanceUID") or path),
        size=(dataset.Rows, dataset.Columns),
        position=tuple(map(float, get_values("ImagePositionPatient"))),
        orientation=tuple(map(float, get_values("ImageOrientationPatient"))),
        pixel_spacing_mm=tuple(map(float, get_values("PixelSpacing"))),
        thickness_mm=get_number("SliceThickness"),
        slice_spacing_mm=get_number("SpacingBetweenSlices"),
        rescale=(get_number("RescaleSlope") or 1.0, get_number("RescaleIntercept") or 0.0),
        image_number=None if image_number is None else int(image_number),
        dimensions=tuple(get_values(*keywords) for keywords in _KEYWORDS_BY_DIMENSION.values()),
    )
