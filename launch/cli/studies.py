"""`dotseg nuclei summarize`"""

from pathlib import Path
from typing import Annotated

import typer

from dotseg.launch.cli.options import Overwrite, ResultsDirectory

SUMMARIZE_EPILOG = "Example: dotseg nuclei summarize results --samples samples.csv --hot-spot-cells 500"


def summarize(
    results: ResultsDirectory,
    samples: Annotated[
        Path | None,
        typer.Option(
            metavar="CSV",
            help="A table with the columns image and patient, and group, region or any others. "
            "Without it, each image is a patient.",
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Keep a patient's images apart by this column too. Repeatable."),
    ] = None,
    region: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Count only in regions of this name. Repeatable.")
    ] = None,
    classes: Annotated[
        str, typer.Option(metavar="NAMES", help="Count only these, and give percentages of them, as in pos,neg.")
    ] = "",
    dab_threshold: Annotated[
        float | None,
        typer.Option(metavar="OD", help="A nucleus is positive from this mean DAB density. Default: that of predict."),
    ] = None,
    hot_spot: Annotated[
        str | None,
        typer.Option(metavar="CLASS", help="Find the field with the most of this class. Default: DAB-positive."),
    ] = None,
    hot_spot_cells: Annotated[
        int | None, typer.Option(metavar="N", help="The hot spot's size in nuclei. Default: 500.")
    ] = None,
    hot_spot_mm2: Annotated[
        float | None, typer.Option(metavar="AREA", help="Its size as an area; a 40x field is about 0.2.")
    ] = None,
    no_cells: Annotated[bool, typer.Option("--no-cells", help="Skip cells.parquet and cells.h5ad.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. Default: RESULTS/study.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Pool the results into one row per patient and class, with hot spots, a table of all cells and a report."""
    from dotseg.launch.commands.nuclei.study.summarize import summarize as write_study
    from dotseg.launch.commands.nuclei.summaries import STUDY_DIRECTORY

    write_study(
        results,
        samples,
        out=out,
        cells=not no_cells,
        overwrite=overwrite,
        by=by or (),
        regions=region or (),
        classes=[name.strip() for name in classes.split(",") if name.strip()],
        dab_threshold=dab_threshold,
        hot_spot=hot_spot,
        hot_spot_cells=hot_spot_cells,
        hot_spot_mm2=hot_spot_mm2,
    )
    typer.echo(f"The study is in {out or results / STUDY_DIRECTORY}; see its report.html and patients.csv")
