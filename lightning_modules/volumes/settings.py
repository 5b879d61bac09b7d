"""Settings of the volume models. This module imports no torch, so that a config is validated before torch loads."""

from typing import Annotated, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt

from dotseg.core.settings import Settings

# From 64, the deepest convolutions see the smallest map that a plan allows.
_InPlaneSize = Annotated[int, Field(ge=64, multiple_of=32)]


class DefaultNetworkSettings(Settings):
    """The `default` group. `resolve_for_device` replaces each None."""

    patch_voxels: Annotated[int, Field(ge=4096)] | None = None
    width: PositiveInt | None = None
    steps: PositiveInt | None = None  # of each network
    networks: Annotated[int, Field(ge=1, le=5)] | None = None  # None follows the data
    batch_size: PositiveInt = 2
    learning_rate: PositiveFloat = 3e-3

    def resolve_for_device(self, device_type: str) -> "NetworkSize":
        """Fill the unset sizes with the defaults for `cpu` or `cuda`."""
        defaults = NetworkSize(128**3, 32, 25_000) if device_type == "cuda" else NetworkSize(64_000, 16, 8000)
        return NetworkSize(
            self.patch_voxels or defaults.patch_voxels, self.width or defaults.width, self.steps or defaults.steps
        )


class NetworkSize(NamedTuple):
    """The size of the default network and of its schedule."""

    patch_voxels: int  # the maximum cell count of a patch that is not a whole scan
    width: int  # channels on the finest grid
    steps: int  # of all networks together, on patches of that size


class PaperNetworkSettings(Settings):
    """The `paper` group: the network and schedule of Silvestri and Antiga."""

    slab: tuple[_InPlaneSize, _InPlaneSize, PositiveInt] = (256, 256, 10)
    width: PositiveInt = 16
    steps: PositiveInt = 100_000  # at most
    batch_size: PositiveInt = 4
    learning_rate: PositiveFloat = 1e-4
    patience_epochs: PositiveInt = 200  # an epoch draws one slab per training scan
    halvings: PositiveInt = 3  # training stops at the plateau after this many
