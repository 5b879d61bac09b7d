"""The fully labelled scans of the stride sweep: Decathlon Task07, the user's own, or generated CT."""

from functools import partial
from pathlib import Path

from dotseg.core.fingerprints import fingerprint_files
from dotseg.datamodules.volumes import decathlon
from dotseg.datamodules.volumes.synthetic import write_scans
from dotseg.launch.experiments.data_sources import ArchiveData, DataSource, GeneratedData, UserDirectory

_GENERATED_SCAN_COUNT = 6
_GENERATED_TRAINING_SCAN_COUNT = 5  # after the 80:20 split


def locate_sweep_data(
    data_path: Path | None, cache_directory: Path, generated_directory: Path | None = None
) -> DataSource:
    """Select the source of a sweep, without reading or writing it.

    Args:
        data_path: A Decathlon archive or its directory, a directory of labelled scans, or None for Task07.
        cache_directory: Where archives are downloaded and extracted.
        generated_directory: If given, scans are generated there instead of downloading Task07.
    """
    if data_path is None and generated_directory:
        write_files = partial(write_scans, scan_count=_GENERATED_SCAN_COUNT, shape=(36, 32, 6), seed=0)
        return GeneratedData(generated_directory, write_files)
    if data_path is None:
        archive = cache_directory / decathlon.ARCHIVE
    elif data_path.is_file():
        archive = data_path
    elif (data_path / decathlon.ARCHIVE).is_file():
        archive = data_path / decathlon.ARCHIVE
    else:
        return UserDirectory(data_path)
    return ArchiveData(
        title="Decathlon Task07",
        path=archive,
        url=decathlon.URL,
        checksum=decathlon.CHECKSUM,
        archive_gb=decathlon.ARCHIVE_GB,
        converted_gb=decathlon.EXTRACTED_GB,
        converted_path=cache_directory / archive.stem,
        compute_fingerprint=lambda path: fingerprint_files([path]),
        convert=decathlon.extract_archive,
    )


def get_expected_training_scan_count(source: DataSource) -> int:
    """Return the training-set size of a source that is not prepared yet. An archive is assumed to be Task07."""
    return _GENERATED_TRAINING_SCAN_COUNT if isinstance(source, GeneratedData) else decathlon.TRAINING_SCAN_COUNT
