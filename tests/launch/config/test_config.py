import pytest
import yaml

from dotseg.core.errors import DotsegError
from dotseg.launch.config.base import extract_run_config, get_preset_path, load_config, merge_config
from dotseg.launch.config.nuclei import NucleiConfig, StudyConfig
from dotseg.launch.config.volumes import SweepConfig


def load_yaml_text(directory, text):
    (directory / "a.yaml").write_text(text)
    return load_config(NucleiConfig, directory / "a.yaml")


def test_dotted_keys_none_and_exponents_are_parsed(tmp_path):
    text = "dense.steps: 10\ndense: {width: 8}\nminutes: none\ndetector: none\nmask_rcnn.overrides.optimizer.lr: 1e-4"
    config = load_yaml_text(tmp_path, text)
    assert (config.dense.steps, config.dense.width, config.minutes, config.detector) == (10, 8, None, "none")
    assert config.mask_rcnn.overrides == {"optimizer.lr": 0.0001}


@pytest.mark.parametrize(
    "text",
    [
        "tracking: {mode: disabled}\ntracking: {project: a}",
        "tracking:\n  mode: disabled\n  mode: auto",
        "tracking: {mode: disabled}\ntracking.mode: auto",
    ],
)
def test_duplicate_key_is_rejected(tmp_path, text):
    with pytest.raises(DotsegError, match=r"a\.yaml: .*given twice"):
        load_yaml_text(tmp_path, text)


@pytest.mark.parametrize("share_images", [None, False, True])
def test_stored_config_keeps_an_explicit_false_and_never_a_permission(tmp_path, share_images):
    config = merge_config(StudyConfig(), {"tracking": {"share_images": share_images}}).enable_public_data_sharing()
    run_config = extract_run_config(NucleiConfig, config, {"seed": 1})
    assert run_config.tracking.share_images is (share_images is not False)

    reloaded = load_yaml_text(tmp_path, yaml.safe_dump(run_config.dump_reusable_settings()))
    assert reloaded.tracking.share_images is (False if share_images is False else None)
    assert reloaded.tracking.share_files is None


@pytest.mark.parametrize(
    "overrides",
    [
        {"dense": {"encoder_weights": "private.pt"}},
        {"entropy": {"encoder": "local-dir:private"}},
        {"mask_rcnn": {"overrides": {"model.backbone.init_cfg.checkpoint": "private.pt"}}},
        {"mask_rcnn": {"overrides": {"load_from": [1, "private.pt"]}}},
        {"compared_detectors": ["private.py"]},
    ],
)
def test_public_data_does_not_share_files_that_may_derive_from_private_weights(overrides):
    tracking = merge_config(StudyConfig(), overrides).enable_public_data_sharing().tracking
    assert (tracking.share_images, tracking.share_files) == (True, False)


@pytest.mark.parametrize("path", sorted(get_preset_path("any").parent.glob("*.yaml")), ids=lambda path: path.stem)
def test_no_preset_enables_sharing(path):
    is_volume_preset = path.stem.startswith(("pancreas", "demo-volume"))
    tracking = load_config(SweepConfig if is_volume_preset else StudyConfig, path).tracking
    assert not tracking.share_images
    assert not tracking.share_files
