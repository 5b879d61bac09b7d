"""Seeded splits of a data set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint

_MAX_HELD_OUT_ITEMS = 100


class _Named(Protocol):
    @property
    def name(self) -> str: ...


T = TypeVar("T")
N = TypeVar("N", bound=_Named)


def split_80_20(items: Sequence[T], seed: int = 0) -> tuple[list[T], list[T]]:
    """Split into training and test items as both papers do: 2,656 give 2,125 and 531, and 281 give 225 and 56."""
    # RandomState's draws are frozen across NumPy releases, and Generator's are not.
    order = np.random.RandomState(seed).permutation(len(items))
    train_count = min(round(0.8 * len(items)), len(items) - 1)
    train_items = [items[index] for index in sorted(order[:train_count])]
    test_items = [items[index] for index in sorted(order[train_count:])]
    return train_items, test_items


def split_directory(data_directory: Path, match_labels: Callable[[Path, Path], list[N]]) -> tuple[list[N], list[N]]:
    """Return the training and test items: from `train/` and `test/` if they exist, and otherwise split 80:20.

    Args:
        match_labels: Pairs a directory of images with a directory of labels.
    """
    if (data_directory / "train").is_dir():
        train_items = match_labels(data_directory / "train/images", data_directory / "train/labels")
        test_items = match_labels(data_directory / "test/images", data_directory / "test/labels")
        if common_names := {item.name for item in train_items} & {item.name for item in test_items}:
            raise DotsegError(f"{data_directory}: train and test both have an input named {min(common_names)}")
        return train_items, test_items
    for images, labels in (("images", "labels"), ("imagesTr", "labelsTr")):
        if (data_directory / images).is_dir():
            items = match_labels(data_directory / images, data_directory / labels)
            if len(items) < 2:
                raise DotsegError(f"{data_directory}: one input cannot be split into training and test")
            return split_80_20(items)
    raise DotsegError(
        f"{data_directory}: should hold the public data set, or images/ and labels/, or train/ and test/ with those"
    )


def select_held_out_indices(
    class_counts: Sequence[Counter[str]],
    groups: Sequence[str],
    fraction: float,
    seed: int,
    excluded_groups: Collection[str] = (),
    previous_groups: Collection[str] = (),
) -> list[int]:
    """Select a validation set of whole groups that stays the same when other groups are added or removed.

    A group is selected if the hash of its name lies in the lowest `fraction` of the hash range. If that gives under
    half of `fraction`, the next lowest hashes follow. A group is skipped unless two thirds of every class remain.

    Args:
        class_counts: Per item.
        groups: Per item.
        excluded_groups: Never selected.
        previous_groups: An earlier validation set. They stay in it unless training would lose a whole class, and
            other groups join them only up to `fraction`.
    """
    indices_by_group: dict[str, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        if group not in excluded_groups:
            indices_by_group[group].append(index)
    hashes = {group: int(compute_fingerprint(seed, group), 16) / 2**64 for group in indices_by_group}
    target_count = min(fraction * len(groups), _MAX_HELD_OUT_ITEMS)
    max_count = target_count if previous_groups else _MAX_HELD_OUT_ITEMS

    total_counts: Counter[str] = sum(class_counts, Counter())
    held_out_counts: Counter[str] = Counter()
    held_out_indices: list[int] = []
    for group in sorted(hashes, key=lambda group: (group not in previous_groups, hashes[group])):
        new_counts = sum((class_counts[index] for index in indices_by_group[group]), held_out_counts)
        largest_fraction = max((count / total_counts[name] for name, count in new_counts.items()), default=1)
        if group in previous_groups:
            is_selected = fraction > 0 and largest_fraction < 1
        else:
            count_limit = max_count if hashes[group] < fraction else target_count / 2
            is_selected = len(held_out_indices) < count_limit and largest_fraction <= 1 / 3
        if is_selected:
            held_out_counts = new_counts
            held_out_indices += indices_by_group[group]
    return sorted(held_out_indices)


def sample_subset(items: Sequence[T], count: int, seed: int = 0) -> list[T]:
    """Return a seeded subset in the original order. With one seed, a smaller subset lies within a larger one."""
    indices = np.random.RandomState(seed).permutation(len(items))[:count]
    return [items[index] for index in sorted(indices)]
