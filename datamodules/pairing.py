"""Matching of inputs to their counterparts, such as label images, grids or predictions, by name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.datamodules.directories import warn_skipped_files
from dotseg.datamodules.names import NameIndex

T = TypeVar("T")


def match_files_by_name(
    inputs: Mapping[str, object],
    candidates: Mapping[str, T],
    kind: str,
    directory: Path,
    *,
    require_all: bool,
    aliases: Mapping[str, str] | None = None,
    any_directory: bool = False,
    ignore_unmatched_candidates: bool = False,
) -> dict[str, T]:
    """Return each input's best-matching candidate, in the order of `inputs`.

    Args:
        kind: What a candidate is, for messages.
        directory: Where the candidates are, for messages.
        require_all: Whether an input without a candidate is an error.
        aliases: Maps alternative names to the inputs' names.
        any_directory: Whether the candidates' names are paths on another machine, whose directories may disagree.
        ignore_unmatched_candidates: Whether to skip candidates without an input silently.

    Raises:
        DotsegError: If two candidates match an input equally well, or as `check_unmatched_files` does.
    """
    input_names = {**(aliases or {}), **{name: name for name in inputs}}
    name_index = NameIndex(input_names)
    ranked_candidates: dict[str, list[tuple[tuple[int, bool], str]]] = defaultdict(list)
    for candidate_name in candidates:
        if match := name_index.find_match(candidate_name, any_directory):
            rank = (match.path_similarity, candidate_name in inputs)
            ranked_candidates[input_names[match.name]].append((rank, candidate_name))

    selected_names = {}
    for name, options in ranked_candidates.items():
        (best_rank, best_name), *others = sorted(options, reverse=True)
        if tied_names := [other_name for rank, other_name in others if rank == best_rank]:
            raise DotsegError(
                f"{candidates[best_name]} and {candidates[tied_names[0]]} both fit {inputs[name]}; keep one"
            )
        selected_names[name] = best_name

    used_names = set(selected_names.values())
    unmatched_candidates = [candidate for name, candidate in candidates.items() if name not in used_names]
    check_unmatched_files(
        [source for name, source in inputs.items() if name not in selected_names],
        [] if ignore_unmatched_candidates else unmatched_candidates,
        f"no {kind} of the same name in {directory}",
        allow_missing=bool(selected_names) and not require_all,
    )
    return {name: candidates[selected_names[name]] for name in inputs if name in selected_names}


def check_unmatched_files(
    unmatched_inputs: Sequence[object],
    unmatched_annotations: Sequence[object],
    missing_description: str,
    allow_missing: bool,
) -> None:
    """Log a warning for inputs and annotation files that have no counterpart.

    Args:
        missing_description: What an unmatched input lacks, as in "no grid of the same name in DIR".
        allow_missing: Whether an input without an annotation file may be skipped.

    Raises:
        DotsegError: If an input is unmatched and `allow_missing` is False, or if both sequences are non-empty, which
            indicates a misspelt file name.
    """
    if unmatched_inputs and (unmatched_annotations or not allow_missing):
        message = f"{format_truncated_list(unmatched_inputs)}: {missing_description}"
        if unmatched_annotations:
            message += f", while {format_truncated_list(unmatched_annotations)} fits no input; rename or remove it"
        raise DotsegError(message)
    warn_skipped_files(unmatched_inputs, f"there is {missing_description}")
    warn_skipped_files(unmatched_annotations, "no input has the same name")
