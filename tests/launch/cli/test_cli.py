import subprocess
import sys

import pytest
import typer

from dotseg.launch.cli import app


def iterate_command_paths(command, path=()):
    yield path
    for name, child in getattr(command, "commands", {}).items():
        yield from iterate_command_paths(child, (*path, name))


@pytest.mark.parametrize("path", list(iterate_command_paths(typer.main.get_command(app))), ids=" ".join)
def test_every_command_has_help_with_an_example(cli, path):
    assert "Example" in cli(*path, "--help").out


def test_scoring_does_not_load_torch(tissue):
    script = "import sys; from dotseg.launch.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    args = ["nuclei", "evaluate", tissue / "labels", tissue / "labels"]
    assert subprocess.run([sys.executable, "-c", script, *args], capture_output=True).returncode == 0


def test_doctor_reports_each_failed_check_and_continues(cli, monkeypatch):
    assert "RoIAlign and NMS work" in cli("doctor").out
    monkeypatch.setitem(sys.modules, "openslide", None)
    monkeypatch.setattr("torchvision.ops.nms", lambda boxes, *_: boxes)
    failed = [line.split(":")[0] for line in cli("doctor", status=1).out.splitlines() if "FAILED" in line]
    assert failed[:2] == ["OpenSlide", "cpu"]
