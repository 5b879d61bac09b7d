"""The code that a run was made with."""

import platform
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from shutil import which

from dotseg import __version__

RECORDED_LIBRARIES = (
    "torch",
    "torchvision",
    "pytorch-lightning",
    "mmdet",
    "mmengine",
    "timm",
    "albumentations",
    "numpy",
)
_CHECKOUT_DIRECTORY = Path(__file__).resolve().parents[2]


def get_versions() -> dict[str, str]:
    """Return the versions of dotseg, Python and the libraries that affect results."""
    library_versions = {library: version(library) for library in RECORDED_LIBRARIES}
    return {"dotseg": __version__, "python": platform.python_version(), **library_versions}


@cache
def read_commit() -> str | None:
    """Return the hash of dotseg's checkout, with `-dirty` if it has changes, or None for an installed package."""
    if not ((_CHECKOUT_DIRECTORY / ".git").exists() and which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=_CHECKOUT_DIRECTORY, capture_output=True, text=True).stdout.strip() or None
