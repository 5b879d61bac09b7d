"""Task07 Pancreas of the Medical Segmentation Decathlon (Antonelli et al., 2022; CC BY-SA 4.0)."""

import shutil
import tarfile
from pathlib import Path, PurePosixPath

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.datamodules.download import ProgressCallback

ARCHIVE = "Task07_Pancreas.tar"
URL = f"https://msd-for-monai.s3-us-west-2.amazonaws.com/{ARCHIVE}"
CHECKSUM = "md5:4f7080cfca169fa8066d17ce6eb061e4"
ARCHIVE_GB = 12.3  # approximately
EXTRACTED_GB = 8.2
TRAINING_SCAN_COUNT = 225  # 80% of the 281 labelled scans
_DIRECTORIES = ("imagesTr", "labelsTr")


def extract_archive(
    archive: Path, output_directory: Path, report_progress: ProgressCallback = lambda fraction: None
) -> list[Path]:
    """Extract the labelled cases into `imagesTr/` and `labelsTr/`, and return the paths of the files written.

    Only a member's last two path components are used, so no member can be written outside `output_directory`.
    """
    written_paths = []
    with wrap_read_errors(archive, "a Decathlon archive"), tarfile.open(archive) as tar:
        members = [member for member in tar if _is_labelled_case_file(member)]
        if not members:
            raise DotsegError(f"{archive}: holds no imagesTr or labelsTr")
        for member in members:
            path = output_directory.joinpath(*PurePosixPath(member.name).parts[-2:])
            path.parent.mkdir(parents=True, exist_ok=True)
            source = tar.extractfile(member)
            assert source is not None
            with source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
            written_paths.append(path)
            report_progress(len(written_paths) / len(members))
    return written_paths


def _is_labelled_case_file(member: tarfile.TarInfo) -> bool:
    path = PurePosixPath(member.name)
    return member.isfile() and path.parent.name in _DIRECTORIES and not path.name.startswith(".")
