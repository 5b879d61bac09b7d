"""The names of DICOM scans in tables and output files."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from dotseg.core.fingerprints import compute_fingerprint, fingerprint_files
from dotseg.datamodules.names import convert_path_to_name
from dotseg.datamodules.pseudonyms import make_pseudonym
from dotseg.datamodules.volumes.dicom import DicomSeries


class SeriesName(NamedTuple):
    """A scan's name, and the one that it replaces if that would reveal the patient."""

    name: str
    former_name: str | None = None


def assign_series_names(
    roots_by_series: Mapping[DicomSeries, Path], reserved_names: Collection[str]
) -> dict[DicomSeries, SeriesName]:
    """Give each scan a unique name.

    A series that has a directory to itself, directly in the one that the user gave, takes that directory's name unless
    it contains the patient's name or id. Any other takes its pseudonym, since exports choose the deeper directories'
    names. The volumes of one series add their labels.

    Args:
        roots_by_series: The file or directory in which each scan was searched for.
        reserved_names: The names of the scans that are not DICOM.
    """
    plain_names = _choose_plain_names(roots_by_series, reserved_names)
    plain_counts = Counter(plain_names.values())
    names = {}
    sensitive_names = {}
    for series, name in plain_names.items():
        is_sensitive = not name.startswith(series.pseudonym) and series.identifiers.matches_text(
            _get_directory_name(series)
        )
        if plain_counts[name] > 1:  # anonymisers may give every series one UID
            directory = convert_path_to_name(_get_relative_directory(series, roots_by_series[series]), "")
            name += f"-{_fingerprint_first_file(series)[:4]}{compute_fingerprint(directory)[:4]}"
            is_sensitive = series.identifiers.matches_text(directory)
        if is_sensitive:
            sensitive_names[series] = name
        else:
            names[series] = SeriesName(name)

    pseudonyms = {series: _make_series_pseudonym(series) for series in sensitive_names}
    pseudonym_counts = Counter([*pseudonyms.values(), *(name for name, _ in names.values()), *reserved_names])
    copy_counts: Counter[str] = Counter()
    for series, name in pseudonyms.items():
        if pseudonym_counts[name] > 1:
            name += f"-{_fingerprint_first_file(series)[:8]}"
        copy_counts[name] += 1
        suffix = f"-copy{copy_counts[name]}" if copy_counts[name] > 1 else ""
        names[series] = SeriesName(name + suffix, sensitive_names[series])
    return names


def list_series_aliases(series: DicomSeries) -> list[str]:
    """Return the names that a scan would have if another directory were searched."""
    stems = series.pseudonym, _get_directory_name(series)
    return [_append_label(stem, series) for stem in stems]


def _choose_plain_names(
    roots_by_series: Mapping[DicomSeries, Path], reserved_names: Collection[str]
) -> dict[DicomSeries, str]:
    """Name each scan by its directory or its pseudonym, without regard to patient identifiers or to collisions."""
    series_by_directory_name = defaultdict(list)
    for series in roots_by_series:
        series_by_directory_name[_get_directory_name(series)].append(series)
    names = {}
    for directory_name, members in series_by_directory_name.items():
        # A 3-D localizer beside a scan does not cost that scan its directory's name.
        candidates = [series for series in members if not series.has_scout_description] or members
        is_single_series = (
            len({(series.directory, series.pseudonym, series.patient_digest) for series in candidates}) == 1
        )
        for series in members:
            is_top_level = roots_by_series[series] in (series.directory, series.directory.parent)
            has_directory = is_single_series and series in candidates and directory_name not in reserved_names
            names[series] = _append_label(
                directory_name if has_directory and is_top_level else series.pseudonym, series
            )
    return names


def _make_series_pseudonym(series: DicomSeries) -> str:
    """Return the series' pseudonym or, if it has no UID, one from the content of its first file."""
    prefix = series.pseudonym.partition("-")[0]
    has_uid = series.pseudonym != make_pseudonym(prefix, "")
    return _append_label(
        series.pseudonym if has_uid else make_pseudonym(prefix, _fingerprint_first_file(series)), series
    )


def _fingerprint_first_file(series: DicomSeries) -> str:
    return fingerprint_files(path for path in series.files[:1] if path.exists())


def _append_label(stem: str, series: DicomSeries) -> str:
    return f"{stem}-{series.label}" if series.label else stem


def _get_relative_directory(series: DicomSeries, root: Path) -> Path:
    return Path(root.name) if root in series.files else series.directory.relative_to(root)


def _get_directory_name(series: DicomSeries) -> str:
    return convert_path_to_name(Path(Path(os.path.normpath(series.directory.absolute())).name), "")
