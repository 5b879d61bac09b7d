"""Recursive search of users' directories for inputs, with a warning for every file that is skipped."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from dotseg.core.errors import DotsegError
from dotseg.core.file_names import MANIFEST_FILE
from dotseg.core.files import SET_ASIDE_MARKER
from dotseg.datamodules.names import LABEL_AFFIX_PATTERN, convert_path_to_name, normalise_stem

T = TypeVar("T")
log = logging.getLogger("dotseg")
RECORDS_DIRECTORY = ".dotseg"  # its presence identifies a results directory
V1_RECORDS_FILE = ".dotseg-predictions.json"  # identified one in dotseg 0.1
# Derived images, and superseded files, within a results or run directory.
_OUTPUT_SUBDIRECTORIES = ("overlays", "classes", "rois", "density", "places", "replaced")
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir")
# These are skipped without a warning, since they cannot be meant as an image or a scan.
_NON_INPUT_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".xls", ".xlsx", ".json", ".geojson", ".xml", ".roi", ".md", ".yaml", ".html", ".pdf"),
    *(".ini", ".db", ".log", ".py", ".qpdata", ".qpproj", ".mrml", ".bval", ".bvec", ".annotations"),
)


def find_files(sources: Iterable[Path], suffixes: Sequence[str]) -> dict[str, Path]:
    """Return the files with one of the lower-case `suffixes`, sorted by name. `sources` are files or directories.

    Raises:
        DotsegError: If a source has no such file, or two files have one name.
    """
    paths_by_name: dict[str, Path] = {}
    for source in sources:
        names = {path: name for path in list_files(source) if (name := derive_input_name(source, path, suffixes))}
        if not names:
            raise make_no_inputs_error(source, suffixes)
        for path, name in names.items():
            add_unique_name(paths_by_name, name, path)
    return dict(sorted(paths_by_name.items()))


def list_files(
    source: Path, inputs_only: bool = False, excluded_directories: Collection[Path | None] = ()
) -> list[Path]:
    """Return `source` if it is a file, and otherwise the non-hidden files below it.

    A dangling symlink is listed like a file, so that it fails alone when it is opened. Run directories, and the
    derived and superseded files of a results directory, are never searched.

    Args:
        inputs_only: Whether to skip nested results directories too, whose label images look like inputs.
    """
    if not os.path.lexists(source):
        raise DotsegError(f"{source}: no such file or directory")
    if not source.is_dir():
        return [source]
    visited = {source.resolve(), *(path.resolve() for path in excluded_directories if path)}
    files = []
    for parent, directory_names, file_names in os.walk(source, onerror=_warn_unreadable_directory, followlinks=True):
        files += [Path(parent, name) for name in sorted(file_names) if not name.startswith(".")]
        searched_names = []
        for name in sorted(directory_names):
            directory = Path(parent, name)
            if directory.resolve() not in visited and _should_search_directory(directory, inputs_only):
                visited.add(directory.resolve())  # a symlink may point to an ancestor
                searched_names.append(name)
        directory_names[:] = searched_names
    return files


def skip_output_directories(sources: Iterable[Path]) -> list[Path]:
    """Return `sources` without the results and run directories among them, which a shell pattern such as * includes.

    If no other source remains, they were named deliberately and are kept.
    """
    sources = list(sources)
    outputs = [source for source in sources if _is_results_directory(source) or _has_entry(source, MANIFEST_FILE)]
    if len(outputs) == len(sources):
        return sources
    warn_skipped_files(outputs, "dotseg wrote it")
    return [source for source in sources if source not in outputs]


def _warn_unreadable_directory(error: OSError) -> None:
    log.warning("%s: cannot be searched: %s", error.filename, error.strerror)


def _should_search_directory(directory: Path, inputs_only: bool) -> bool:
    if directory.name.startswith(".") or directory.name in _SYSTEM_DIRECTORIES:
        return False
    if _has_entry(directory, SET_ASIDE_MARKER):
        return False
    if directory.name in _OUTPUT_SUBDIRECTORIES and (
        _is_results_directory(directory.parent) or _has_entry(directory.parent, MANIFEST_FILE)
    ):
        return False
    if _has_entry(directory, "Slidedat.ini"):  # the data directory of a MIRAX slide
        return False
    if _has_entry(directory, MANIFEST_FILE) or (inputs_only and _is_results_directory(directory)):
        log.info("%s: not searched, since dotseg wrote it", directory)
        return False
    return True


def _is_results_directory(directory: Path) -> bool:
    return _has_entry(directory, RECORDS_DIRECTORY) or _has_entry(directory, V1_RECORDS_FILE)


def _has_entry(directory: Path, name: str) -> bool:
    return os.path.lexists(directory / name)  # unlike Path.exists, it does not raise without permission


def derive_input_name(source: Path, path: Path, suffixes: Sequence[str]) -> str | None:
    """Return the name of a file under `source`, less the first of `suffixes` that it has. None if it has none."""
    suffix = next((suffix for suffix in suffixes if path.name.lower().endswith(suffix)), None)
    if suffix is None:
        return None
    relative_path = Path(path.name) if path == source else path.relative_to(source)
    return convert_path_to_name(relative_path, suffix)


def check_link_target(path: Path) -> None:
    """Raise DotsegError if `path` is a dangling symlink."""
    if path.is_symlink() and not path.exists():
        raise DotsegError(f"{path}: is a link to a missing file, {path.readlink()}")


def is_same_file(first: Path, second: Path) -> bool:
    """Return whether two paths lead to one file. Unlike `Path.samefile`, it accepts dangling symlinks."""
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.absolute() == second.absolute()


def add_unique_name(items_by_name: dict[str, T], name: str, item: T) -> None:
    """Add `item` under `name`. One file may be added twice.

    Raises:
        DotsegError: If another input has the name, since their results would collide.
    """
    existing = items_by_name.setdefault(name, item)
    if existing == item or (isinstance(existing, Path) and isinstance(item, Path) and is_same_file(existing, item)):
        return
    raise DotsegError(f"{existing} and {item} share the name '{name}'; rename one, or give a directory that holds both")


def find_label_companions(files: Mapping[str, Path]) -> dict[str, str]:
    """Map the name of each label image that lies beside its image, such as `a_masks`, to that image's name."""
    names_by_key = {(path.parent, normalise_stem(path.name)): name for name, path in files.items()}
    companions = {}
    for (directory, stem), name in names_by_key.items():
        image_stem = normalise_stem(LABEL_AFFIX_PATTERN.sub("", stem))
        if image_stem != stem and (directory, image_stem) in names_by_key:
            companions[name] = names_by_key[directory, image_stem]
    return companions


def skip_label_images(files: Mapping[str, Path]) -> dict[str, Path]:
    """Return `files` without the label images that lie beside their images, and log a warning that names those."""
    companions = find_label_companions(files)
    warn_skipped_files([files[name] for name in companions], "it is named as the label image of another input")
    return {name: path for name, path in files.items() if name not in companions}


def make_no_inputs_error(source: Path, expected_formats: Sequence[str]) -> DotsegError:
    """Return the error for a file or directory that has none of `expected_formats`."""
    verb = "holds" if source.is_dir() else "is"
    return DotsegError(f"{source}: {verb} none of: {', '.join(expected_formats)}")


def warn_unsupported_files(paths: Iterable[Path], kind: str) -> None:
    """Log a warning for those of the skipped `paths` that may have been meant as inputs of this `kind`."""
    possible_inputs = [path for path in paths if not path.name.lower().endswith(_NON_INPUT_SUFFIXES)]
    warn_skipped_files(possible_inputs, f"dotseg reads no such {kind}")


def warn_skipped_files(items: Sequence[object], reason: str) -> None:
    """Log one warning that names all `items`, without truncation. `reason` completes "Not used, since"."""
    if items:
        log.warning("Not used, since %s: %s", reason, ", ".join(map(str, items)))
