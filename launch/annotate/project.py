"""What a labelling project remembers between runs, in a hidden directory beside the labels."""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dotseg.core.colours import Colour, assign_class_colours
from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.files import write_json
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.settings import Settings
from dotseg.datamodules.groups import assign_groups
from dotseg.launch.runs.migrations import migrate_v1_page_state

STATE_DIRECTORY = ".dotseg-page"
STATE_VERSION = 2
_PROJECT_FILE = "project.json"
_VALIDATION_INTERVAL = 4


class ProjectState(Settings):
    """The content of project.json. Paths are relative to the labels' directory, so that a project can be moved."""

    format: int = STATE_VERSION
    classes: dict[str, Colour] = {}  # noqa: RUF012  (in the order of their keyboard shortcuts)
    settings: dict[str, Any] = {}  # noqa: RUF012  (the NucleiConfig values that differ from the defaults)
    model: str | None = None  # --from
    run: str | None = None  # --out
    is_gallery: bool = False  # --gallery
    is_validation: dict[str, bool] = {}  # noqa: RUF012  (by image or scan name)
    history: list[str] = []  # noqa: RUF012  (unit ids, in the order in which they were first finished)
    position: dict[str, Any] = {}  # noqa: RUF012  (defined by the page)


class ProjectStore:
    """Holds a project's state, and saves every change at once. It is thread-safe."""

    def __init__(self, labels_directory: Path) -> None:
        self.labels_directory = labels_directory
        self.state_directory = labels_directory / STATE_DIRECTORY
        self.path = self.state_directory / _PROJECT_FILE
        self.key = compute_fingerprint(bytes(labels_directory.resolve()).hex())
        self._lock = threading.RLock()
        self.state = self._read_state()

    def _read_state(self) -> ProjectState:
        with wrap_read_errors(self.path, "a labelling project"):
            if not self.path.exists():
                return ProjectState(**migrate_v1_page_state(self.state_directory))
            content = json.loads(self.path.read_bytes())
            if content["format"] > STATE_VERSION:
                raise DotsegError(f"{self.path}: was written by a newer dotseg; upgrade to read it")
            return ProjectState(**content)

    def update_state(self, **changes: Any) -> None:
        """Replace the given fields of the state, and save it if it changed."""
        with self._lock:
            state = self.state.model_copy(update=changes)
            if state != self.state:
                write_json(self.path, state.model_dump(mode="json"))
                self.state = state

    def encode_path(self, path: Path) -> str:
        """Return the stored form of a path from the command line. The model name `starter` is kept."""
        if path == Path("starter") and not path.exists():
            return "starter"
        return os.path.relpath(path.resolve(), self.labels_directory.resolve())

    def decode_path(self, stored_path: str | None) -> Path | None:
        """Invert `encode_path`."""
        if stored_path is None:
            return None
        if stored_path == "starter":
            return Path(stored_path)
        return Path(os.path.relpath((self.labels_directory.resolve() / stored_path).resolve()))

    def find_class(self, name: str) -> str | None:
        """Return the project's spelling of a class name, ignoring letter case."""
        return next((known for known in self.state.classes if known.casefold() == name.casefold()), None)

    def add_classes(self, names: Sequence[str]) -> None:
        """Append the names that are new, each with the first unused colour of the palette."""
        with self._lock:
            for name in names:
                if self.find_class(name) is None:
                    classes = self.state.classes
                    palette = assign_class_colours(range(len(classes) + 1)).values()
                    colour = next(colour for colour in palette if colour not in classes.values())
                    self.update_state(classes=classes | {name: colour})

    def add_to_history(self, unit_id: str) -> None:
        """Record that a unit is finished, unless it was finished before."""
        with self._lock:
            if unit_id not in self.state.history:
                self.update_state(history=[*self.state.history, unit_id])

    def assign_validation_set(self, names: Sequence[str], required_roles: Mapping[str, bool]) -> set[str]:
        """Return the inputs that get no suggestions, so that they can validate a model.

        Every fourth new group of inputs is chosen, starting with the second. A choice is permanent, so adding or
        removing an input changes no other input's role.

        Args:
            names: The images or scans, in name order.
            required_roles: Whether an input is for validation, where its existing labels decide that.
        """
        roles = self.state.is_validation | dict(required_roles)
        all_names = list(dict.fromkeys([*roles, *names]))
        groups = dict(zip(all_names, assign_groups(all_names, None), strict=True))
        group_roles = {groups[name]: role for name, role in self.state.is_validation.items()}
        required_group_roles = {groups[name]: role for name, role in required_roles.items()}
        for name in names:
            default_role = len(group_roles) % _VALIDATION_INTERVAL == 1
            group_roles.setdefault(groups[name], required_group_roles.get(groups[name], default_role))
            roles.setdefault(name, group_roles[groups[name]])
        self.update_state(is_validation=roles)
        return {name for name in names if roles[name]}
