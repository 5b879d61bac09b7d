"""The types of the edit protocol, which is the same for nuclei and for grids.

An annotation unit is one tile or one grid section, represented as a map of items. Its revision is a digest of those
items, so it survives a server restart and changes when another program edits the file.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Protocol

from pydantic import BaseModel, Field

from dotseg.core.fingerprints import compute_fingerprint
from dotseg.launch.annotate.project import ProjectStore

ItemValue = bool | int | str
UnitItems = dict[str, ItemValue]

# Items that any unit may have, with the value True.
DONE = "done"
SUGGESTED = "suggested"  # the unit's labels began as a model's predictions


class InvalidEditError(Exception):
    """An edit that is rejected for good: retrying it cannot succeed."""


class UnitEdit(BaseModel):
    """The changes to one annotation unit.

    Attributes:
        base: The revision that the client displayed. While the client's previous edit of this unit is unacknowledged,
            it is the id of that edit, which stands for the revision that the edit produces.
        changes: The new value of each changed item. None removes the item.
    """

    base: str
    changes: dict[str, ItemValue | None]


class Edit(BaseModel):
    """One user action, which is applied entirely or not at all.

    Attributes:
        id: Unique to the action, and the same in every retry.
        visible_unit: The id of the unit that was on screen, if any.
        units: The changes, by unit id.
    """

    id: str
    visible_unit: str | None
    units: Annotated[dict[str, UnitEdit], Field(min_length=1)]


class AnnotationService(Protocol):
    """What the edit protocol needs from one kind of annotation."""

    project: ProjectStore

    def describe_inputs(self) -> dict[str, Any]:
        """Return what the page needs at start-up: its `kind`, and the images or scans."""
        ...

    def list_related_units(self, unit_id: str) -> list[str]:
        """Return the ids of the units that the page displays together with `unit_id`, including it."""
        ...

    def read_items(self, unit_id: str) -> UnitItems:
        """Return a unit's items as its files now hold them."""
        ...

    def write_items(self, items_by_unit: Mapping[str, UnitItems]) -> None:
        """Replace the items of the given units, or raise InvalidEditError and change nothing."""
        ...

    def can_edit_hidden_unit(self, before: UnitItems, after: UnitItems) -> bool:
        """Return whether this change is allowed in a unit that is not on screen."""
        ...

    def get_progress(self, unit_id: str | None) -> dict[str, Any]:
        """Return the contents of the side panel while `unit_id` is open."""
        ...


def compute_revision(items: UnitItems) -> str:
    """Return the revision of a unit that has `items`."""
    return compute_fingerprint(items)


def apply_changes(items: UnitItems, changes: Mapping[str, ItemValue | None]) -> UnitItems:
    """Return a copy of `items` with `changes` applied, where None removes an item."""
    merged = {**items, **changes}
    return {key: value for key, value in merged.items() if value is not None}
