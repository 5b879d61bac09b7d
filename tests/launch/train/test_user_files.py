"""Training never deletes or replaces a file that a user created or edited in a run directory."""

import shutil

import pytest

from dotseg.core.files import write_text
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.user_files import run_stage


def find_files_with_text(directory, text):
    return [path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def write_outputs(stage):
    write_text(stage.directory / "coco.json", "generated")
    write_text(stage.directory / "overlays/a.jpg", "overlay")
    write_text(stage.scratch_directory / "last.ckpt", "checkpoint")


def write_outputs_and_fail(stage):
    write_outputs(stage)
    raise KeyboardInterrupt


@pytest.fixture
def unfinished_stage(tmp_path):
    stage = Stage(tmp_path / "instances")
    with pytest.raises(KeyboardInterrupt):
        run_stage(stage, "first", write_outputs_and_fail)
    return stage


def test_resuming_unedited_stage_leaves_no_backups(unfinished_stage, caplog):
    run_stage(unfinished_stage, "first", write_outputs)
    assert {path.name for path in unfinished_stage.directory.iterdir()} == {"coco.json", "overlays", "stage.json"}
    assert "replaced" not in caplog.text


@pytest.mark.parametrize("interruption_count", [0, 2])
@pytest.mark.parametrize("fingerprint", ["first", "second"], ids=["resumed", "discarded"])
@pytest.mark.parametrize("name", ["coco.json", "overlays/a.jpg", "notes.txt", "scratch/best.ckpt"])
def test_user_file_in_unfinished_stage_is_kept(
    unfinished_stage, tmp_path, caplog, name, fingerprint, interruption_count
):
    original_path = unfinished_stage.directory / name
    original_path.write_text("by the user")
    for _ in range(interruption_count):
        with pytest.raises(KeyboardInterrupt):
            run_stage(unfinished_stage, fingerprint, write_outputs_and_fail)
    run_stage(unfinished_stage, fingerprint, write_outputs)

    assert (unfinished_stage.directory / "coco.json").read_text() == "generated"
    (kept_path,) = find_files_with_text(tmp_path, "by the user")
    logged_path = kept_path if fingerprint == "first" else tmp_path / "replaced/instances-1"
    assert kept_path.is_relative_to(logged_path)
    assert kept_path == original_path or str(logged_path) in caplog.text


def test_retraining_keeps_every_edited_file_of_finished_run(cli, nuclei_run, tissue, tmp_path, write_config):
    run = shutil.copytree(nuclei_run, tmp_path / "run")
    train_command = ("nuclei", "train", tissue / "images", tissue / "clicks", "--out", run, "--config")

    def edit_file(name, text):
        with (run / name).open("a") as file:
            file.write(f"\n# {text}\n")

    def assert_set_aside(text, log_text):
        kept_paths = find_files_with_text(run, text)
        assert kept_paths
        assert all("replaced" in path.parts for path in kept_paths)
        assert any(f"kept as {path}\n" in log_text for kept in kept_paths for path in (kept, kept.parent))

    for name in ("report.html", "config.yaml"):
        edit_file(name, f"first edit of {name}")
    log_text = cli(*train_command, write_config()).err
    for name in ("report.html", "config.yaml"):
        assert_set_aside(f"first edit of {name}", log_text)

    names = ("report.html", "config.yaml", "instances/coco.json", "detector/notes.txt")
    for name in names:
        edit_file(name, f"second edit of {name}")
    log_text = cli(*train_command, write_config(detector="none", tracer={"steps": 1, "rounds": 1})).err
    for name in names:
        assert_set_aside(f"second edit of {name}", log_text)
