"""A study's sample sheet: the patient of each image or region, and any other columns."""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.files import unescape_csv_formula
from dotseg.datamodules.names import NameIndex, fold_name
from dotseg.datamodules.tables import TextTable, check_file_size, normalise_column_names, normalise_text

PATIENT, GROUP = "patient", "group"
_IMAGE_COLUMNS = ("image", "image name", "slide", "slide id", "file", "filename", "file name")
_PATIENT_COLUMNS = ("patient", "patient id", "patientid", "case", "case id", "subject", "subject id", "animal")
_REGION_COLUMNS = ("region", "core")


@dataclass(frozen=True)
class SampleRow:
    """One image, or one region of it.

    Attributes:
        image: The image's name if `is_matched`, and otherwise the sheet's text.
        region: Empty for the whole image.
        values: The patient and the other columns, by title.
    """

    image: str
    is_matched: bool
    region: str
    values: dict[str, str]


def read_sample_sheet(
    path: Path, image_names: Collection[str], key_columns: Sequence[str], reserved_titles: Collection[str]
) -> tuple[list[SampleRow], list[str]]:
    """Read a sample sheet. Without a patient column, each image is a patient.

    Args:
        image_names: The names that its image column may refer to, with or without a suffix.
        key_columns: Columns whose values, besides `PATIENT` and `GROUP`, tell one patient's samples apart.
        reserved_titles: A column with such a title gets the prefix `sample_`.

    Returns:
        The rows, and the titles of the key columns. Their values have one spelling for all letter cases.

    Raises:
        DotsegError: If a row lacks its image or patient, or if an image or region is listed with different values.
    """
    table = TextTable(path, [(name,) for name in _IMAGE_COLUMNS], _read_as_utf8(path))
    image_column = table.find_column(_IMAGE_COLUMNS)
    patient_column = table.find_column(_PATIENT_COLUMNS)
    region_column = table.find_column(_REGION_COLUMNS)
    titles = {}  # by normalised name
    for name, text in zip(table.header, table.titles, strict=True):
        title = GROUP if name == GROUP else normalise_text(text)
        if name and name not in (image_column, patient_column, region_column):
            titles[name] = f"sample_{title}" if title.casefold() in reserved_titles else title
    key_names = [name for name in normalise_column_names(key_columns) if name not in (PATIENT, patient_column)]
    if unknown_names := [name for name in key_names if name not in titles]:
        raise DotsegError(f"{path}: has no column '{unknown_names[0]}' for --by; it has {', '.join(table.titles)}")
    keys = [PATIENT, *(titles[name] for name in dict.fromkeys([GROUP, *key_names]) if name in titles)]

    def read_texts(name: str | None) -> list[str]:
        return [unescape_csv_formula(normalise_text(text)) for text in table.get_strings(name)]

    columns = {PATIENT: read_texts(patient_column or image_column)}
    columns |= {title: read_texts(name) for name, title in titles.items()}
    columns |= {key: _unify_spellings(columns[key]) for key in keys}
    name_index = NameIndex(image_names)
    rows: dict[tuple[str, str], SampleRow] = {}
    for index, (image, region) in enumerate(
        zip(table.get_strings(image_column), read_texts(region_column), strict=True)
    ):
        values = {title: texts[index] for title, texts in columns.items()}
        if not (image and values[PATIENT]):
            raise DotsegError(f"{table.format_location(index)}: has no {PATIENT if image else 'image'}; fill it in")
        match = name_index.find_match(unescape_csv_formula(image))
        row = SampleRow(match.name if match else image, bool(match), region, values)
        if rows.setdefault((row.image, fold_name(region)), row) != row:
            raise DotsegError(f"{table.format_location(index)}: lists {image} again, with other values; keep one row")
    return list(rows.values()), keys


def _read_as_utf8(path: Path) -> bytes:
    """Excel saves "Unicode text" as UTF-16, and its plain CSV in the Windows code page."""
    with wrap_read_errors(path, "a sample sheet"):
        check_file_size(path)
        content = path.read_bytes()
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise DotsegError(f"{path}: is a workbook; save the sheet as CSV")
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return content.decode("utf-16").encode()
        try:
            return content.decode().encode()
        except UnicodeDecodeError:
            return content.decode("cp1252").encode()


def _unify_spellings(texts: Sequence[str]) -> list[str]:
    first_spellings: dict[str, str] = {}
    return [first_spellings.setdefault(fold_name(text), text) for text in texts]
