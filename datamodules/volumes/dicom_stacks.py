"""Splitting of one DICOM series into stacks, each of which is one 3-D volume.

A series UID may cover several echoes, phases, b-values or orientations, and an export may hold a slice twice.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.datamodules.volumes.dicom_geometry import (
    compute_normal,
    compute_offsets_mm,
    fit_even_spacing,
    is_positioned,
    sort_frames,
)
from dotseg.datamodules.volumes.dicom_headers import DIMENSIONS, Frame
from dotseg.datamodules.volumes.dicom_pixels import read_frames

MIN_VOLUME_SLICE_COUNT = 10  # a stack of this many slices is a scan, whatever else its series holds or is called
_MIN_SLICE_COUNT = 3
_MIN_MAIN_STACK_FRACTION = 0.7  # of a series' frames, for a stack with fewer slices
_UNTAGGED_VOLUMES_FLAG = "its series repeats each position, and only the image numbers separate its volumes"


@dataclass(frozen=True)
class Stack:
    """The frames of one volume, sorted along their normal.

    Attributes:
        labels: What distinguishes it from the other stacks of its series, such as ("echo2",).
        flags: Reasons to check it.
    """

    frames: Sequence[Frame]
    labels: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()


def split_into_stacks(frames: Sequence[Frame], modality: str) -> list[Stack]:
    """Return the volumes among the frames of one series. Duplicates and isolated images are in none of them.

    A stack that cannot be made regular is returned as it is, and fails when it is opened.
    """
    if not all(map(is_positioned, frames)):
        return [Stack(frames)]
    copies = _group_frames(frames, lambda frame: (frame.instance_uid, frame.index, frame.position))
    frames = [first for first, *_ in copies.values()]
    groups = sorted(_group_by_plane(frames), key=len, reverse=True)
    has_main_stack = len(groups[0]) >= max(_MIN_SLICE_COUNT, _MIN_MAIN_STACK_FRACTION * len(frames))
    stacks = []
    for index, group in enumerate(groups):
        is_main_stack = index == 0 and has_main_stack
        if is_main_stack or _count_positions(group) >= MIN_VOLUME_SLICE_COUNT:
            labels = () if is_main_stack else (f"plane{index + 1}",)
            stack = Stack(_drop_resent_slices(sort_frames(group)), labels, _get_excluded_slice_flags(group, groups))
            stacks += _split_by_dimensions(stack, modality)
    return stacks


def _group_frames(frames: Iterable[Frame], get_key: Callable[[Frame], Hashable]) -> dict[Any, list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[get_key(frame)].append(frame)
    return groups


def _round_position(frame: Frame) -> tuple[float, ...]:
    return tuple(round(coordinate_mm, 2) for coordinate_mm in frame.position)


def _count_positions(frames: Iterable[Frame]) -> int:
    return len(set(map(_round_position, frames)))


def _is_parallel(first: Frame, second: Frame) -> bool:
    return max(abs(a - b) for a, b in zip(first.orientation, second.orientation, strict=True)) <= 0.01


def _group_by_plane(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Group frames by size and orientation."""
    groups: list[list[Frame]] = []
    for frame in frames:
        group = next((group for group in groups if group[0].size == frame.size and _is_parallel(group[0], frame)), None)
        if group is None:
            groups.append([frame])
        else:
            group.append(frame)
    return groups


def _get_excluded_slice_flags(group: list[Frame], groups: list[list[Frame]]) -> tuple[str, ...]:
    """Flag a stack that continues in parallel slices of another size."""
    offsets_mm = compute_offsets_mm(group)
    normal = compute_normal(group[0])
    parallel = (frame for other in groups if other is not group and _is_parallel(other[0], group[0]) for frame in other)
    count = sum(not offsets_mm.min() - 0.01 <= normal @ frame.position <= offsets_mm.max() + 0.01 for frame in parallel)
    return (f"its series continues in {count} slice(s) of another size, which are left out",) if count else ()


def _split_by_dimensions(stack: Stack, modality: str) -> list[Stack]:
    """Split a stack by the first attribute that separates overlapping volumes, and then split each part."""
    if _is_single_volume(stack.frames, modality):
        return [stack]
    is_regular = fit_even_spacing(stack.frames) is not None
    for index, dimension in enumerate(DIMENSIONS):
        parts = _group_frames(stack.frames, lambda frame: frame.dimensions[index])  # noqa: B023  (called at once)
        volumes = _select_overlapping_volumes(parts)
        if len(volumes) == 1:
            return _split_by_dimensions(replace(stack, frames=next(iter(volumes.values()))), modality)
        # A regular stack is not divided into irregular ones, as by an attribute that differs in its middle only.
        if volumes and (not is_regular or all(map(fit_even_spacing, volumes.values()))):
            labels = _make_labels(dimension, list(volumes))
            substacks = [replace(stack, frames=volumes[key], labels=(*stack.labels, labels[key])) for key in labels]
            return [part for substack in substacks for part in _split_by_dimensions(substack, modality)]
    return _split_by_image_number(stack)


def _is_single_volume(frames: Sequence[Frame], modality: str) -> bool:
    """Return whether frames are one volume, even if their acquisition attributes alternate.

    2-D MRI often acquires the odd and the even slices of one volume in separate passes. Two interleaved volumes
    differ from that in having slices thicker than their distance, or repeated image numbers.
    """
    spacing = fit_even_spacing(frames)
    if spacing is None or modality != "MR":
        return False
    image_numbers = [frame.image_number for frame in frames if frame.image_number is not None]
    has_overlap = (frames[0].thickness_mm or 0) > 1.5 * np.linalg.norm(spacing[1])
    return not has_overlap and len(set(image_numbers)) == len(image_numbers)


def _select_overlapping_volumes(parts: dict[Any, list[Frame]]) -> dict[Any, list[Frame]]:
    """Return the parts that are separate volumes of one region, or nothing if `parts` is no such division.

    A part of one or two positions is dropped, provided that the other parts cover those positions.
    """
    volumes = {key: frames for key, frames in parts.items() if _count_positions(frames) >= _MIN_SLICE_COUNT}
    if len(parts) == 1 or not volumes:
        return {}
    kept_frames = [frame for frames in volumes.values() for frame in frames]
    if _count_positions(kept_frames) < _count_positions(frame for frames in parts.values() for frame in frames):
        return {}
    normal = compute_normal(kept_frames[0])
    max_start_mm = max(normal @ frames[0].position for frames in volumes.values())
    min_stop_mm = min(normal @ frames[-1].position for frames in volumes.values())
    return volumes if max_start_mm < min_stop_mm else {}


def _make_labels(dimension: str, keys: list[tuple[Any, ...]]) -> dict[tuple[Any, ...], str]:
    """Name each value of a dimension: by the value where it is short, as in `b800`, and else by its rank."""
    keys = sorted(keys, key=lambda key: [(isinstance(value, str), value) for value in key])
    if all(len(key) == 1 and isinstance(key[0], float) and key[0].is_integer() for key in keys):
        return {key: f"{dimension}{key[0]:.0f}" for key in keys}
    if dimension in ("type", "component"):
        common = set(keys[0]).intersection(*keys)
        codes = [next((str(value) for value in key if value not in common), "") for key in keys]
        names = [re.sub("[^a-z0-9]", "", code.lower()) for code in codes]
        if all(names) and len(set(names)) == len(names):
            return dict(zip(keys, names, strict=True))
    return {key: f"{dimension}{rank}" for rank, key in enumerate(keys, 1)}


def _drop_resent_slices(frames: list[Frame]) -> list[Frame]:
    """Keep one frame of each position and acquisition, provided that all repeated ones have identical pixels."""
    groups = _group_frames(frames, lambda frame: (_round_position(frame), frame.dimensions)).values()
    try:
        for first, *repeats in groups:
            if any(not np.array_equal(*read_frames([first, repeat])) for repeat in repeats):
                return frames
    except DotsegError:  # the stack fails when it is opened
        return frames
    return [first for first, *_ in groups]


def _split_by_image_number(stack: Stack) -> list[Stack]:
    """Separate volumes that repeat every position, and that no standard attribute distinguishes."""
    groups = list(_group_frames(stack.frames, _round_position).values())
    volume_count = len(groups[0])
    is_ordered = all(len({_get_order(frame) for frame in group}) == len(group) == volume_count for group in groups)
    if volume_count == 1 or not is_ordered or len(groups) < _MIN_SLICE_COUNT:
        return [stack]
    volumes = zip(*(sorted(group, key=_get_order) for group in groups), strict=True)
    return [
        Stack(frames, (*stack.labels, f"volume{rank}"), (*stack.flags, _UNTAGGED_VOLUMES_FLAG))
        for rank, frames in enumerate(volumes, 1)
    ]


def _get_order(frame: Frame) -> tuple[int, int]:
    return frame.image_number or 0, frame.index
