import numpy as np
import pytest

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.outlines import RADIUS_PX, Outlines
from dotseg.datamodules.nuclei.working_size import NucleusSize
from dotseg.lightning_modules.nuclei.tracing import trace_nuclei


class CircleTracer:
    """A stub tracer that returns circles, and records the `spread` of each pass."""

    def __init__(self):
        self.spreads = []

    def trace_outlines(self, image, centres_xy, spread):
        self.spreads.append(spread)
        return Outlines(centres_xy, np.full((len(centres_xy), 32), 30.0)), np.ones(len(centres_xy))


@pytest.mark.parametrize(
    ("offset", "spreads", "radius_px"),
    [(0.2, [0.25], 30), (0.51, [0.75, 0.45], 30), (0.62, [1, 0.6, 0.36], 27.9), (0.72, [1, 0.6, 0.36], 30)],
)
def test_click_offset_selects_pass_spreads_and_size_correction(offset, spreads, radius_px):
    tracer = CircleTracer()
    size = NucleusSize(response=[], radius_px=RADIUS_PX)
    double_click = Clicks(np.array([(50, 50), (51, 51)]), ["a", "b"])
    image, clicks, scale = size.rescale_to_working_size(np.full((100, 100, 3), 200, np.uint8), double_click)
    (nucleus,) = trace_nuclei(tracer.trace_outlines, image, clicks.points_xy, clicks.classes, offset, scale, (100, 100))
    assert tracer.spreads == pytest.approx(spreads)
    assert (np.sqrt(nucleus.area / np.pi), nucleus.category) == (pytest.approx(radius_px, abs=0.3), "a")
