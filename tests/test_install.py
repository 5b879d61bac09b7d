"""dotseg installs one top-level package, so a user's modules may be named like its subpackages."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

SCRIPT = """
import datamodules, dotseg, launch, postprocess, sys
dotseg.train("nuclei", f"{sys.argv[1]}/images", masks=f"{sys.argv[1]}/labels", out="run", config=sys.argv[2])
dotseg.predict("run", f"{sys.argv[1]}/images", out="results")
print(datamodules.USER_VALUE, launch.USER_VALUE, postprocess.USER_VALUE, dotseg.__file__)
"""


@pytest.mark.parametrize("source", ["wheel", "checkout"])
def test_train_and_predict_beside_user_modules_with_same_names(tmp_path, tissue, write_config, source):
    root = Path(__file__).parents[1]
    site = root / "src"
    if source == "wheel":
        site = tmp_path / "site"
        (wheel_path,) = WheelBuilder(str(root)).build(directory=str(tmp_path), versions=["standard"])
        with zipfile.ZipFile(wheel_path) as wheel:
            wheel.extractall(site)
        assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["dotseg"]
    (tmp_path / "datamodules").mkdir()
    for name in ("launch.py", "postprocess.py", "datamodules/__init__.py"):
        (tmp_path / name).write_text("USER_VALUE = 1")
    detector = "mask-rcnn-light" if source == "wheel" else "dense"  # the wheel must include the MMDetection configs
    config = write_config(
        detector=detector, dense={"steps": 1}, mask_rcnn={"steps": 1}, validation_share=0, min_score=0.5
    )
    command = [sys.executable, "-c", SCRIPT, tissue, config]
    environment = os.environ | {"PYTHONPATH": str(site)}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.stdout.startswith(f"1 1 1 {site}"), process.stderr
    assert len(list(tmp_path.glob("results/*.tif"))) == 4
