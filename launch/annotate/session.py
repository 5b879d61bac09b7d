"""The server side of the edit protocol: optimistic concurrency control, with each edit applied at most once."""

import json
import secrets
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dotseg.core.files import write_text
from dotseg.launch.annotate.units import AnnotationService, Edit, InvalidEditError, apply_changes, compute_revision

_JOURNAL_FILE = "edits.jsonl"
_MAX_JOURNAL_ENTRIES = 10_000  # that are kept at start-up
_STALE_EDIT_ERROR = "Another tab or program changed these labels first"


class EditOutcome(NamedTuple):
    """The result of an edit: the revision that it produced in each unit, or the reason for its rejection."""

    revisions: dict[str, str]
    error: str = ""


class EditJournal:
    """An append-only log of outcomes, so that a retried edit gets its first answer, also after a restart."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.outcomes: dict[str, EditOutcome] = {}
        lines = path.read_bytes().splitlines() if path.exists() else []
        for line in lines[-_MAX_JOURNAL_ENTRIES:]:
            with suppress(ValueError):  # a line that a kill or a full disk truncated
                edit_id, *fields = json.loads(line)
                self.outcomes[edit_id] = EditOutcome(*fields)
        write_text(path, "".join(_format_journal_line(*entry) for entry in self.outcomes.items()))

    def record_outcome(self, edit_id: str, outcome: EditOutcome) -> None:
        """Append the outcome of an edit."""
        self.outcomes[edit_id] = outcome
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_format_journal_line(edit_id, outcome))

    def resolve_base(self, unit_id: str, base: str) -> str | None:
        """Return the revision that `UnitEdit.base` stands for, or None if it names an edit that produced none."""
        if base in self.outcomes:
            return self.outcomes[base].revisions.get(unit_id)
        return base


def _format_journal_line(edit_id: str, outcome: EditOutcome) -> str:
    return json.dumps([edit_id, *outcome]) + "\n"


class AnnotationSession:
    """Serialises all clients' reads and edits of the labels, for one run of the server."""

    def __init__(self, service: AnnotationService) -> None:
        self._service = service
        self._journal = EditJournal(service.project.state_directory / _JOURNAL_FILE)
        self._lock = threading.Lock()  # requests for images and predictions do not take it
        self._id = secrets.token_hex(8)  # by which a client detects a restart

    def describe_project(self) -> dict[str, Any]:
        """Return what the page needs at start-up."""
        project = self._service.project
        description = {"session": self._id, "project": project.key, "position": project.state.position}
        return description | self._service.describe_inputs()

    def save_position(self, position: dict[str, Any]) -> None:
        """Store the open unit, class and window, at which the next page opens."""
        self._service.project.update_state(position=position)

    def read_state(self, unit_id: str | None) -> dict[str, Any]:
        """Return the progress, with the items and revisions of `unit_id` and its related units."""
        with self._lock:
            unit_ids = self._service.list_related_units(unit_id) if unit_id else []
            return self._build_snapshot(unit_ids)

    def submit_edit(self, edit: Edit) -> dict[str, Any]:
        """Apply or reject an edit, unless it was submitted before.

        Returns:
            The current state of its units as in `read_state`, and `error`, which is empty if the edit was applied.

        Raises:
            OSError: If a file cannot be written. The edit may be retried.
        """
        with self._lock:
            if edit.id not in self._journal.outcomes:
                try:
                    outcome = EditOutcome(self._apply_edit(edit))
                except InvalidEditError as error:
                    outcome = EditOutcome({}, str(error))
                self._journal.record_outcome(edit.id, outcome)
            try:
                snapshot = self._build_snapshot(edit.units)
            except InvalidEditError:  # the unit no longer exists
                snapshot = self._build_snapshot([])
            return snapshot | {"error": self._journal.outcomes[edit.id].error}

    def _apply_edit(self, edit: Edit) -> dict[str, str]:
        """Return the revisions on which the client's later edits may build."""
        before = {unit_id: self._service.read_items(unit_id) for unit_id in edit.units}
        after = {unit_id: apply_changes(before[unit_id], unit.changes) for unit_id, unit in edit.units.items()}
        is_stale = any(
            self._journal.resolve_base(unit_id, unit.base) != compute_revision(before[unit_id])
            for unit_id, unit in edit.units.items()
        )
        if is_stale and after == before:
            return {}  # as when two tabs finish one unit; the client has not seen this revision
        if is_stale:
            raise InvalidEditError(_STALE_EDIT_ERROR)
        for unit_id in edit.units.keys() - {edit.visible_unit}:
            if not self._service.can_edit_hidden_unit(before[unit_id], after[unit_id]):
                raise InvalidEditError("It would change labels that were not on screen")
        self._service.write_items(after)
        return {unit_id: compute_revision(self._service.read_items(unit_id)) for unit_id in edit.units}

    def _build_snapshot(self, unit_ids: Iterable[str]) -> dict[str, Any]:
        units = {}
        for unit_id in unit_ids:
            items = self._service.read_items(unit_id)
            units[unit_id] = {"items": items, "revision": compute_revision(items)}
        return {
            "session": self._id,
            "timestamp": time.time(),  # by which a client discards a response that arrives out of order
            "units": units,
            "progress": self._service.get_progress(next(iter(units), None)),
        }
