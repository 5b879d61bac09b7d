"""Where an experiment's data comes from, and whether its content is public.

Data is public only if dotseg generated it, or converted it from an archive with the published checksum, and its
directory has exactly those files with exactly that content. A name or a layout never makes data public.
"""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dotseg.core.errors import format_truncated_list
from dotseg.core.fingerprints import compute_file_digest
from dotseg.core.progress import ProgressReporter
from dotseg.datamodules.download import ProgressCallback, download_file, matches_checksum
from dotseg.launch.runs.locks import lock_directory
from dotseg.launch.runs.stage import Stage, archive_path

log = logging.getLogger("dotseg")


@dataclass(frozen=True)
class PreparedData:
    """A directory of images or scans with labels, and whether its content is verified as public."""

    directory: Path
    is_public: bool


@dataclass(frozen=True)
class UserDirectory:
    """The user's own data, which is never public."""

    directory: Path

    def is_prepared(self) -> bool:
        """Return whether `prepare` has nothing to write."""
        return True

    def prepare(self) -> PreparedData:
        """Return the directory as it is."""
        return PreparedData(self.directory, is_public=False)


@dataclass(frozen=True)
class GeneratedData:
    """Synthetic data. `write_files` fills a directory, with the same bytes at every call."""

    directory: Path
    write_files: Callable[[Path], None]

    def is_prepared(self) -> bool:
        """Return whether the directory holds exactly the generated files."""
        if not self.directory.is_dir():
            return False
        with TemporaryDirectory() as reference_directory:
            self.write_files(Path(reference_directory))
            return _compute_tree_digests(Path(reference_directory)) == _compute_tree_digests(self.directory)

    def prepare(self) -> PreparedData:
        """Generate the data. A directory with any other content is first moved to `replaced/`."""
        if not self.is_prepared():
            if self.directory.exists():
                archive_path(self.directory)
            self.write_files(self.directory)
        return PreparedData(self.directory, is_public=True)


@dataclass(frozen=True, kw_only=True)
class ArchiveData:
    """A published archive, or the user's data in its layout, which is converted once into a cache directory.

    Attributes:
        path: The archive or its unpacked directory. It is downloaded from `url` if it does not exist.
        checksum: That of the published archive, as `<algorithm>:<hex digest>`.
        converted_path: The directory for the published archive's conversion. Other content gets a suffix, so that it
            never appears at a path from which a concurrent run on the public data is reading.
        compute_fingerprint: Returns a fingerprint of the content of `path`, and of the conversion's parameters.
        convert: Converts `path` into a directory, and returns the files that it wrote.
    """

    title: str
    path: Path
    url: str
    checksum: str
    archive_gb: float
    converted_gb: float
    converted_path: Path
    compute_fingerprint: Callable[[Path], str]
    convert: Callable[[Path, Path, ProgressCallback], list[Path]]

    @property
    def needs_download(self) -> bool:
        """Whether `prepare` would download the archive."""
        return not self.path.exists()

    def is_prepared(self) -> bool:
        """Return whether the archive is present and converted."""
        if self.needs_download:
            return False
        return self._stage.is_finished and self._stage.record["fingerprint"] == self._fingerprint

    def prepare(self) -> PreparedData:
        """Download and convert the archive where needed, and verify the converted files."""
        if not self.is_prepared():
            with lock_directory(self.converted_path.parent):
                if self.needs_download:
                    with closing(ProgressReporter(f"Downloading {self.title}")) as progress:
                        download_file(self.url, self.path, self.checksum, progress.update)
                self._stage.ensure_result(self._fingerprint, self._convert_archive)
        if not self._has_published_checksum:
            log.info("%s does not have the checksum of %s, so it is treated as private", self.path, self.title)
        is_public = self._has_published_checksum and self._verify_converted_files()
        return PreparedData(self._stage.directory, is_public)

    @cached_property
    def _has_published_checksum(self) -> bool:
        return matches_checksum(self.path, self.checksum)

    @cached_property
    def _fingerprint(self) -> str:
        return self.compute_fingerprint(self.path)

    @property
    def _stage(self) -> Stage:
        suffix = "" if self._has_published_checksum else f"-{self._fingerprint}"
        return Stage(self.converted_path.with_name(self.converted_path.name + suffix))

    def _convert_archive(self, stage: Stage) -> dict[str, Any]:
        with closing(ProgressReporter(f"Converting {self.path.name}")) as progress:
            written_paths = self.convert(self.path, stage.directory, progress.update)
        if not self._has_published_checksum:
            return {}
        # The directory is not listed, since it may also hold files that the conversion did not write.
        digests = {path.relative_to(stage.directory).as_posix(): compute_file_digest(path) for path in written_paths}
        return {"digests": digests}

    def _verify_converted_files(self) -> bool:
        directory = self._stage.directory
        expected_digests = self._stage.record["result"].get("digests")
        if expected_digests is None:
            reason = "was converted without a record of its files' checksums"
        else:
            digests = _compute_tree_digests(directory)
            del digests["stage.json"]
            changed_names = _list_differences(expected_digests, digests)
            if not changed_names:
                return True
            reason = f"differs from {self.title} in {format_truncated_list(changed_names)}"
        log.warning("%s %s, so it is treated as private. Move it away to convert the archive again", directory, reason)
        return False


DataSource = UserDirectory | GeneratedData | ArchiveData


def _compute_tree_digests(directory: Path) -> dict[str, str | None]:
    """Return each file's digest by relative path. A symbolic link, whose target can change, has None."""
    digests = {}
    for parent, directory_names, file_names in os.walk(directory):
        for name in [*directory_names, *file_names]:
            path = Path(parent, name)
            if path.is_symlink() or path.is_file():
                digest = None if path.is_symlink() else compute_file_digest(path)
                digests[path.relative_to(directory).as_posix()] = digest
    return digests


def _list_differences(expected_digests: Mapping[str, str], digests: Mapping[str, str | None]) -> list[str]:
    """Return the names that were added, removed or modified."""
    return sorted({name for name, _ in expected_digests.items() ^ digests.items()})
