"""Supervision of the training process, with stub jobs."""

import time

import pytest

from dotseg.launch.annotate import training
from dotseg.launch.annotate.training import TrainingJob


def finish_tile(nuclei, service, name, nucleus_count=1):
    items = {f"{index},5": "nucleus" for index in range(nucleus_count)}
    service.write_items({nuclei.get_unit(service, name): items | {"done": True, "suggested": name != "b"}})


def test_training_waits_for_a_nucleus_outside_the_validation_set(nuclei):
    service = nuclei.open_service()
    finish_tile(nuclei, service, "a", nucleus_count=0)
    finish_tile(nuclei, service, "b")
    service.run_background_step()
    assert service.trainer.status.state == "waiting"
    assert service.trainer.worker.process is None


def test_dead_process_is_reported_and_restarted_and_a_failed_round_is_retried(nuclei, wait_until, request):
    class StubJob(TrainingJob):
        def train_round(self):
            while not (self.temporary_directory / "may_finish").exists():
                time.sleep(0.02)
            if (self.clicks / "c.geojson").exists() and not (self.clicks / "d.geojson").exists():
                raise ValueError("a bad click")

    service = nuclei.open_service(job_type=StubJob)
    trainer = service.trainer
    request.addfinalizer(trainer.worker.stop)

    def wait_for_state(state):
        wait_until(lambda: service.run_background_step() or trainer.status.state == state)
        return service.get_progress(None)["training"]

    finish_tile(nuclei, service, "a")
    wait_for_state("training")
    trainer.worker.process.kill()
    trainer.worker.process.wait()
    assert "exit code -9, and was restarted" in wait_for_state("training")["message"]
    (nuclei.directory / "may_finish").touch()
    assert wait_for_state("trained")["round_count"] == 1
    finish_tile(nuclei, service, "c")
    assert wait_for_state("failed")["message"] == "a bad click"
    finish_tile(nuclei, service, "d")
    assert wait_for_state("trained")["round_count"] == 2


def test_process_that_keeps_dying_is_given_up_until_the_next_tile(nuclei, monkeypatch):
    service = nuclei.open_service()
    starts = []
    monkeypatch.setattr(service.trainer.worker, "start", lambda: starts.append(True))
    monkeypatch.setattr(service.trainer.worker, "get_exit_code", lambda: -9 if starts else None)
    finish_tile(nuclei, service, "a")
    for _ in range(10):
        service.run_background_step()
    assert len(starts) == 1 + training.MAX_RESTARTS
    assert service.trainer.status.state == "failed"
    assert "exit code -9" in service.trainer.status.message
    finish_tile(nuclei, service, "c")
    service.run_background_step()
    assert service.trainer.status.state == "training"


@pytest.mark.parametrize("is_edited", [False, True])
def test_previous_round_is_deleted_only_if_nobody_changed_it(nuclei, monkeypatch, wait_until, is_edited):
    job = nuclei.open_service().trainer.job
    stage = job.run_directory / "instances"
    archived_stage = job.run_directory / "replaced/instances-1"

    def train_stub(*args, **kwargs):
        archived_stage.parent.mkdir(parents=True, exist_ok=True)
        if stage.exists():
            stage.rename(archived_stage)
        stage.mkdir()
        (stage / "coco.json").write_text("trained")

    def edit_stage():
        (stage / "coco.json").write_text("corrected")
        return (stage / "coco.json").stat().st_ctime_ns > job.latest_model_path.stat().st_mtime_ns

    monkeypatch.setattr("dotseg.launch.train.nuclei.pipeline.train_on_files", train_stub)
    monkeypatch.setattr("dotseg.launch.commands.export.write_exported_model", lambda run, path: path.write_text("a"))
    job.train_round()
    if is_edited:
        wait_until(edit_stage)
    job.train_round()
    assert [path.read_text() for path in archived_stage.glob("*")] == (["corrected"] if is_edited else [])
