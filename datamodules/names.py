"""Input names, and the lookup of the input that another tool's name refers to.

An input's name is its path relative to the directory that the user gave, without the suffix: `batch2/case7`.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint

_MAX_STEM_BYTES = 245  # file systems allow 255, and the longest suffix that dotseg appends has 10
_SUFFIX_PATTERN = re.compile(
    r"(\.(ome|seg|nii|gz|nrrd|nhdr|mh[ad]|png|jpe?g|jp2|bmp|gif|webp|(qp)?tiff?|btf|tf8|svs|ndpi|scn|mrxs|bif|czi))+$"
)
# What Cellpose, 3D Slicer and users append to an input's name to name its label image.
LABEL_AFFIX_PATTERN = re.compile(r"[-_.](labels?|(cp_)?masks?|seg|segmentation|gt)$", re.IGNORECASE)
# What Cell Counter, Label Studio, QuPath and ImageJ users add to it to name its annotations.
_AFFIX_PATTERN = re.compile(rf"^cellcounter_|^[0-9a-f]{{8}}-|[-_.](points|rois|roiset)$|{LABEL_AFFIX_PATTERN.pattern}")


def convert_path_to_name(relative_path: PurePath, suffix: str) -> str:
    """Return the name of a file. It is valid UTF-8, and short enough to take another suffix."""
    text = relative_path.as_posix()
    text = text[: len(text) - len(suffix)]
    text = os.fsencode(text).decode(errors="backslashreplace").replace("\\x", "%")
    directories, separator, stem = text.rpartition("/")
    if len(stem.encode()) > _MAX_STEM_BYTES:
        digest_suffix = f"-{compute_fingerprint(stem)}"
        stem = stem.encode()[: _MAX_STEM_BYTES - len(digest_suffix)].decode(errors="ignore") + digest_suffix
    return directories + separator + stem


def fold_name(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case or Unicode normalisation form."""
    return unicodedata.normalize("NFC", name).casefold()


def normalise_stem(stem: str) -> str:
    """Return the lookup key of a file name: folded, without image suffixes, and with underscores for spaces."""
    return _SUFFIX_PATTERN.sub("", fold_name(stem)).replace(" ", "_")


class NameMatch(NamedTuple):
    """The input that a query refers to."""

    name: str
    path_similarity: int  # higher where more of the two names' directories agree


class NameIndex:
    """An index of input names that tolerates letter case, Unicode form, suffixes and other tools' affixes."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names_by_key: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self.names_by_key[normalise_stem(_split_path(name)[-1])].append(name)

    def find_match(self, query: str, any_directory: bool = False) -> NameMatch | None:
        """Return the input that `query` refers to, or None.

        Args:
            any_directory: Whether the directories may disagree, as in a path that was written on another machine.

        Raises:
            DotsegError: If two inputs match equally well.
        """
        *query_directories, query_stem = _split_path(query)
        key = normalise_stem(query_stem)
        key_without_affix = normalise_stem(_AFFIX_PATTERN.sub("", key))
        ranks = {}
        for name in self.names_by_key.get(key) or self.names_by_key.get(key_without_affix, []):
            *directories, stem = _split_path(name)
            common_count = _count_common_trailing_parts(query_directories, directories)
            if any_directory or common_count == min(len(query_directories), len(directories)):
                is_same_directory = len(query_directories) == len(directories) == common_count
                is_same_spelling = stem in (query_stem, query_stem.rpartition(".")[0])
                ranks[name] = (2 * common_count + is_same_directory, stem == query_stem, is_same_spelling)
        if not ranks:
            return None
        best_rank = max(ranks.values())
        best_name, *tied_names = (name for name, rank in ranks.items() if rank == best_rank)
        if tied_names:
            raise DotsegError(
                f"'{query}' may mean {best_name} or {tied_names[0]}; give it the input's directory and exact name"
            )
        return NameMatch(best_name, best_rank[0])


def _split_path(name: str) -> list[str]:
    return re.split(r"[/\\]|\?d=", name)  # Label Studio's local files follow ?d=


def _count_common_trailing_parts(first: list[str], second: list[str]) -> int:
    count = 0
    for first_part, second_part in zip(reversed(first), reversed(second), strict=False):
        if fold_name(first_part) != fold_name(second_part):
            break
        count += 1
    return count
