"""Combining `--classes` with the classes that a nuclei project already has."""

from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.clicks import deduplicate_class_names
from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.datamodules.nuclei.clicks.annotations import is_ignored_class
from dotseg.launch.annotate.project import ProjectStore

UNCLASSIFIED = "(no class)"  # of a suggested nucleus whose predicted class is not one of the project's
_MIN_MISSPELLING_SIMILARITY = 0.8


def register_classes(
    project: ProjectStore, requested: Sequence[str], click_counts: Counter[str], model_classes: Sequence[str]
) -> None:
    """Add classes to the project. Those that it has keep their order and colours.

    Args:
        requested: The names in `--classes`, in order.
        click_counts: The number of existing clicks of each class.
        model_classes: The model's classes, which are used if there are no others.

    Raises:
        DotsegError: If a requested name is reserved, or looks like a misspelling of an existing class.
    """
    clicked = deduplicate_class_names(click_counts)
    _check_requested_names(project, requested, [*project.state.classes, *clicked, *model_classes])
    if requested and list(project.state.classes) == [DEFAULT_CLASS] and not clicked:
        project.update_state(classes={})  # the placeholder of a start without --classes
    spellings = {name.casefold(): name for name in clicked}
    project.add_classes([*(spellings.get(name.casefold(), name) for name in requested), *clicked])
    if not project.state.classes:
        project.add_classes(model_classes or [DEFAULT_CLASS])


def _check_requested_names(project: ProjectStore, requested: Sequence[str], existing: Sequence[str]) -> None:
    spellings = {name.casefold(): name for name in existing}
    unrequested = spellings.keys() - {name.casefold() for name in requested}
    for name in requested:
        if name == UNCLASSIFIED or is_ignored_class(name):
            raise DotsegError(f"--classes: '{name}' marks objects that training ignores; choose another name")
        if name.casefold() in spellings:
            continue
        if matches := get_close_matches(name.casefold(), unrequested, 1, _MIN_MISSPELLING_SIMILARITY):
            similar = spellings[matches[0]]
            raise DotsegError(
                f"--classes: is '{name}' the existing class '{similar}'? If so, spell it '{similar}'; to have both, "
                f"list both. A class without clicks can be renamed in {project.path}"
            )


def match_predicted_class(project: ProjectStore, predicted_class: str) -> str:
    """Return the project's class for a predicted nucleus, or UNCLASSIFIED if the user must choose one."""
    if list(project.state.classes) == [DEFAULT_CLASS]:
        return DEFAULT_CLASS
    return project.find_class(predicted_class) or UNCLASSIFIED


def describe_classes(project: ProjectStore) -> list[dict[str, Any]]:
    """Return the classes as the page's class picker takes them."""
    return [{"value": name, "name": name, "colour": colour} for name, colour in project.state.classes.items()]
