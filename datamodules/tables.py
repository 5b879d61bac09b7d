"""A reader for delimited text tables as spreadsheets and other tools save them, and class name normalisation."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.nuclei.instances import DEFAULT_CLASS

MAX_ANNOTATION_BYTES = 200_000_000  # per annotation file, after decompression
CLASS_COLUMNS = (
    "class",
    "classification",
    "class name",
    "category",
    "cell type",
    "celltype",
    "type",
    "phenotype",
    "counter",
    "label",
)
_DELIMITERS = (",", ";", "\t", "|", " ")
_MAX_HEADER_LINE = 100
_COMMENT_PATTERN = re.compile(r"^#( |$)")  # requires the space, since #N/A is an invalid value
_PIXEL_UNIT_PATTERN = re.compile(r"[\s_]*[(\[]?(px|pixels?)[)\]]?$")
# The micro sign, the Greek mu, and the micro sign after a wrong decoding.
_MICROMETRE_UNIT_PATTERN = re.compile(r"[\s_(\[]+(\xe2?[\xb5\u03bc\ufffdu]m|microns?|micromet(er|re)s?)[)\]]?$")
_OTHER_LENGTH_UNIT_PATTERN = re.compile(r"\bx[\s_(\[]+[cmn]m\b", re.IGNORECASE)
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d?[.,]\d{3}")
_ZERO_WIDTH_PATTERN = re.compile(r"[\u200b\ufeff]")


def check_byte_count(path: Path, byte_count: int) -> None:
    """Raise DotsegError if `byte_count` exceeds the limit on an annotation file."""
    if byte_count > MAX_ANNOTATION_BYTES:
        raise DotsegError(f"{path}: is larger than the limit of {MAX_ANNOTATION_BYTES // 10**6} MB")


def check_file_size(path: Path) -> None:
    """Raise DotsegError if the file exceeds the limit on an annotation file."""
    check_byte_count(path, path.stat().st_size)


class TextTable:
    """A table whose columns are addressed by normalised names.

    Those are in lower case, with spaces for underscores, without a pixel unit, and with " um" for micrometres.
    `titles` has the names as the file spells them.
    """

    def __init__(self, path: Path, expected_columns: Sequence[Sequence[str]], content: bytes | None = None) -> None:
        """Parse the table.

        Args:
            expected_columns: Alternative sets of column names. The header is the first line that has one of them.
            content: The table's bytes, if they are not those of the file at `path`, as in an archive.
        """
        self.path = path
        self._cells_by_column: dict[str, list[str]] = {}
        with wrap_read_errors(path, "a table"):
            if content is None:
                check_file_size(path)
                content = path.read_bytes()
            # The header and the numbers are ASCII in every 8-bit encoding.
            text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace").read()
            lines = text.split("\n")
            header_index, self.delimiter, self.titles = self._find_header(lines[:_MAX_HEADER_LINE], expected_columns)
            self.header = normalise_column_names(self.titles)
            self.rows = list(self._parse_rows(lines, header_index))

    def _find_header(
        self, lines: Sequence[str], expected_columns: Sequence[Sequence[str]]
    ) -> tuple[int, str, list[str]]:
        """Return the line index, delimiter and column titles. Comments, as numpy.savetxt writes, are tried last."""
        comments_last = sorted(enumerate(lines), key=lambda item: bool(_COMMENT_PATTERN.match(item[1])))
        for index, line in comments_last:
            for delimiter in _DELIMITERS:
                cells = next(csv.reader([_COMMENT_PATTERN.sub("", line)], delimiter=delimiter, skipinitialspace=True))
                header = normalise_column_names(cells)
                if any(set(names) <= set(header) for names in expected_columns):
                    return index, delimiter, cells
        if _OTHER_LENGTH_UNIT_PATTERN.search(" ".join(lines)):
            raise DotsegError(f"{self.path}: gives positions as lengths; save them in pixels, under x and y")
        columns = " and ".join(expected_columns[0])
        raise DotsegError(f"{self.path}: has no header with the columns {columns}; save it as UTF-8 CSV with one")

    def _parse_rows(self, lines: Sequence[str], header_index: int) -> Iterator[tuple[int, list[str]]]:
        """Yield each data row's line number and cells. Empty rows and repeated headers are skipped."""
        body = ("" if _COMMENT_PATTERN.match(line) else line for line in lines[header_index + 1 :])
        reader = csv.reader(body, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        column_count = len(self.header)
        for cells in reader:
            line_number = header_index + 1 + reader.line_num
            texts = [cell.strip() for cell in cells]
            if any(texts[column_count:]):
                raise DotsegError(
                    f"{self.path}, line {line_number}: has {len(cells)} values under {column_count} columns"
                )
            if any(texts) and not self._is_header(cells):
                yield line_number, cells

    def _is_header(self, cells: Sequence[str]) -> bool:
        # Normalising is slow, and the first cell tells most rows apart.
        return normalise_column_names(cells[:1]) == self.header[:1] and normalise_column_names(cells) == self.header

    def format_location(self, row_index: int) -> str:
        """Return the file and line number of a row, for a message."""
        return f"{self.path}, line {self.rows[row_index][0]}"

    def find_column(self, names: Sequence[str]) -> str | None:
        """Return the first of `names` that the table has."""
        return next((name for name in names if name in self.header), None)

    def get_strings(self, column_name: str | None) -> list[str]:
        """Return a column's cells, or empty strings if the table has no such column."""
        if column_name is None or column_name not in self.header:
            return [""] * len(self.rows)
        if self.header.count(column_name) > 1:
            raise DotsegError(f"{self.path}: has more than one {column_name} column")
        if column_name not in self._cells_by_column:
            index = self.header.index(column_name)
            column = [cells[index].strip() if index < len(cells) else "" for _, cells in self.rows]
            self._cells_by_column[column_name] = column
        return self._cells_by_column[column_name]

    def parse_numbers(self, *names: str, rows: Sequence[int] | None = None) -> np.ndarray:
        """Return the named columns as a (rows, names) float array. Decimal commas are accepted.

        Raises:
            DotsegError: If a cell is no number, or if its separator could denote either decimals or thousands.
        """
        rows = range(len(self.rows)) if rows is None else rows
        columns = {name: self.get_strings(name) for name in names}
        cells = [(row, name, columns[name][row]) for name in names for row in rows]
        # 1,200 is ambiguous unless another number shows that the comma is decimal. With semicolons, 1.200 is.
        separator = "." if self.delimiter == ";" else ","
        separated = [(row, text) for row, _, text in cells if separator in text]
        if separated and all(_AMBIGUOUS_NUMBER_PATTERN.fullmatch(text) for _, text in separated):
            row, text = separated[0]
            raise DotsegError(
                f"{self.format_location(row)}: the '{separator}' in {text} may mark decimals or thousands"
            )
        return np.array([self._parse_number(*cell) for cell in cells]).reshape(len(names), len(rows)).T

    def _parse_number(self, row_index: int, column_name: str, text: str) -> float:
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise DotsegError(
                f"{self.format_location(row_index)}: {column_name} is '{text}', which is not a number"
            ) from None


def normalise_text(text: str) -> str:
    """Return `text` in Unicode NFC, with single spaces and without zero-width characters."""
    return " ".join(unicodedata.normalize("NFC", _ZERO_WIDTH_PATTERN.sub("", text)).split())


def normalise_class_name(text: str, path: Path) -> str:
    """Return the canonical spelling of a class that the file at `path` names, or DEFAULT_CLASS for an empty one.

    Besides `normalise_text`, this removes the quote that escapes a spreadsheet formula, and reads 2.0 as 2.
    """
    if "\ufffd" in text:
        raise DotsegError(f"{path}: the class '{text}' is not UTF-8; save the file as UTF-8")
    name = re.sub(r"^'(?=[=+\-@])", "", normalise_text(text))
    return re.sub(r"^(\d+)[.,]0+$", r"\1", name) or DEFAULT_CLASS


def normalise_column_names(cells: Sequence[str]) -> list[str]:
    """Return the names by which `TextTable` addresses the columns with these titles."""
    names = (_PIXEL_UNIT_PATTERN.sub("", cell.strip().lower()) for cell in cells)
    return [_MICROMETRE_UNIT_PATTERN.sub(" um", name).replace("_", " ") for name in names]
