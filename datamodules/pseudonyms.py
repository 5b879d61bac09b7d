"""Pseudonymisation of file and directory names that contain a patient's name or id.

The identifiers come from DICOM headers. A pseudonym is derived from UIDs and never from the identifiers, so that
hashing a list of candidate names does not reverse it. No key is stored: the same files give the same pseudonyms.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any, Self

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint

REDACTED = "[patient]"
_NAME_KEYWORDS = ("PatientName", "OtherPatientNames", "PatientBirthName")
_ID_KEYWORDS = ("PatientID", "OtherPatientIDs")
_PLACEHOLDER_PATTERN = re.compile(
    r"anon(ym(ous|i[sz]ed)?)?|unknown|none|null|na|noname|removed|deidentified|test|patient|subject|case|mrs?|ms|dr"
)
_PSEUDONYM_PATTERN = re.compile(r"(?<![^/])[a-z]{2,4}-[0-9a-f]{10}\b")
_WORD_PATTERN = re.compile(r"[^\W\d_]+|\d+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_MIN_SUBSTRING_LENGTH = 4  # a shorter identifier matches whole words only
_MIN_NAME_PART_SUBSTRING_LENGTH = 5
# Letters that Unicode decomposition does not reduce to ASCII, and the spelling of umlauts in file names.
_ASCII_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
_DIGRAPHS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "å": "aa", "ø": "oe"})


@dataclass(frozen=True, repr=False)
class PatientIdentifiers:
    """The normalised spellings of one or more patients' names and ids.

    Matching ignores letter case, accents, separators and the order of name parts. A false positive costs only a
    readable name, so a surname or a forename alone also matches.

    Attributes:
        words: Match a whole word, that is a run of letters or of digits.
        substrings: Match anywhere in a text from which the separators have been removed.
    """

    words: frozenset[str] = frozenset()
    substrings: frozenset[str] = frozenset()

    @classmethod
    def from_values(cls, names: Iterable[str] = (), ids: Iterable[str] = ()) -> Self:
        """Build the identifiers of person names, such as `Doe^Jane`, and of ids. Placeholders are ignored."""
        words: set[str] = set()
        substrings: set[str] = set()
        for name in names:
            for representation in name.split("="):  # alphabetic, ideographic and phonetic
                _add_name_spellings(representation, words, substrings)
        for patient_id in ids:
            _add_id_spellings(patient_id, words, substrings)
        return cls(frozenset(words), frozenset(substrings))

    @classmethod
    def from_dicom(cls, dataset: Any) -> Self:
        """Build the identifiers of the patient in a `pydicom.Dataset`."""
        datasets = [dataset, *(dataset.get("OtherPatientIDsSequence") or ())]
        return cls.from_values(_get_values([dataset], _NAME_KEYWORDS), _get_values(datasets, _ID_KEYWORDS))

    @classmethod
    def merge(cls, identifiers: Iterable["PatientIdentifiers"], min_word_length: int = 0) -> Self:
        """Return the union of `identifiers`, without the words shorter than `min_word_length`."""
        distinct = set(identifiers)
        words = frozenset(word for patient in distinct for word in patient.words if len(word) >= min_word_length)
        return cls(words, frozenset(substring for patient in distinct for substring in patient.substrings))

    def matches_text(self, text: str) -> bool:
        """Return whether `text` contains one of the names or ids."""
        words = _split_words(text)
        joined = "".join(words)
        candidates = {*words, *_split_words(_CAMEL_CASE_BOUNDARY.sub(" ", text))}
        candidates |= {word.lstrip("0") for word in words} | {joined}
        return not self.words.isdisjoint(candidates) or any(substring in joined for substring in self.substrings)

    def redact_text(self, text: str) -> str:
        """Return `REDACTED` if `text` contains a name or id, and `text` otherwise."""
        return REDACTED if self.matches_text(text) else text

    def redact_path(self, path: Path) -> Path:
        """Replace each component of `path` that contains a name or id by `REDACTED`, for a message or a table."""
        redacted = Path(*map(self.redact_text, path.parts))
        keeps_suffix = redacted.name != path.name and path.suffix[1:].isalpha() and not self.matches_text(path.suffix)
        return redacted.with_suffix(path.suffix) if keeps_suffix else redacted

    @contextmanager
    def redact_errors(self, paths: Iterable[Path]) -> Iterator[None]:
        """Redact `paths` in the message of a `DotsegError` that the block raises."""
        try:
            yield
        except DotsegError as error:
            message = str(error)
            for path in paths:
                message = message.replace(str(path), str(self.redact_path(path)))
            if message == str(error):
                raise
            raise DotsegError(message) from None


def make_pseudonym(prefix: str, *uids: str) -> str:
    """Return a stable code such as `ct-1f3a9c20b7`.

    Args:
        prefix: Two to four lower-case letters, usually the modality.
        uids: At least one value that cannot be guessed, such as a series UID or the digest of a file.
    """
    return f"{prefix}-{compute_fingerprint(*uids)[:10]}"


def contains_pseudonym(name: str) -> bool:
    """Return whether a component of the input name `name` starts with a code of `make_pseudonym`."""
    return _PSEUDONYM_PATTERN.search(name) is not None


def _get_values(datasets: Iterable[Any], keywords: Iterable[str]) -> list[str]:
    values: list[str] = []
    for dataset in datasets:
        for element in (dataset[keyword] for keyword in keywords if dataset.get(keyword)):
            values += map(str, element.value if element.VM > 1 else [element.value])
    return values


def _split_words(text: str) -> list[str]:
    """Return the runs of letters and of digits, in lower case and without accents."""
    decomposed = unicodedata.normalize("NFKD", text).casefold().translate(_ASCII_LETTERS)
    return _WORD_PATTERN.findall("".join(letter for letter in decomposed if not unicodedata.combining(letter)))


def _add_name_spellings(name: str, words: set[str], substrings: set[str]) -> None:
    with_digraphs = unicodedata.normalize("NFC", name).casefold().translate(_DIGRAPHS)
    for spelling in (name, with_digraphs):
        all_parts = _split_words(spelling)
        if any(part.isdecimal() for part in all_parts):  # an id in the name's field
            _add_id_spellings(spelling, words, substrings)
        parts = [part for part in all_parts if part.isalpha() and not _PLACEHOLDER_PATTERN.fullmatch(part)]
        for part in parts:
            if len(part) >= (_MIN_NAME_PART_SUBSTRING_LENGTH if part.isascii() else 2):
                substrings.add(part)
            elif len(part) > 1:
                words.add(part)
        for first, second in permutations(parts, 2):
            joined = first + second
            if len(joined) >= _MIN_SUBSTRING_LENGTH or not joined.isascii():
                substrings.add(joined)
            if len(first) > 2:
                words.update((second[0] + first, first + second[0]))  # with an initial


def _add_id_spellings(patient_id: str, words: set[str], substrings: set[str]) -> None:
    parts = _split_words(patient_id)
    joined = "".join(parts)
    if not joined.strip("0") or _PLACEHOLDER_PATTERN.fullmatch(joined):
        return
    unpadded = "".join(part.lstrip("0") for part in parts)
    for spelling in (joined, unpadded):
        (substrings if len(spelling) >= _MIN_SUBSTRING_LENGTH else words).add(spelling)
    numbers = (part.lstrip("0") for part in parts if part.isdecimal())
    substrings.update(number for number in numbers if len(number) >= _MIN_SUBSTRING_LENGTH)
