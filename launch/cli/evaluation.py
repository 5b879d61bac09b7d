"""The output that `nuclei evaluate` and `volume evaluate` have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dotseg.core.errors import DotsegError
from dotseg.launch.cli.options import print_scores

EvaluationReport = Annotated[
    Path | None, typer.Option(metavar="HTML", help="Write a report, with the verdicts and a methods paragraph.")
]


def show_evaluation(
    kind: Literal["nuclei", "volume"],
    scores: Mapping[str, Any],
    as_json: bool,
    report_path: Path | None,
    overwrite: bool,
    settings: Mapping[str, object] | None = None,
) -> None:
    """Print the scores and then the verdicts, and write the report.

    Args:
        overwrite: Whether to replace a file that is not a report on an evaluation.
        settings: The options that shaped the scores, by name.
    """
    from dotseg.core.files import set_aside_file
    from dotseg.launch.report import evaluation

    print_scores(scores, as_json)
    build_page = evaluation.build_nuclei_evaluation if kind == "nuclei" else evaluation.build_volume_evaluation
    page = build_page(scores, settings or {})
    if kind == "volume" and report_path:
        evaluation.add_volume_tables(page, scores)
    if page.verdict and not as_json:
        typer.echo(f"\n{page.verdict.headline}.")
        for name, verdict in page.class_verdicts.items():
            typer.echo(f"  {name}: {verdict.headline}. {verdict.reason}")
    if report_path is None:
        return
    if report_path.exists() and f"<title>{evaluation.TITLE} ".encode() not in report_path.read_bytes():
        if not overwrite:
            raise DotsegError(
                f"{report_path}: is not an earlier evaluation; choose another name, "
                "or pass --overwrite to move it to replaced/"
            )
        set_aside_file(report_path.parent, report_path.name)
    page.write(report_path)
