"""The commands behind the make targets: the demo, the starter's training and the papers' experiments."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from dotseg.core.errors import DotsegError
from dotseg.launch.cli.options import ConfigFile, OutputDirectoryOption, Seed

app = typer.Typer()
_GENERATED_DATA_DIRECTORY = "generated-data"


class Preset(StrEnum):
    """The scale of an experiment."""

    paper = "paper"
    small = "small"
    tiny = "tiny"


PresetOption = Annotated[
    Preset,
    typer.Option(
        help="paper is for GPUs, and small for a CPU. tiny rehearses every stage on generated data, with no download."
    ),
]
SeedCount = Annotated[
    int | None, typer.Option(metavar="N", help="Run N seeds, and report mean ± sd over them and those finished before.")
]
SlurmOption = Annotated[bool, typer.Option("--slurm", help="Submit the runs as a SLURM array, and wait for them.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only list the runs, their status, downloads, disk space and GPU hours.")
]
Variants = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=FILE", help="Add rows with the settings in this YAML file. It can be repeated."),
]
Preflight = Annotated[
    bool | None,
    typer.Option(
        "--preflight/--no-preflight",
        help="First train each model for a few steps on each device. This is the default before a long run.",
    ),
]
CacheDirectory = Annotated[Path, typer.Option(metavar="DIR", help="Where the public data is downloaded and converted.")]


@app.command("demo", epilog="Example: dotseg demo --out runs/demo")
def run_demos(out: OutputDirectoryOption = Path("runs/demo")) -> None:
    """Train and predict on generated data, in a few minutes on a CPU."""
    from dotseg.launch.experiments.nuclei import demo as nuclei_demo
    from dotseg.launch.experiments.volumes import demo as volume_demo

    summaries = [nuclei_demo.run_demo(out / "nuclei"), volume_demo.run_demo(out / "volume")]
    typer.echo("\n".join(summaries))


@app.command("starter", epilog="Example: dotseg starter --data data")
def train_starter(
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="The directory that holds the data sets of docs/starter.md.")
    ],
    out: OutputDirectoryOption = Path("runs/starter"),
    config: ConfigFile = None,
    pretrained: Annotated[
        Path | None, typer.Option("--from", metavar="MODEL", help="An earlier starter to train further.")
    ] = None,
) -> None:
    """Retrain the pretrained starter model. docs/starter.md describes the data."""
    from dotseg.launch.config.base import load_config
    from dotseg.launch.config.nuclei import StarterConfig
    from dotseg.launch.experiments.starter.build import build_starter

    model_path = build_starter(data, out, load_config(StarterConfig, config), pretrained)
    typer.echo(f"The model is in {model_path}")


@app.command(
    "pannuke-pipeline",
    help="Reproduce the entropy paper's Tables 1 and 2.",
    epilog="Example: dotseg pannuke-pipeline --data monuseg --preset small",
)
@app.command(
    "pannuke-ablations",
    help="Reproduce the entropy paper's Tables 3 to 5.",
    epilog="Example: dotseg pannuke-ablations --data monuseg --preset small",
)
def run_pannuke_experiment(
    context: typer.Context,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your copy of PanNuke, or other images with label images.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The output directory: by default runs/pannuke, or runs/pannuke-tiny."),
    ] = None,
    preset: PresetOption = Preset.paper,
    split: Annotated[str, typer.Option(help="paper, official-1, official-2 or official-3.")] = "paper",
    cache: CacheDirectory = Path("data/pannuke"),
    config: ConfigFile = None,
    variant: Variants = None,
    seed: Seed = None,
    seeds: SeedCount = None,
    slurm: SlurmOption = False,
    dry_run: DryRun = False,
    preflight: Preflight = None,
) -> None:
    """Run the pipeline or the ablations, depending on the name by which the command was invoked."""
    from dotseg.datamodules.decode_cache import DecodeCache, open_decode_cache
    from dotseg.launch.config.base import get_preset_path, load_config
    from dotseg.launch.config.nuclei import StudyConfig
    from dotseg.launch.experiments.dry_run import describe_plan
    from dotseg.launch.experiments.nuclei.ablations import plan_ablations, run_ablations
    from dotseg.launch.experiments.nuclei.data import locate_study_data
    from dotseg.launch.experiments.nuclei.pipeline import plan_pipeline, run_pipeline
    from dotseg.launch.experiments.nuclei.study import open_study
    from dotseg.launch.experiments.variants import read_variants
    from dotseg.launch.runs.locks import lock_directory

    is_pipeline = context.info_name == "pannuke-pipeline"
    out = out or _get_default_output_directory("pannuke", preset)
    preset_path = get_preset_path(f"pannuke-{preset}")
    settings = load_config(StudyConfig, preset_path, config, seed=seed, seeds=seeds, slurm={} if slurm else None)
    if variant and not is_pipeline:
        raise DotsegError("--variant adds rows to pannuke-pipeline, not to the ablations")
    variants = read_variants(variant or (), settings)
    study_data = locate_study_data(data, cache, split, _get_generated_directory(out, preset))
    if dry_run:
        is_prepared = all(source.is_prepared() for source in study_data.sources)
        prepared_study = open_study(study_data, out, settings, DecodeCache()) if is_prepared else None
        plan_experiment = partial(plan_pipeline, variants=variants) if is_pipeline else plan_ablations
        typer.echo(describe_plan(plan_experiment(settings, out, prepared_study), study_data.sources, out))
        return
    run_experiment = partial(run_pipeline, variants=variants) if is_pipeline else run_ablations
    with open_decode_cache(out) as decode_cache:
        study = open_study(study_data, out, settings, decode_cache)
        with lock_directory(out):
            typer.echo(run_experiment(study, preflight))
    typer.echo(f"The tables are in {out}")


@app.command("pancreas-stride-sweep", epilog="Example: dotseg pancreas-stride-sweep --data hippocampus --preset small")
def run_pancreas_stride_sweep(
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Your copy of Task07, or other scans with label volumes.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The output directory: by default runs/pancreas, or runs/pancreas-tiny."),
    ] = None,
    preset: PresetOption = Preset.paper,
    network: Annotated[
        str | None, typer.Option(metavar="NAME", help="paper or default. Without it, the preset decides.")
    ] = None,
    cache: CacheDirectory = Path("data/decathlon"),
    config: ConfigFile = None,
    variant: Variants = None,
    seed: Seed = None,
    seeds: SeedCount = None,
    slurm: SlurmOption = False,
    dry_run: DryRun = False,
    preflight: Preflight = None,
) -> None:
    """Reproduce the stereology paper's Table 1 and Figure 1."""
    from dotseg.datamodules.decode_cache import open_decode_cache
    from dotseg.launch.config.base import get_preset_path, load_config
    from dotseg.launch.config.volumes import SweepConfig
    from dotseg.launch.experiments.dry_run import describe_plan
    from dotseg.launch.experiments.variants import read_variants
    from dotseg.launch.experiments.volumes.data import locate_sweep_data
    from dotseg.launch.experiments.volumes.sweep import open_sweep, plan_sweep, run_sweep
    from dotseg.launch.experiments.volumes.sweep_report import write_sweep_report
    from dotseg.launch.runs.locks import lock_directory

    out = out or _get_default_output_directory("pancreas", preset)
    preset_path = get_preset_path(f"pancreas-{preset}")
    settings = load_config(
        SweepConfig, preset_path, config, network=network, seed=seed, seeds=seeds, slurm={} if slurm else None
    )
    variants = read_variants(variant or (), settings)
    source = locate_sweep_data(data, cache, _get_generated_directory(out, preset))
    if dry_run:
        typer.echo(describe_plan(plan_sweep(source, out, settings, variants), [source], out))
        return
    with open_decode_cache(out) as decode_cache:
        sweep = open_sweep(source, out, settings, variants, decode_cache)
        with lock_directory(out):
            experiment_seeds, seed_results = run_sweep(sweep, preflight)
            typer.echo(write_sweep_report(sweep, experiment_seeds, seed_results))
    typer.echo(f"The tables and figures are in {out}")


def _get_default_output_directory(experiment_name: str, preset: Preset) -> Path:
    """A rehearsal has its own directory, so that it does not archive the stages of a real experiment."""
    suffix = "-tiny" if preset is Preset.tiny else ""
    return Path("runs") / f"{experiment_name}{suffix}"


def _get_generated_directory(output_directory: Path, preset: Preset) -> Path | None:
    return output_directory / _GENERATED_DATA_DIRECTORY if preset is Preset.tiny else None
