"""The model file: a zip of a model's weights and settings, without any of its training data.

It has the layout of an archived model stage, so it is extracted and then read as one.
"""

import json
import re
import threading
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from dotseg import __version__
from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.file_names import CLASSIFIER_FILE
from dotseg.core.files import write_atomically, write_bytes
from dotseg.core.fingerprints import compute_file_digest
from dotseg.launch.runs.checkpoints import convert_checkpoint, is_torch_archive

FORMAT_VERSION = 2  # adds the classifier; a file without one is written as format 1, which older releases open
MAX_BYTES = 20_000_000_000
MEMBER_PATTERN = re.compile(
    r"(network-\d/)?weights\.safetensors|tracer\.safetensors|(maps|outlines)\.onnx|config\.yaml"
    r"|(stage|validation|model|mmdet_config|history|plan|experience|classifier)\.json"
)
_MANIFEST_FILE = "dotseg.json"


class _Extraction(NamedTuple):
    file_digest: str
    directory: TemporaryDirectory[str]


_extractions: dict[Path, _Extraction] = {}  # by resolved path
_extractions_lock = threading.Lock()


def write_model_file(path: Path, kind: str, members: Mapping[str, bytes]) -> None:
    """Write `members`, by name, as a model file. The same members always give the same bytes."""
    manifest = {"format": FORMAT_VERSION if CLASSIFIER_FILE in members else 1, "kind": kind, "dotseg": __version__}
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, content in {_MANIFEST_FILE: json.dumps(manifest).encode(), **members}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # ZipInfo has a fixed timestamp


def get_extracted_directory(path: Path) -> Path:
    """Return a temporary directory with the members of a model file, or of a converted Lightning checkpoint.

    It exists until the process exits, or until this function is called again after the file has changed.
    """
    file_digest = compute_file_digest(path)
    key = path.resolve()
    with _extractions_lock:
        if key in _extractions and _extractions[key].file_digest != file_digest:
            _extractions.pop(key).directory.cleanup()
        if key not in _extractions:
            _extractions[key] = _Extraction(file_digest, _extract_model_file(path))
        return Path(_extractions[key].directory.name)


def _extract_model_file(path: Path) -> TemporaryDirectory[str]:
    directory = TemporaryDirectory(prefix="dotseg-model-")
    for name, content in _iterate_members(path):
        write_bytes(Path(directory.name, name), content)
    return directory


def _iterate_members(path: Path) -> Iterator[tuple[str, bytes]]:
    with wrap_read_errors(path, "a model that `dotseg export` wrote"), zipfile.ZipFile(path) as archive:
        if is_torch_archive(archive):
            yield from convert_checkpoint(path).items()
            return
        if json.loads(archive.read(_MANIFEST_FILE))["format"] > FORMAT_VERSION:
            raise DotsegError(f"{path}: was written by a newer dotseg; upgrade to open it")
        members = [member for member in archive.infolist() if MEMBER_PATTERN.fullmatch(member.filename)]
        if sum(member.file_size for member in members) > MAX_BYTES:
            raise DotsegError(f"{path}: unpacks to more than the limit of {MAX_BYTES:,} bytes")
        for member in members:
            yield member.filename, archive.read(member)
