"""The kinds of scan source, and their discovery in directories."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import fingerprint_files
from dotseg.datamodules.directories import (
    add_unique_name,
    derive_input_name,
    list_files,
    make_no_inputs_error,
    skip_output_directories,
    warn_unsupported_files,
)
from dotseg.datamodules.pseudonyms import PatientIdentifiers, make_pseudonym
from dotseg.datamodules.volumes.dicom import DicomSeries, find_series
from dotseg.datamodules.volumes.dicom_headers import DICOM_SUFFIXES
from dotseg.datamodules.volumes.dicom_seg import DICOM_SEG_SUFFIX, is_dicom_seg
from dotseg.datamodules.volumes.export_digest import is_unedited_export
from dotseg.datamodules.volumes.series_names import assign_series_names, list_series_aliases
from dotseg.datamodules.volumes.slicer_segmentation import SLICER_SEGMENTATION_SUFFIX

MAX_SEQUENCES = 8
FIRST_SEQUENCE_SUFFIX = "_0000"
SCAN_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd")
_RAW_DATA_SUFFIXES = (".raw", ".zraw", ".raw.gz")  # the voxels of a .mhd or .nhdr header
_ITK_PATIENT_FIELD_PATTERN = re.compile(rb"^0010\|(0010|0020) ?:?=(.*)$", re.MULTILINE)
_MAX_HEADER_BYTES = 2**16


@dataclass(frozen=True, repr=False)
class RedactedFile:
    """A scan file whose path contains a patient name or id from its header or from DICOM files beside it.

    Attributes:
        former_name: The name that it would have without pseudonymisation, if that differs. It must not be shown.
    """

    path: Path
    identifiers: PatientIdentifiers = field(compare=False)
    former_name: str | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return str(self.identifiers.redact_path(self.path))


@dataclass(frozen=True)
class SequenceFiles:
    """One scan with a file per sequence, named as for nnU-Net: a_0000, a_0001 and so on."""

    files: tuple[Path | RedactedFile, ...]

    def __str__(self) -> str:
        return f"{self.files[0]} and its other sequences"


@dataclass(frozen=True)
class OrganMaskFiles:
    """One label volume with a binary mask per organ, as TotalSegmentator writes. A file's name is its organ's."""

    files: tuple[Path, ...]
    organ_names: tuple[str, ...]

    def __str__(self) -> str:
        return str(self.files[0].parent)


ScanSource = Path | RedactedFile | DicomSeries | SequenceFiles | OrganMaskFiles


def find_scans(sources: Iterable[Path], excluded_directories: Collection[Path | None] = ()) -> dict[str, ScanSource]:
    """Find the scans in files and directories, by name.

    A name that contains a patient's name or id, as the DICOM headers state them, is replaced by a pseudonym.

    Raises:
        DotsegError: If a source holds no scan, or two scans have one name.
    """
    return _find_volumes(skip_output_directories(sources), excluded_directories, label_volumes=False)


def find_label_volumes(source: Path) -> dict[str, ScanSource]:
    """Find the label volumes in a file or directory, by name.

    Of files with one name, a `.seg.nrrd` or DICOM SEG takes precedence, unless it is an unedited export of dotseg.
    """
    return _find_volumes([source], (), label_volumes=True)


def _find_volumes(
    sources: Iterable[Path], excluded_directories: Collection[Path | None], label_volumes: bool
) -> dict[str, ScanSource]:
    volumes: dict[str, ScanSource] = {}
    roots_by_series: dict[DicomSeries, Path] = {}
    for source in sources:
        paths = list_files(source, not label_volumes, excluded_directories)
        named_files, other_paths = _partition_volume_files(source, paths, label_volumes)
        series, identifiers, unsupported_paths = find_series(other_paths)
        warn_unsupported_files([identifiers.redact_path(path) for path in unsupported_paths], "scan")
        if not (named_files or series):
            raise make_no_inputs_error(identifiers.redact_path(source), [*SCAN_SUFFIXES, "a DICOM series"])
        roots_by_series |= dict.fromkeys(series, source)
        paths_by_name = dict(named_files)
        for name, path in named_files:
            if label_volumes:
                add_unique_name(volumes, name, path)
            else:
                add_unique_name(volumes, *_pseudonymise_file(name, path, paths_by_name, identifiers))
    for volume, (name, former_name) in assign_series_names(roots_by_series, reserved_names=volumes).items():
        add_unique_name(volumes, name, replace(volume, former_name=former_name))
    return sort_scans(volumes)


def _partition_volume_files(
    source: Path, paths: list[Path], label_volumes: bool
) -> tuple[list[tuple[str, Path]], list[Path]]:
    """Return the volume files with their names, and all other files. 3D Slicer saves a segmentation beside its scan."""
    named_files = []
    segmentations = []
    other_paths = []
    for path in paths:
        if name := derive_input_name(source, path, [SLICER_SEGMENTATION_SUFFIX, DICOM_SEG_SUFFIX]):
            segmentations.append((name, path))
        elif name := derive_input_name(source, path, SCAN_SUFFIXES):
            named_files.append((name, path))
        elif label_volumes and is_dicom_seg(path) and (name := derive_input_name(source, path, [*DICOM_SUFFIXES, ""])):
            segmentations.append((name, path))
        elif not path.name.lower().endswith(_RAW_DATA_SUFFIXES):
            other_paths.append(path)
    return _select_label_files(named_files, segmentations) if label_volumes else named_files, other_paths


def _select_label_files(
    label_files: list[tuple[str, Path]], segmentations: list[tuple[str, Path]]
) -> list[tuple[str, Path]]:
    """Keep for each name the user's segmentations, or else the plain label files, or else one unedited export."""
    user_segmentations = [(name, path) for name, path in segmentations if not is_unedited_export(path)]
    selected: list[tuple[str, Path]] = []
    for candidates in (user_segmentations, label_files, dict(segmentations).items()):
        selected_names = dict(selected)
        selected += [(name, path) for name, path in candidates if name not in selected_names]
    return selected


def _pseudonymise_file(
    name: str, path: Path, paths_by_name: Mapping[str, Path], dicom_identifiers: PatientIdentifiers
) -> tuple[str, Path | RedactedFile]:
    """Return a file's name and source. A name with an identifier becomes a digest, common to a scan's sequences."""
    header_identifiers = _read_header_identifiers(path)
    has_header_identifiers = header_identifiers != PatientIdentifiers()
    identifiers = (
        PatientIdentifiers.merge([dicom_identifiers, header_identifiers])
        if has_header_identifiers
        else dicom_identifiers
    )
    if not any(map(identifiers.matches_text, path.absolute().parts)):
        return name, path
    if not identifiers.matches_text(name):
        return name, RedactedFile(path, identifiers)
    stem, _, number = name.rpartition("_")
    first_sequence = paths_by_name.get(stem + FIRST_SEQUENCE_SUFFIX) if number.startswith("000") else None
    files = [file for file in list_source_files(first_sequence or path) if file.exists()]
    pseudonym = make_pseudonym("scan", fingerprint_files(files), stem if first_sequence else name)
    return f"{pseudonym}_{number}" if first_sequence else pseudonym, RedactedFile(path, identifiers, name)


def _read_header_identifiers(path: Path) -> PatientIdentifiers:
    """Return the patient's name and id that ITK copies from DICOM into a NRRD or MetaImage header."""
    values: dict[bytes, bytes] = {}
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        with suppress(OSError), path.open("rb") as file:  # an unreadable file fails when it is opened
            values = dict(_ITK_PATIENT_FIELD_PATTERN.findall(file.read(_MAX_HEADER_BYTES)))
    name, patient_id = (values.get(element, b"").decode(errors="replace") for element in (b"0010", b"0020"))
    return PatientIdentifiers.from_values([name], [patient_id])


def get_former_name(source: ScanSource) -> str | None:
    """Return the name that a scan would have without pseudonymisation, or None if it has no pseudonym."""
    if isinstance(source, SequenceFiles):
        name = get_former_name(source.files[0])
        return name and name.removesuffix(FIRST_SEQUENCE_SUFFIX)
    return source.former_name if isinstance(source, DicomSeries | RedactedFile) else None


def get_former_names(scans: Mapping[str, ScanSource]) -> dict[str, str]:
    """Map the names under which earlier releases stored grids and results to the pseudonyms that replace them."""
    return {former_name: name for name, source in scans.items() if (former_name := get_former_name(source))}


def sort_scans(scans: Mapping[str, ScanSource]) -> dict[str, ScanSource]:
    """Sort scans by name. A pseudonym sorts as the name it replaces, since the order decides the validation set."""
    return dict(sorted(scans.items(), key=lambda item: get_former_name(item[1]) or item[0]))


def build_scan_aliases(scans: Mapping[str, ScanSource]) -> dict[str, str]:
    """Map each other name that an annotation may use for a scan to the scan's name. Ambiguous ones are left out."""
    pairs: set[tuple[str, str]] = set()
    for name, source in scans.items():
        if isinstance(source, DicomSeries):
            pairs.update((alias, name) for alias in list_series_aliases(source))
        for spelling in filter(None, (name, get_former_name(source))):
            if spelling.endswith(FIRST_SEQUENCE_SUFFIX):
                pairs.add((spelling.removesuffix(FIRST_SEQUENCE_SUFFIX), name))
    counts = Counter(alias for alias, _ in pairs)
    return {alias: name for alias, name in sorted(pairs) if counts[alias] == 1} | get_former_names(scans)


def find_single_series(directory: Path) -> DicomSeries:
    """Return the only DICOM scan in `directory`."""
    series, identifiers, _ = find_series(list_files(directory))
    if len(series) != 1:
        raise DotsegError(f"{identifiers.redact_path(directory)}: holds {len(series)} DICOM series, not one")
    return series[0]


def list_source_files(source: ScanSource) -> list[Path]:
    """Return every file that holds the voxels or the geometry of `source`. The paths are not redacted."""
    if isinstance(source, DicomSeries):
        return list(source.files)
    if isinstance(source, SequenceFiles | OrganMaskFiles):
        return [path for file in source.files for path in list_source_files(file)]
    if isinstance(source, RedactedFile):
        return list_source_files(source.path)
    if source.suffix.lower() not in (".mhd", ".nhdr"):
        return [source]
    return [source, *(path for path in map(source.with_suffix, _RAW_DATA_SUFFIXES) if path.exists())]


def get_identifiers(source: ScanSource) -> PatientIdentifiers:
    """Return the patient names and ids that must not appear in text about `source`."""
    if isinstance(source, SequenceFiles):
        return get_identifiers(source.files[0])
    return source.identifiers if isinstance(source, DicomSeries | RedactedFile) else PatientIdentifiers()


@contextmanager
def redact_source_errors(source: ScanSource, *related_sources: ScanSource) -> Iterator[None]:
    """Redact the patient of `source` from the paths in a `DotsegError` that the block raises.

    Args:
        related_sources: Other files that may be named after the patient, such as the scan's grid or mask.
    """
    files = [path for member in (source, *related_sources) for path in list_source_files(member)]
    with get_identifiers(source).redact_errors([*files, *dict.fromkeys(path.parent for path in files)]):
        yield


def get_location(source: ScanSource) -> Path:
    """Return the absolute path of a series' directory or of a scan's first file. It is not redacted."""
    return (source.directory if isinstance(source, DicomSeries) else list_source_files(source)[0]).absolute()


def describe_location(source: ScanSource) -> str:
    """Return where a scan is, for the user's terminal only: the text may contain a patient's name."""
    description = source.description if isinstance(source, DicomSeries) else ""
    return f"{get_location(source)} ({description})" if description else str(get_location(source))


def make_source_row(name: str, source: ScanSource) -> dict[str, str]:
    """Return the scan's row of sources.csv, in which patient names and ids are redacted."""
    location = get_identifiers(source).redact_path(get_location(source))
    description = source.description if isinstance(source, DicomSeries) else ""
    return {"scan": name, "source": str(location), "series": description}
