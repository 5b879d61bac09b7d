import pytest

from dotseg.core.errors import DotsegError
from dotseg.launch.config.base import ExperimentConfig, load_config
from dotseg.launch.experiments.dry_run import ModelCheck, PlannedRun
from dotseg.launch.experiments.preflight import run_preflight

CONFIG = load_config(ExperimentConfig, hardware={"accelerator": "cpu"})


@pytest.mark.parametrize(
    ("gpu_hours", "is_enabled", "expected_names"),
    [(1.0, None, ["a"]), (None, None, ["a"]), (0.001, None, []), (0.001, True, ["a"]), (1.0, False, [])],
)
def test_each_unfinished_model_is_checked_once_before_a_long_run(tmp_path, gpu_hours, is_enabled, expected_names):
    def plan_run(name, is_finished):
        return PlannedRun(tmp_path / name, gpu_hours, is_finished, ModelCheck(name, lambda *_: names.append(name)))

    names = []
    run_preflight([plan_run("a", False), plan_run("a", False), plan_run("b", True)], tmp_path, CONFIG, is_enabled)
    assert names == expected_names
    assert not list(tmp_path.iterdir())


def test_failed_check_names_the_model_and_the_cause(tmp_path, caplog):
    def run_out_of_memory(*_):
        raise RuntimeError("CUDA out of memory")

    runs = [PlannedRun(tmp_path / "run", 1.0, False, ModelCheck("the detector dense", run_out_of_memory))]
    with pytest.raises(DotsegError, match="no run was started"):
        run_preflight(runs, tmp_path, CONFIG, None)
    assert "the detector dense: training or prediction does not work: RuntimeError: CUDA out of memory" in caplog.text
