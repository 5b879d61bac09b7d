import os
import signal
import time

import pytest
import submitit

from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware
from dotseg.launch.config.base import ExperimentConfig
from dotseg.launch.distributed import jobs, slurm
from dotseg.launch.distributed.job import Job
from dotseg.launch.distributed.jobs import run_jobs
from dotseg.launch.runs.stage import Stage


def make_config(**changes):
    return ExperimentConfig(**{"hardware": {"accelerator": "cpu"}} | changes)


def make_failing_job(run_directory):
    def raise_error(hardware):
        raise DotsegError("a.nii: is bad")

    return Job(run_directory, "", raise_error)


def test_failed_job_does_not_stop_other_jobs(tmp_path):
    good = Job(tmp_path / "good", "", lambda _: {"dice": 1})
    with pytest.raises(DotsegError, match="1 of 2 runs failed: bad"):
        run_jobs([make_failing_job(tmp_path / "bad"), good], make_config())
    assert good.read_result() == {"dice": 1}


def test_parallel_jobs_get_one_device_each_and_survive_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "list_device_slots", lambda _: ["3", "5"])
    crash = Job(tmp_path / "crash", "", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    others = [
        Job(tmp_path / name, "", lambda hardware: {"devices": [os.getenv("CUDA_VISIBLE_DEVICES"), hardware.devices]})
        for name in "ab"
    ]
    with pytest.raises(DotsegError, match="1 of 3 runs failed: crash"):
        run_jobs([*others, crash], make_config(hardware={"accelerator": "cpu", "devices": 2}))
    assert sorted(job.read_result()["devices"] for job in others) == [["3", 1], ["5", 1]]


def test_single_job_gets_one_gpu_and_workers_regardless_of_thread_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "list_device_slots", lambda _: ["0", "1"])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    job = Job(tmp_path / "run", "", lambda hardware: {"devices": hardware.devices, "workers": hardware.workers})
    run_jobs([job], make_config(hardware={"accelerator": "cpu", "devices": 2}))
    assert job.read_result() == {"devices": 1, "workers": 5}


def test_device_slots_cycle_through_gpus(monkeypatch):
    monkeypatch.setattr(jobs, "get_device_type", lambda _: "cuda")
    monkeypatch.setattr(jobs, "get_device_count", lambda _: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert jobs.list_device_slots(Hardware(runs_per_device=2)) == ["3", "5", "3", "5"]


def test_runs_per_device_runs_jobs_concurrently(tmp_path):
    def wait_for_other_job(_):
        (tmp_path / f"{os.getpid()}.started").touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.glob("*.started"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        return {"started_count": len(list(tmp_path.glob("*.started")))}

    two_jobs = [Job(tmp_path / name, "", wait_for_other_job) for name in "ab"]
    results = run_jobs(two_jobs, make_config(hardware={"accelerator": "cpu", "runs_per_device": 2}))
    assert list(results.values()) == [{"started_count": 2}] * 2


def test_result_is_reused_until_inputs_or_stages_change(tmp_path):
    calls = []

    def run_job(inputs):
        def compute_result(_):
            calls.append(inputs)
            return Stage(tmp_path / "run/test").ensure_result(inputs, lambda _: {"inputs": inputs})

        return run_jobs([Job(tmp_path / "run", inputs, compute_result)], make_config())[tmp_path / "run"]["inputs"]

    assert [run_job("a"), run_job("a"), run_job("b")] == ["a", "a", "b"]
    (tmp_path / "run/test/stage.json").unlink()
    run_job("b")
    assert calls == ["a", "b", "b"]


def test_slurm_array_uses_settings_requeues_and_reports_failures(tmp_path, monkeypatch, capsys, cli):
    scripts = []
    slurm_executor_class = submitit.SlurmExecutor

    class RecordingExecutor(submitit.LocalExecutor):
        """Runs the jobs locally, and records the script that sbatch would receive."""

        def __init__(self, directory, max_num_timeout):
            super().__init__(directory, max_num_timeout)
            self.slurm_executor = slurm_executor_class(directory)

        def update_parameters(self, **parameters):
            self.slurm_executor.update_parameters(**parameters)
            scripts.append(self.slurm_executor._make_submission_file_text("command", "uid"))
            super().update_parameters(timeout_min=parameters["time"])

    def preempt_once(hardware):
        if not (tmp_path / "started").exists():
            (tmp_path / "started").touch()
            os.kill(os.getpid(), signal.SIGUSR2)
        return {"accelerator": hardware.accelerator}

    cli("--version")  # sends the messages to standard error
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(submitit, "SlurmExecutor", RecordingExecutor)
    monkeypatch.setattr(slurm, "POLL_EVERY_S", 0.2)
    good = Job(tmp_path / "good", "", preempt_once)
    with pytest.raises(DotsegError, match="1 of 2 runs failed: bad"):
        run_jobs(
            [make_failing_job(tmp_path / "bad"), good],
            make_config(slurm={"partition": "a b", "options": {"qos": "low"}}),
        )
    assert good.read_result() == {"accelerator": "cuda"}
    assert "DotsegError: a.nii: is bad; see " in capsys.readouterr().err
    assert "wckey" not in scripts[0]
    assert "--cpus-per-task=8 command" in scripts[0]
    assert all(
        f"#SBATCH --{option}\n" in scripts[0] for option in ("partition='a b'", "gres=gpu:1", "qos=low", "requeue")
    )


@pytest.fixture
def mock_slurm(tmp_path, monkeypatch):
    """Mock SLURM's commands. The job is SUSPENDED in the first two answers of sacct, and then FAILED."""
    scripts = {
        "sbatch": f"env > {tmp_path}/sbatch.env; echo Submitted batch job 77",
        "sacct": f"echo >> {tmp_path}/sacct.log; [ $(wc -l < {tmp_path}/sacct.log) -le 2 ] && S=SUSPENDED || S=FAILED\n"
        'echo "JobID|State|NodeList"; echo "77|$S|node1"',
        "scancel": "exit 0",
        "srun": "exit 0",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "POLL_EVERY_S", 0.01)
    monkeypatch.setattr(slurm, "_MAX_SACCT_INTERVAL_S", 0.01)
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)


@pytest.mark.usefixtures("mock_slurm")
def test_slurm_waits_for_a_suspended_job(tmp_path):
    with pytest.raises(DotsegError, match="1 of 1 runs failed"):
        run_jobs([make_failing_job(tmp_path / "run")], make_config(slurm={}))
    assert (tmp_path / "sacct.log").read_text().count("\n") >= 3


@pytest.mark.usefixtures("mock_slurm")
def test_sbatch_gets_site_variables_but_not_those_of_an_enclosing_job(tmp_path, monkeypatch):
    preserved = {"SLURM_CONF": "site.conf", "SBATCH_ACCOUNT": "lab", "SBATCH_RESERVATION": "course"}
    hidden = {"SLURM_JOB_ID": "5", "SBATCH_PARTITION": "default", "SBATCH_QOS": "high", "SBATCH_TIMELIMIT": "1"}
    for name, value in (preserved | hidden).items():
        monkeypatch.setenv(name, value)
    config = make_config(slurm={"partition": "gpu", "options": {"qos": "low"}})
    with pytest.raises(DotsegError, match="1 of 1 runs failed"):
        run_jobs([make_failing_job(tmp_path / "run")], config)
    received = dict(line.partition("=")[::2] for line in (tmp_path / "sbatch.env").read_text().splitlines())
    assert {name: received[name] for name in preserved | hidden if name in received} == preserved
    assert os.environ["SLURM_JOB_ID"] == "5"


def test_slurm_without_sbatch_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DotsegError, match="sbatch is not on the PATH"):
        run_jobs([make_failing_job(tmp_path / "run")], make_config(slurm={}))
