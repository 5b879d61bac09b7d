"""Formatting an experiment's result tables, and publishing them as Markdown, HTML, CSV and W&B tables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, stdev

from dotseg.core.files import write_atomically, write_csv, write_text
from dotseg.launch.config.base import RunConfig
from dotseg.launch.report.page import ResultTable, write_tables_report
from dotseg.launch.report.tracking import open_wandb_run
from dotseg.launch.runs.stage import archive_path


def format_score(value: float | None, digits: int = 3) -> str:
    """Format a score with `digits` decimals. None gives an empty cell."""
    return "" if value is None else f"{value:.{digits}f}"


def format_mean_and_sd(values: Sequence[float | None]) -> str:
    """Format the mean ± the sample standard deviation, or a single value. Any None gives an empty cell."""
    scores = [value for value in values if value is not None]
    if len(scores) < len(values):
        return ""
    return format_score(scores[0]) if len(scores) == 1 else f"{mean(scores):.3f} ± {stdev(scores):.3f}"


def publish_tables(
    path: Path,
    title: str,
    preface: str,
    tables: Sequence[ResultTable],
    config: RunConfig,
    image_paths: Sequence[Path] = (),
    method_names: Sequence[str] = (),
) -> str:
    """Write the tables, log them to W&B, and return them as Markdown.

    Args:
        path: The Markdown file. An HTML report and one CSV file per table are written beside it.
        title: The heading of the HTML report.
        image_paths: PNG figures to embed in the HTML report and to log.
        method_names: The names of variants and detectors in the tables, which W&B gets only if they may be shared.
    """
    markdown = "\n".join([preface + "\n", *(table.to_markdown() for table in tables)])
    with write_and_archive_previous(path) as temporary_path:
        write_text(temporary_path, markdown)
    for table in tables:
        with write_and_archive_previous(path.with_name(f"{table.name}.csv")) as temporary_path:
            write_csv(temporary_path, table.header, table.rows)
    write_tables_report(path.with_suffix(".html"), title, preface, tables, image_paths)
    with open_wandb_run(path.parent, path.stem, config) as tracker:
        for table in tables:
            tracker.log_table(table.name, table.header, table.rows, method_names)
        for image_path in image_paths:
            tracker.log_image(image_path.stem, image_path)
    return markdown


@contextmanager
def write_and_archive_previous(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, but move an existing file to `replaced/` if its content differs.

    Such a file has been edited, or holds the results of other settings.
    """
    with write_atomically(path) as temporary_path:
        yield temporary_path
        if path.exists() and path.read_bytes() != temporary_path.read_bytes():
            archive_path(path)
