"""Loading a trained volume network and its plan. torch is imported only for the network."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dotseg.core.errors import wrap_read_errors
from dotseg.core.file_names import PLAN_FILE
from dotseg.core.hardware import Hardware
from dotseg.core.volumes.plan import Plan

if TYPE_CHECKING:
    from dotseg.lightning_modules.volumes.networks import Network


def read_plan(directory: Path) -> Plan:
    """Read the architecture, preprocessing and classes of the volume model in `directory`."""
    with wrap_read_errors(directory / PLAN_FILE, "a model's plan"):
        return Plan.model_validate_json((directory / PLAN_FILE).read_bytes())


def get_member_directories(directory: Path, plan: Plan) -> list[Path]:
    """Return the directory of each ensemble member's weights. The first is `directory` itself."""
    return [directory, *(directory / f"network-{number}" for number in range(2, plan.networks + 1))]


def load_network(directories: Sequence[Path], plan: Plan, hardware: Hardware) -> "Network":
    """Load one network, or an ensemble of several, optimised for inference. It cannot be trained further."""
    from dotseg.inference.weights import load_weights
    from dotseg.lightning_modules.fusion import fuse_conv_batch_norms
    from dotseg.lightning_modules.precision import cast_weights_to_bfloat16
    from dotseg.lightning_modules.volumes.networks import Ensemble, Segmenter

    members = [load_weights(Segmenter(plan), directory, hardware) for directory in directories]
    if not plan.architecture:  # a user's batch norm may not run where it is declared
        fuse_conv_batch_norms(*members)
    network = members[0] if len(members) == 1 else Ensemble(members)
    cast_weights_to_bfloat16(network)
    return network
