"""What the reports on a directory of nuclei or volume results share. They may be shared, so they name no directory."""

import io
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from dotseg.core.colours import Colour
from dotseg.launch.report.page import Assessment, ReportPage, build_tables, encode_data_uri, format_count
from dotseg.launch.report.wording import format_settings, join_words
from dotseg.launch.runs.results import ResultRecord

MAX_GALLERY_ITEMS = 12
FLAGGED_HEADING = "Look at these first"
_EDITABLE_FILES = {"image": "its NAME.geojson in QuPath", "scan": "its NAME.seg.nrrd in 3D Slicer"}


def create_results_page(title: str) -> ReportPage:
    """Create an empty page with today's date."""
    return ReportPage(title, f"Written on {time.strftime('%Y-%m-%d')}. It holds images and file names from your data.")


def add_input_status(
    page: ReportPage,
    command_group: str,
    noun: str,
    records: Sequence[ResultRecord],
    flags: Mapping[str, str],
    excluded_names: Sequence[str],
) -> Assessment:
    """List the failed, flagged and excluded inputs with the steps that they need, and return the verdict on them.

    Args:
        command_group: `nuclei` or `volume`.
        noun: `image` or `scan`.
        flags: The reason to review each flagged input, by label, the worst first.
    """
    failed = [{noun: record.label, "why": record.error} for record in records if record.error]
    result_count = len(records) - len(failed)
    corrected_count = sum(record.is_corrected and not record.error for record in records)
    page.tables += build_tables("Failed", failed)
    page.tables += build_tables("Flagged", [{noun: label, "why": reason} for label, reason in flags.items()])
    page.tables += build_tables("Excluded", [{noun: name} for name in excluded_names])

    measure_command = f"dotseg {command_group} measure RESULTS"
    sentences = [f"Results of {format_count(result_count, noun)}."]
    if failed:
        sentences.append(f"{format_count(len(failed), noun)} failed, and no figure includes them.")
        page.next_steps.append(f"Repair each failed {noun} and repeat the command, which redoes only those.")
    if flags:
        sentences.append(f"Flagged for review: {len(flags):,}.")
        page.next_steps.append(
            f"Look at each flagged {noun} below. "
            f"Correct {_EDITABLE_FILES[noun]} and run `{measure_command}`, or leave it out with "
            f"`{measure_command} --exclude NAME`, which `--include NAME` undoes."
        )
    elif not failed:
        sentences.append("None is flagged.")
    if corrected_count:
        sentences.append(f"Measured from your corrections: {corrected_count:,}.")
    if excluded_names:
        sentences.append(f"{format_count(len(excluded_names), noun)} left out with --exclude, and in no table.")
    reason = " ".join(sentences)
    if not result_count:
        return Assessment("no", "There is no result", reason)
    if failed or flags:
        return Assessment("unsure", f"Review {format_count(len(failed) + len(flags), noun)} first", reason)
    return Assessment("yes", "The results are ready to use", reason)


def describe_provenance(noun: str, records: Sequence[ResultRecord], excluded_names: Sequence[str]) -> list[str]:
    """Return a methods paragraph's sentences on corrections and exclusions, and on each set of model and options."""
    results = [record for record in records if not record.error]
    sentences = []
    if corrected_count := sum(record.is_corrected for record in results):
        sentences.append(f"Results were corrected by hand in {format_count(corrected_count, noun)}.")
    if failed_count := len(records) - len(results):
        sentences.append(f"{format_count(failed_count, noun)} could not be analysed.")
    if excluded_names:
        sentences.append(f"Excluded after review: {join_words(excluded_names)}.")
    counts: dict[tuple[tuple[str, object], ...], int] = defaultdict(int)
    for record in results:
        settings: dict[str, object] = {"dotseg": record.version or None, "model": record.model}
        settings |= {"fingerprint": record.model_fingerprint or "and options not recorded"}
        settings |= record.options | {"min_score": record.details.get("min_score")}
        counts[tuple(settings.items())] += 1
    for items, count in counts.items():
        sentences.append(format_settings(f"Settings of {format_count(count, noun)}", dict(items)))
    return sentences


def read_thumbnail(path: Path, max_side_px: int) -> np.ndarray | None:
    """Read an image as (h, w, 3) uint8, reduced to fit. None if the user has deleted or replaced it."""
    try:
        with Image.open(path) as image:
            image.thumbnail((max_side_px, max_side_px))
            return np.array(image.convert("RGB"))
    except OSError:
        return None


def encode_jpeg_uri(pixels: np.ndarray) -> str:
    """Return (h, w, 3) uint8 pixels as a data URI. Chroma is not subsampled, since outlines are one pixel wide."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "jpeg", quality=85, subsampling=0)
    return encode_data_uri(buffer.getvalue(), "jpeg")


def read_panels(paths: Mapping[str, Path], max_side_px: int) -> dict[str, str]:
    """Return the readable images at `paths` as data URIs, by caption."""
    thumbnails = {caption: read_thumbnail(path, max_side_px) for caption, path in paths.items()}
    return {caption: encode_jpeg_uri(pixels) for caption, pixels in thumbnails.items() if pixels is not None}


def merge_colour_keys(keys: Iterable[Mapping[str, Colour]]) -> dict[str, Colour]:
    """Return the key of all overlays, without a class whose colour differs between them."""
    colours = defaultdict(set)
    for key in keys:
        for name, colour in key.items():
            colours[name].add(colour)
    return {name: candidates.pop() for name, candidates in colours.items() if len(candidates) == 1}


def group_by_model(records: Iterable[ResultRecord]) -> dict[str, list[ResultRecord]]:
    """Group by model fingerprint, under the prefix of a sentence about the group, which is empty for a single model."""
    groups = defaultdict(list)
    for record in records:
        groups[record.model_fingerprint].append(record)
    return {f"Model {group[0].model}: " if len(groups) > 1 else "": group for group in groups.values()}


def format_label(record: ResultRecord, is_flagged: bool) -> str:
    """Return an input's label for a table, with its status."""
    return record.label + " (corrected)" * record.is_corrected + " (flagged)" * is_flagged
