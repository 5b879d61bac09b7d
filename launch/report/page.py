"""A self-contained HTML report: it embeds its images, runs no script and fetches nothing."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from dotseg.core.colours import Colour
from dotseg.core.files import write_bytes
from dotseg.launch.runs.stage import archive_path

if TYPE_CHECKING:
    import jinja2

_MAX_TABLE_ROWS = 300
_CHECKSUM_PREFIX = b"<!-- sha256 of the above: "
_NUMBER_CELL_PATTERN = re.compile(r"([-+±\d.,%()e ]|to|mL|mm|x){0,40}")
Level = Literal["yes", "unsure", "no"]


class Assessment(NamedTuple):
    """Whether a result can be used, as a short `headline` and the sentences that justify it."""

    level: Level
    headline: str
    reason: str = ""


class GalleryItem(NamedTuple):
    """One input's images.

    Attributes:
        reason: Why it is shown.
        panel_rows: Rows of images by caption.
        is_wide: Whether a single image takes the page's width instead of half.
    """

    title: str
    reason: str
    panel_rows: list[dict[str, str]]
    is_wide: bool = False


@dataclass(frozen=True)
class ResultTable:
    """A table of formatted cells. `name` identifies it in file names and in W&B, and `title` is its heading."""

    name: str
    title: str
    header: list[str]
    rows: list[list[str]]

    def find_numeric_columns(self) -> list[bool]:
        """Return whether each column but the first has only numbers or intervals, which a page never wraps."""
        return [
            index > 0 and all(_NUMBER_CELL_PATTERN.fullmatch(row[index]) for row in self.rows)
            for index in range(len(self.header))
        ]

    def to_markdown(self) -> str:
        """Return the heading and the table as Markdown."""
        separator = ["---"] * len(self.header)
        lines = [f"| {' | '.join(cells)} |\n" for cells in (self.header, separator, *self.rows)]
        return f"## {self.title}\n\n" + "".join(lines)


@dataclass
class ReportPage:
    """The content of a report, in display order. Images are data URIs from `encode_data_uri`.

    Attributes:
        title: The heading. It must not be a directory name, which can identify a patient.
        class_verdicts: By class or organ name, under the `verdict` on the whole.
        next_steps: Recommendations, the most urgent first. Text between backticks is shown as code.
        colours: The RGB colour of each class.
        other_colours: Further entries of the galleries' key, by meaning.
        findings: Pairs of a class name, or "" for the whole model, and a paragraph about it.
        plots: Images by heading.
        legend: The meaning of each marker symbol in the first gallery.
        galleries: By heading.
        last_tables: Tables that follow the galleries.
        curves: Images by heading, for the technical appendix.
        details: By heading, metrics for the technical appendix.
        methods: The sentences of a paragraph for a paper, with every setting that repeating the work needs.
    """

    title: str
    preface: str
    verdict: Assessment | None = None
    class_verdicts: dict[str, Assessment] = field(default_factory=dict)
    next_steps: list[str] = field(default_factory=list)
    colours: Mapping[str, Colour] = field(default_factory=dict)
    other_colours: dict[str, Colour] = field(default_factory=dict)
    findings: list[tuple[str, str]] = field(default_factory=list)
    tables: list[ResultTable] = field(default_factory=list)
    plots: dict[str, str] = field(default_factory=dict)
    legend: Mapping[str, str] = field(default_factory=dict)
    galleries: dict[str, list[GalleryItem]] = field(default_factory=dict)
    last_tables: list[ResultTable] = field(default_factory=list)
    curves: dict[str, str] = field(default_factory=dict)
    details: dict[str, Mapping[str, object]] = field(default_factory=dict)
    methods: list[str] = field(default_factory=list)

    def write(self, path: Path) -> None:
        """Write the page, with a checksum as its last line. An edited file at `path` is moved to `replaced/`."""
        html = _compile_template().render(vars(self))
        content = _append_checksum(f"{html}\n".encode(errors="backslashreplace"))
        _archive_if_edited(path)
        write_bytes(path, content)


@cache
def _compile_template() -> "jinja2.Template":
    import jinja2  # slow to import

    source = (files("dotseg.launch.report") / "page.html").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template


def build_tables(title: str, rows: Iterable[Mapping[str, str]]) -> list[ResultTable]:
    """Return a table of the first rows without its empty columns, or no table if there is no row."""
    remaining_rows = iter(rows)
    shown_rows = list(islice(remaining_rows, _MAX_TABLE_ROWS))
    columns = dict.fromkeys(column for row in shown_rows for column in row)
    header = [column for column in columns if any(row.get(column) for row in shown_rows)]
    if next(remaining_rows, None):
        title += f": the first {_MAX_TABLE_ROWS} rows"
    cells = [[row.get(column, "") for column in header] for row in shown_rows]
    return [ResultTable(title, title, header, cells)] if shown_rows else []


def remove_report(path: Path) -> None:
    """Delete the report at `path`, if there is one. An edited report is moved to `replaced/` instead."""
    _archive_if_edited(path)
    path.unlink(missing_ok=True)


def encode_data_uri(image_bytes: bytes, image_format: str) -> str:
    """Return an encoded image as a data URI. `image_format` is its MIME subtype, such as `png`."""
    return f"data:image/{image_format};base64,{base64.b64encode(image_bytes).decode()}"


def write_tables_report(
    path: Path, title: str, preface: str, tables: Sequence[ResultTable], image_paths: Sequence[Path]
) -> None:
    """Write a report of tables, followed by the PNG files at `image_paths`."""
    page = ReportPage(title, preface, tables=list(tables))
    for image_path in image_paths:
        heading = image_path.stem.replace("_", " ")
        page.plots[heading] = encode_data_uri(image_path.read_bytes(), "png")
    page.write(path)


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or regular plural of `noun`, as in `1,200 clicks`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _append_checksum(html: bytes) -> bytes:
    return html + _CHECKSUM_PREFIX + hashlib.sha256(html).hexdigest().encode() + b" -->\n"


def _archive_if_edited(path: Path) -> None:
    """A report without a checksum, as version 0.2 wrote it, cannot be verified and counts as edited."""
    if not path.exists():
        return
    content = path.read_bytes()
    html, _, _ = content.rpartition(_CHECKSUM_PREFIX)
    if content != _append_checksum(html):
        archive_path(path)
