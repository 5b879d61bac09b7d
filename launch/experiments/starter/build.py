"""`make starter`: train the starter's two networks, calibrate it on held-out images, and write its file."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from dotseg.core.file_names import COCO_FILE, DENSE_FILE, HISTORY_FILE, TRACER_FILE, WEIGHTS_FILE
from dotseg.core.files import write_bytes, write_json
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.history import TrainingHistory
from dotseg.inference.nuclei.detectors import detect_without_overlaps, load_detector, read_dense_spec
from dotseg.inference.nuclei.probes import PROBE_PX, estimate_scale
from dotseg.launch.commands.export import collect_model_members
from dotseg.launch.config.nuclei import KIND, StarterConfig
from dotseg.launch.experiments.starter.training import (
    StarterDatasets,
    build_detector_datamodule,
    trace_clicks,
    train_detector,
    train_tracer,
)
from dotseg.launch.runs.locks import lock_directory
from dotseg.launch.runs.model_file import write_model_file
from dotseg.launch.runs.stage import Stage
from dotseg.launch.runs.stored_model import ModelStage, open_model
from dotseg.launch.train.nuclei.stages.quantisation import export_int8_graphs
from dotseg.lightning_modules.nuclei.dense import DenseDetector
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores

_NEW_WEIGHTS_FRACTION = 0.6
_MIN_SCORE = 0.6  # PQ on held-out masks peaks here, above the threshold that is best for F1 at clicks


def build_starter(
    data_directory: Path, output_directory: Path, config: StarterConfig, pretrained_path: Path | None = None
) -> Path:
    """Run the unfinished stages, and return the path of the model file in `output_directory`.

    Args:
        data_directory: Holds the data sets brca_m2c, tnbc, dsb2018, nuinsseg and bsst265.
        pretrained_path: An earlier starter. Its tracer is kept, and its detector is trained further.
    """
    datasets = StarterDatasets(data_directory)
    pretrained = open_model(pretrained_path, KIND).stage if pretrained_path else None
    tracer_source = pretrained.record if pretrained else config.tracer_steps
    tracer_fingerprint = compute_fingerprint(datasets.fingerprints, config.seed, tracer_source)
    detector_fingerprint = compute_fingerprint(tracer_fingerprint, config.detector_steps)
    tracer_stage = Stage(output_directory / "tracer")
    outlines_stage = Stage(output_directory / "outlines")
    detector_stage = Stage(output_directory / "detector")
    model_stage = Stage(output_directory / "model")
    outlines_path = outlines_stage.directory / COCO_FILE
    model_path = output_directory / "starter.dotseg"
    with lock_directory(output_directory):
        tracer_stage.ensure_result(tracer_fingerprint, lambda stage: train_tracer(stage, datasets, config, pretrained))
        outlines_stage.ensure_result(
            tracer_fingerprint, lambda stage: trace_clicks(stage, tracer_stage.directory, datasets, config)
        )
        detector_stage.ensure_result(
            detector_fingerprint, lambda stage: train_detector(stage, outlines_path, datasets, config, pretrained)
        )
        result = model_stage.ensure_result(
            detector_fingerprint, lambda stage: _assemble_model(stage, output_directory, datasets, config, pretrained)
        )
        stored_model = ModelStage(model_stage, None, {"calibration": result["calibration"]})
        write_model_file(model_path, KIND, collect_model_members(stored_model, KIND, output_directory))
    return model_path


def _assemble_model(
    stage: Stage, output_directory: Path, datasets: StarterDatasets, config: StarterConfig, pretrained: Stage | None
) -> dict[str, Any]:
    """Collect both networks and the training history in `stage`, then quantise and calibrate the detector."""
    _write_single_class_detector(output_directory / "detector", stage.directory)
    if pretrained:
        _average_weights(stage.directory / WEIGHTS_FILE, pretrained.directory / WEIGHTS_FILE)
    write_bytes(stage.directory / TRACER_FILE, (output_directory / "tracer" / WEIGHTS_FILE).read_bytes())
    training_images = datasets.concatenate_splits(held_out=False)
    held_out_images = datasets.concatenate_splits(held_out=True)
    history = TrainingHistory().add_training_run(training_images, held_out_images, ())
    write_json(stage.directory / HISTORY_FILE, history.model_dump())

    datamodule = build_detector_datamodule(output_directory / "outlines" / COCO_FILE, datasets, stage.scratch_directory)
    quantisation_result = export_int8_graphs(stage.directory, datamodule)
    calibration = _fit_calibration(stage.directory, held_out_images, config.hardware)
    result = {"calibration": calibration.model_dump(), "finds_its_scale": True, "radius_px": RADIUS_PX}
    return result | quantisation_result


def _write_single_class_detector(source_directory: Path, target_directory: Path) -> None:
    """Copy the detector without its classes, which are specific to brca_m2c."""
    trained_spec = read_dense_spec(source_directory)
    detector = DenseDetector(trained_spec.model_copy(update={"classes": [DEFAULT_CLASS]}))
    detector.load_pretrained_weights(safetensors.torch.load_file(source_directory / WEIGHTS_FILE), trained_spec.classes)
    weights = {name: values.contiguous() for name, values in detector.state_dict().items()}
    write_bytes(target_directory / WEIGHTS_FILE, safetensors.torch.save(weights))
    write_json(target_directory / DENSE_FILE, detector.spec.model_dump())


def _average_weights(path: Path, pretrained_path: Path) -> None:
    """Replace the weights at `path` by a weighted mean with those that they started from, which generalises better."""
    weights = safetensors.torch.load_file(pretrained_path)
    for name, values in safetensors.torch.load_file(path).items():
        if values.is_floating_point():
            weights[name] = weights[name].lerp(values, _NEW_WEIGHTS_FRACTION)
    write_bytes(path, safetensors.torch.save(weights))


def _fit_calibration(model_directory: Path, images: list[AnnotatedImage], hardware: Hardware) -> Calibration:
    detector = load_detector(model_directory, hardware)
    scores = ClickScores()
    for annotated_image in images:
        reader = annotated_image.open_reader()
        pixels, clicks = annotated_image.read_with_clicks()
        scale = estimate_scale(reader, reader.overview.select_textured_positions(2, PROBE_PX), detector, None)
        detections = detect_without_overlaps(detector, pixels, scale)
        scores.add_image(annotated_image.name, clicks, detections, annotated_image.get_annotated_mask(pixels.shape))
    calibration = Calibration.fit_platt_scaling(
        np.array(scores.scores), np.array(scores.hits, bool), scores.click_count
    )
    return calibration.model_copy(update={"min_score": _MIN_SCORE})
