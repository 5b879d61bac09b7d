import numpy as np
import pytest

from dotseg.launch.runs.migrations import has_rgb_fluorescence, migrate_entropy_arguments
from dotseg.lightning_modules.nuclei.entropy import EntropyModule
from dotseg.postprocess.nuclei.out_of_distribution import compute_stain_direction


@pytest.mark.parametrize(
    ("background", "nucleus", "expected"),
    [((0, 0, 0), (10, 10, 220), True), ((0, 0, 0), (200, 200, 200), False), ((240, 230, 240), (60, 20, 140), False)],
)
def test_rgb_fluorescence_is_recognised_from_the_stain_direction(background, nucleus, expected):
    image = np.full((30, 30, 3), background, np.uint8)
    image[:9] = nucleus
    assert has_rgb_fluorescence([compute_stain_direction([image])]) == expected


def test_format_1_entropy_settings_build_the_same_network():
    settings = {"encoder": "resnet18.tv_in1k", "encoder_stages": 2, "pretrained": False}
    migrated = EntropyModule(**migrate_entropy_arguments(settings))
    expected = EntropyModule(settings)
    assert migrated.state_dict().keys() == expected.state_dict().keys()
    assert migrate_entropy_arguments(dict(expected.hparams)) == dict(expected.hparams)
