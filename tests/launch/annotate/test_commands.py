"""The two annotate commands, from their options to their last lines."""

import json
import shlex
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import dotseg
from dotseg.core.fingerprints import compute_file_digest
from dotseg.datamodules.nuclei.synthetic import write_tissue
from dotseg.launch.annotate import commands, grid_command, serving
from dotseg.launch.annotate.background import WorkerProcess
from dotseg.launch.annotate.server import AnnotationServer
from dotseg.launch.annotate.training import BackgroundTrainer, TrainingStatus

SHORT_TRAINING = {"dense": {"steps": 1, "crop_px": 64, "batch_size": 2}, "tracer": {"steps": 1, "batch_size": 1}}


@pytest.fixture
def run_annotate(cli, monkeypatch, tmp_path):
    """Runs a command without background processes. `use_page(server, service)` acts before the first Ctrl-C."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(WorkerProcess, "start", lambda worker: None)
    serve_forever = AnnotationServer.serve_forever
    services = []
    for module, name in ((commands, "create_tile_router"), (grid_command, "create_grid_router")):
        create_router = getattr(module, name)
        monkeypatch.setattr(module, name, lambda new, create=create_router: services.append(new) or create(new))

    def interrupt(duration_s):
        raise KeyboardInterrupt

    monkeypatch.setattr(commands, "time", SimpleNamespace(monotonic=lambda: 0, sleep=interrupt))  # the second Ctrl-C

    def run(kind, *args, use_page=lambda server, service: None, status=0):
        def serve_until_interrupted(server):
            threading.Thread(target=serve_forever, args=[server, 0.01], daemon=True).start()
            try:
                use_page(server, services[-1])
            finally:
                server.shutdown()
            raise KeyboardInterrupt

        monkeypatch.setattr(AnnotationServer, "serve_forever", serve_until_interrupted)
        printed = cli(kind, "annotate", *args, status=status)
        return SimpleNamespace(out=printed.out, err=printed.err, service=services[-1] if services else None)

    return run


def find_printed_command(output, name):
    """Return the arguments of the printed command `dotseg nuclei NAME ...`."""
    (line,) = (line for line in output.splitlines() if f"dotseg nuclei {name} " in line)
    return shlex.split(line.partition(": dotseg ")[2])


def finish_first_tile(server, service):
    unit = service.select_next_unit()
    service.write_items({unit: service.describe_unit(unit)["suggestions"] | {"done": True, "suggested": True}})


def test_page_to_restart_to_train_and_its_report(run_annotate, open_tab, write_config, cli):
    write_tissue(Path(), 3, (128, 160), seed=3)
    config = write_config(SHORT_TRAINING | {"hardware": {"accelerator": "cpu"}})
    tabs = []
    suggestions = {}

    def label_training_tile(server, service):
        tabs.append(tab := open_tab(server.url))
        suggestions.update(tab.evaluate("editor.nuclei"))
        assert len(suggestions) > 5
        tab.click_point(next(iter(suggestions)))
        tab.press_keys("2", "Enter")
        tab.answer_question("Classify as a")

    def label_validation_tile(server, service):
        (tab,) = tabs
        with tab.page.expect_navigation():
            tab.poll_server()
        tab.wait_until_idle()
        tab.page.select_option("#input", label="0 done: tissue_3_1")
        tab.expect_text("instruction", "validation tile")
        tab.wait_until_idle()
        for line in Path("clicks/tissue_3_1.csv").read_text().splitlines()[1:4]:
            tab.click_point(",".join(line.split(",")[:2]))
        tab.page.wait_for_function("() => Object.keys(editor.nuclei).every((key) => editor.tile.outlines[key]?.length)")
        tab.press_keys("Enter")
        service.trainer.job.train_round()

    options = "--classes", "b,a", "--um-per-px", 0.25, "--config", config
    run_annotate("nuclei", "images", "labelled", *options, use_page=label_training_tile)
    output = run_annotate("nuclei", "images", "labelled", use_page=label_validation_tile).out
    assert f"Finished tiles in labelled: 2, with {len(suggestions) + 3} nuclei" in output
    model = dotseg.load("labelled-run")
    assert (model.classes, model.um_per_px) == (["a", "b"], 0.25)
    assert find_printed_command(output, "predict")[:4] == ["nuclei", "predict", "labelled-run", "images"]

    settings = {"check_clicks": False, "tracking": {"mode": "disabled"}}
    cli(*find_printed_command(output, "train"), "--config", write_config(**settings, **SHORT_TRAINING))
    assert "tissue_3_1" in Path("labelled-run-final/report.html").read_text()
    validation_digest = compute_file_digest(Path("images/tissue_3_1.png"))[:16]
    for run in ("labelled-run", "labelled-run-final"):
        history = json.loads(Path(run, "detector/history.json").read_text())
        assert history["judged"] == [validation_digest]
        assert validation_digest not in history["learnt"]


def test_restart_without_options_uses_the_same_settings(nuclei, run_annotate, write_config):
    options = "--um-per-px", 0.25, "--from", "starter", "--out", "my run", "--config", write_config({"seed": 7})
    first = run_annotate("nuclei", "images", "clicks", *options).service.trainer.job
    second = run_annotate("nuclei", "images", "clicks").service.trainer.job
    assert (second.config, second.pretrained_path, second.run_directory) == (
        first.config,
        Path("starter"),
        Path("my run"),
    )
    assert (second.config.um_per_px, second.config.seed) == (0.25, 7)
    third = run_annotate("nuclei", "images", "clicks", "--um-per-px", 0.5).service.trainer.job
    assert (third.config.um_per_px, third.config.seed) == (0.5, 7)


def test_second_interrupt_names_no_model_that_does_not_exist(nuclei, run_annotate):
    output = run_annotate("nuclei", "images", "clicks", "--um-per-px", 0.25, use_page=finish_first_tile).out
    assert "Training on your last tiles: 0 s so far" in output
    assert "No model has been trained yet" in output
    assert "nuclei predict" not in output
    expected = ["nuclei", "train", "images", "clicks", "--out", "clicks-run-final", "--um-per-px", "0.25"]
    assert find_printed_command(output, "train") == expected


def test_failed_training_ends_with_an_error(nuclei, run_annotate, monkeypatch):
    def fail(trainer, has_training_clicks):
        trainer.status = TrainingStatus("failed", "a bad click")

    monkeypatch.setattr(BackgroundTrainer, "update_status", fail)
    result = run_annotate("nuclei", "images", "clicks", use_page=finish_first_tile, status=1)
    assert "Finished tiles in clicks: 1, with 4 nuclei" in result.out
    assert "the clicks are saved, but training on them failed: a bad click" in result.err


def test_results_directory_as_clicks_names_the_right_option(nuclei, run_annotate):
    Path("results/.dotseg").mkdir(parents=True)
    assert "add --places results/places" in run_annotate("nuclei", "images", "results/places", status=1).err
    assert "has no region" in run_annotate("nuclei", "images", "clicks", "--places", "results", status=1).err


def test_grid_command_remembers_its_model_and_refuses_one_without_the_classes(grids, run_annotate, monkeypatch):
    unnamed_model = SimpleNamespace(plan=SimpleNamespace(classes=(1,), names={}))
    monkeypatch.setattr("dotseg.launch.runs.loading.open_volume_model", lambda path: unnamed_model)
    monkeypatch.setattr(serving, "open_model", lambda path, kind: unnamed_model)
    run_annotate("volume", "scans", "grids", "--from", "model")
    result = run_annotate("volume", "scans", "grids")
    units = [f"{key}-0" for key in result.service.cases]
    states = [result.service.get_progress(unit)["suggestions"]["state"] for unit in units]
    assert states == ["pending", "validation", "pending"]
    assert "0 of 3\nTo label more: dotseg volume annotate scans grids" in result.out
    for name in "abc":
        grids.write_grid(replace(grids.read_grid(name), names={1: "amygdala"}), name)
    error = run_annotate("volume", "scans", "grids", "--from", "model", status=1).err
    assert "knows none of the grids' classes (amygdala); it has unnamed class 1" in error
