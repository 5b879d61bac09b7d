"""Streaming the nuclei of a large image's blocks into one set of non-overlapping nuclei.

Blocks are measured independently. Stitching is sequential, so it touches only the nuclei where two blocks overlap.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np

from dotseg.core.nuclei.instances import Instance, rasterise_instances, resolve_overlaps, stack_boxes_xyxy
from dotseg.core.nuclei.table import Table, select_rows
from dotseg.postprocess.nuclei.tiling import Window

# Measures nuclei, given those around them, as a table with the columns of `Block.table`.
MeasureFunction = Callable[[list[Instance], Sequence[Instance]], Table]


class Block(NamedTuple):
    """The calibrated detections of one block of an image, in image coordinates.

    Attributes:
        window: The detector's input.
        core: The part of `window` that no other block's core covers.
        candidates: All detections centred in the core, which may overlap.
        nuclei: The non-overlapping detections in or near the core that reach the score threshold, best first.
        rejected: The others that remain once overlaps are removed.
        table: The measurements of `nuclei`.
    """

    window: Window
    core: Window
    candidates: list[Instance]
    nuclei: list[Instance]
    rejected: list[Instance]
    table: Table


def stitch_blocks(blocks: Iterable[Block], measure_nuclei: MeasureFunction) -> Iterator[Block]:
    """Yield each block without the pixels of earlier blocks' nuclei. Of two that detect a nucleus, the first wins.

    Args:
        blocks: In row-major order.
        measure_nuclei: Is called for each nucleus that loses some of its pixels.
    """
    row_above: list[list[Instance]] = []  # each block's nuclei that reach into another block's window
    for _, row in groupby(blocks, lambda block: block.window[0].start):
        current_row: list[list[Instance]] = []
        for column, block in enumerate(row):
            adjacent_blocks = [*row_above[max(column - 1, 0) : column + 2], *current_row[-1:]]
            neighbours = [nucleus for border_nuclei in adjacent_blocks for nucleus in border_nuclei]
            stitched = _subtract_neighbours(block, neighbours, measure_nuclei) if neighbours else block
            current_row.append(list(compress(stitched.nuclei, _is_in_border(stitched.nuclei, block))))
            yield stitched
        row_above = current_row


def _subtract_neighbours(block: Block, neighbours: list[Instance], measure_nuclei: MeasureFunction) -> Block:
    """Remove the pixels of `neighbours` from the block's detections, and drop those that lose over half."""
    rows, columns = block.window
    shape_hw = rows.stop - rows.start, columns.stop - columns.start
    occupied = rasterise_instances(((1, nucleus) for nucleus in neighbours), columns.start, rows.start, shape_hw, bool)

    def find_remainders(detections: list[Instance]) -> list[Instance | None]:
        remainders: list[Instance | None] = list(detections)
        for index in np.flatnonzero(_is_in_border(detections, block)).tolist():
            kept = resolve_overlaps([detections[index]], shape_hw, occupied, (columns.start, rows.start))
            remainders[index] = kept[0] if kept else None
        return remainders

    remainders = find_remainders(block.nuclei)
    is_kept = np.array([remainder is not None for remainder in remainders], bool)
    nuclei = list(filter(None, remainders))
    table = select_rows(block.table, is_kept)
    for index, (nucleus, original) in enumerate(zip(nuclei, compress(block.nuclei, is_kept), strict=True)):
        if nucleus is not original:
            for name, values in measure_nuclei([nucleus], [*neighbours, *nuclei]).items():
                table[name][index] = values[0]
    return block._replace(nuclei=nuclei, rejected=list(filter(None, find_remainders(block.rejected))), table=table)


def _is_in_border(nuclei: Sequence[Instance], block: Block) -> np.ndarray:
    """Return the (N,) mask of the nuclei that reach into another block's window, whose margin equals this block's."""
    window_yx, core_yx = (np.array([(span.start, span.stop) for span in spans]) for spans in (block.window, block.core))
    start_xy, stop_xy = (2 * core_yx - window_yx)[::-1].T
    boxes_xyxy = stack_boxes_xyxy(nuclei)
    return np.asarray(((boxes_xyxy[:, :2] < start_xy) | (boxes_xyxy[:, 2:] > stop_xy)).any(1))
