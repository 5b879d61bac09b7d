"""What the nuclei experiments have in common: fully labelled data, simulated clicks, and scored labeller runs."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.hardware import Hardware
from dotseg.core.plugins import is_import_path
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.decode_cache import DecodeCache
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.clicks.annotations import ImageAnnotations
from dotseg.datamodules.nuclei.clicks.files import find_annotations
from dotseg.datamodules.nuclei.clicks.table import write_clicks
from dotseg.datamodules.nuclei.dataset import ImageSet, build_image_set
from dotseg.datamodules.nuclei.masks import read_nuclei
from dotseg.datamodules.nuclei.simulate import ClickSimulation, simulate_clicks
from dotseg.launch.commands.nuclei.evaluate import score_labeller
from dotseg.launch.config.base import assign_tracking_group, merge_config
from dotseg.launch.config.nuclei import NucleiConfig, StudyConfig
from dotseg.launch.distributed.job import Job
from dotseg.launch.experiments.nuclei.data import StudyData, attach_labels
from dotseg.launch.experiments.seeds import ExperimentSeeds
from dotseg.launch.report.payloads import Tag
from dotseg.launch.report.tracking import Tracker, open_wandb_run, open_wandb_session
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.custom_labeller import load_custom_labeller
from dotseg.launch.train.nuclei.pipeline import train_nuclei_model
from dotseg.launch.train.run_directory import reuse_stages_of, run_test_stage
from dotseg.postprocess.nuclei.metrics.summary import InstanceScores

Scores = dict[str, Any]


@dataclass(frozen=True)
class Study:
    """The data and settings of a nuclei experiment, for the seed `config.seed`.

    Attributes:
        train_set: Images with label images, as is `test_set`.
        tissues: The tissue type by test image name, where it is known.
        output_directory: The parent directory of this seed's runs.
    """

    train_set: ImageSet
    test_set: ImageSet
    tissues: dict[str, str]
    output_directory: Path
    config: StudyConfig
    _training_sets: dict[ClickSimulation | Path, ImageSet] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the training and test data."""
        return compute_fingerprint(self.train_set.fingerprint, self.test_set.fingerprint)

    def create_seed_studies(self, experiment_name: str) -> tuple[ExperimentSeeds, list["Study"]]:
        """Return an experiment's seeds, and one study for each of them."""
        settings = self.config.get_seed_independent_settings()
        experiment_fingerprint = compute_fingerprint(experiment_name, self.fingerprint, settings)
        seeds = ExperimentSeeds(self.output_directory, experiment_fingerprint, self.config)
        studies = [
            replace(
                self,
                output_directory=seeds.get_run_directory(seed),
                config=merge_config(self.config, {"seed": seed}),
                _training_sets={},
            )
            for seed in seeds.seed_values
        ]
        return seeds, studies

    def has_simulated_clicks(self, simulation: ClickSimulation) -> bool:
        """Return whether `get_simulated_dataset` has nothing to write."""
        stage, expected_fingerprint = self._get_click_stage(simulation)
        return stage.is_finished and stage.record["fingerprint"] == expected_fingerprint

    def get_simulated_dataset(self, simulation: ClickSimulation) -> ImageSet:
        """Return the training set with simulated clicks instead of masks."""
        if simulation not in self._training_sets:
            clicked_images = self.attach_simulated_clicks(self.train_set.annotated_images, simulation)
            self._training_sets[simulation] = self.build_image_set(clicked_images)
        return self._training_sets[simulation]

    def get_outside_dataset(self, labels: Path) -> ImageSet:
        """Return the training set with the instances in `labels`: a directory of label images, or a COCO file."""
        if labels not in self._training_sets:
            self._training_sets[labels] = self.build_image_set(attach_labels(self.train_set.annotated_images, labels))
        return self._training_sets[labels]

    def attach_simulated_clicks(
        self, images: Sequence[AnnotatedImage], simulation: ClickSimulation
    ) -> list[AnnotatedImage]:
        """Return some of the study's images with their simulated clicks instead of their masks."""
        clicks = self.ensure_simulated_clicks(simulation)
        return [
            replace(image, annotation_path=clicks[image.name].source, annotations=clicks[image.name])
            for image in images
        ]

    def build_image_set(self, images: list[AnnotatedImage]) -> ImageSet:
        """Validate `images` with the study's pixel sizes."""
        return _build_image_set(images, self.config)

    def create_labeller_job(
        self,
        run_name: str,
        simulation: ClickSimulation,
        config: NucleiConfig,
        tags: Mapping[str, Tag],
        baseline_name: str | None = None,
    ) -> Job:
        """Return a job that trains a labeller on simulated clicks, writes its pseudo-labels and tests it."""
        run_directory = self.output_directory / run_name
        data = self.get_simulated_dataset(simulation)

        def train_and_test(config: NucleiConfig) -> Scores:
            def compute_scores(*_: object) -> Scores:
                if is_import_path(config.labeller):
                    return self._score_custom_labeller(config, simulation)
                clicks = self.ensure_simulated_clicks(simulation)
                return score_labeller(run_directory, self.test_set.annotated_images, clicks, config.hardware)

            train_nuclei_model(data, run_directory, config)
            return self.run_test_stage(run_directory, "instances", config, {}, compute_scores)

        return self.create_job(run_name, data.fingerprint, config, train_and_test, tags, baseline_name)

    def create_job(
        self,
        run_name: str,
        inputs: object,
        config: NucleiConfig,
        run_job: Callable[[NucleiConfig], Scores],
        tags: Mapping[str, Tag],
        baseline_name: str | None = None,
    ) -> Job:
        """Return a job that calls `run_job` with `config` and the study's seed.

        Args:
            inputs: What the run depends on, apart from the study's data and that config.
            tags: Of its W&B run.
            baseline_name: A finished run from which it copies the stages that it has in common.
        """
        config = merge_config(config, {"seed": self.config.seed})
        baseline_directory = self.output_directory / baseline_name if baseline_name else None

        def run_on_hardware(hardware: Hardware) -> Scores:
            with open_wandb_session(**tags), reuse_stages_of(baseline_directory):
                return run_job(config.model_copy(update={"hardware": hardware}))

        input_fingerprint = compute_fingerprint(self.fingerprint, inputs, config.get_fingerprint_settings())
        return Job(self.output_directory / run_name, input_fingerprint, run_on_hardware)

    def run_test_stage(
        self,
        run_directory: Path,
        previous_stage: str,
        config: NucleiConfig,
        tags: dict[str, str],
        compute_scores: Callable[[Path, Tracker], Scores],
    ) -> Scores:
        """Score a run on the test set, unless that is done, and return the scores.

        Args:
            previous_stage: The name of the stage whose result is scored.
            tags: The tags of the W&B run.
            compute_scores: Receives the test stage's directory and its tracker.
        """

        def compute_and_log_scores(stage: Stage) -> Scores:
            with open_wandb_run(stage.directory, "test", config, **tags) as tracker:
                scores = compute_scores(stage.directory, tracker)
                tracker.log_scores(scores)
            return scores

        previous_record = Stage(run_directory / previous_stage).record
        expected_fingerprint = compute_fingerprint(previous_record, self.fingerprint, config.min_score)
        return run_test_stage(run_directory, expected_fingerprint, compute_and_log_scores)

    def describe_datasets(self) -> str:
        """Return the sizes of the training and test sets, as a phrase."""
        return f"{len(self.train_set.annotated_images)} training and {len(self.test_set.annotated_images)} test images"

    def _get_click_stage(self, simulation: ClickSimulation) -> tuple[Stage, str]:
        """Return the stage that stores the clicks, and its expected fingerprint."""
        name = f"{simulation.style}-share{simulation.share:g}-jitter{simulation.jitter_px:g}"
        stage = Stage(self.output_directory / "clicks" / name)
        return stage, compute_fingerprint(self.fingerprint, simulation, self.config.seed, "tables")

    def _score_custom_labeller(self, config: NucleiConfig, simulation: ClickSimulation) -> Scores:
        training_images = tuple(self.get_simulated_dataset(simulation).annotated_images)
        labeller = load_custom_labeller(config.labeller, training_images, config.seed)
        test_images = self.test_set.annotated_images
        scores = InstanceScores()
        for image, clicked_image in zip(
            test_images, self.attach_simulated_clicks(test_images, simulation), strict=True
        ):
            pseudo_instances = labeller.label_image(clicked_image).instances
            scores.add_image(image.name, *read_nuclei(image.annotation_path), pseudo_instances, pseudo_instances)
        return {"pseudo_instances": scores.compute_metrics()}

    def ensure_simulated_clicks(self, simulation: ClickSimulation) -> dict[str, ImageAnnotations]:
        """Return all images' clicks by name. They are sampled once, since resampling would leak the masks."""
        stage, expected_fingerprint = self._get_click_stage(simulation)
        table_directory = stage.directory / "tables"
        images = [*self.train_set.annotated_images, *self.test_set.annotated_images]

        def write_click_tables(_: Stage) -> None:
            for image in iterate_with_progress(images, "Simulating clicks"):
                rng = np.random.default_rng([self.config.seed, zlib.crc32(image.name.encode())])
                clicks = simulate_clicks(*read_nuclei(image.annotation_path), simulation, rng)
                write_clicks(table_directory / f"{image.name}.csv", clicks)

        if not self.has_simulated_clicks(simulation):
            stage.ensure_result(expected_fingerprint, write_click_tables)
        return find_annotations(table_directory, {image.name: image.image_path for image in images})


def open_study(data: StudyData, output_directory: Path, config: StudyConfig, decode_cache: DecodeCache) -> Study:
    """Prepare and validate a study's images. If they are public, W&B uploads are enabled by default."""
    images = data.load_images(config.channel)
    if images.is_public:
        config = config.enable_public_data_sharing()
    train_set = _build_image_set([replace(image, decode_cache=decode_cache) for image in images.train], config)
    test_set = _build_image_set(images.test, config)
    settings = config.get_seed_independent_settings()
    input_fingerprint = compute_fingerprint(train_set.fingerprint, test_set.fingerprint, settings)
    config = assign_tracking_group(config, f"entropy-bootstrapping-{data.split}", input_fingerprint)
    return Study(train_set, test_set, images.tissues, output_directory, config)


def _build_image_set(images: list[AnnotatedImage], config: StudyConfig) -> ImageSet:
    return build_image_set(images, config.um_per_px, check_clicks=False, default_um_per_px=config.default_um_per_px)
