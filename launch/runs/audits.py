"""An audit's estimates for any group of images or regions, and audit.csv."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dotseg.launch.runs.audit_files import AuditSettings, ImageSample, remove_derived_file, write_derived_file
from dotseg.launch.runs.audit_sample import AuditSample
from dotseg.launch.runs.results import ResultRecord, format_row, write_rows
from dotseg.postprocess.nuclei.audit.intervals import (
    Estimates,
    estimate_counts,
    estimate_shares,
    extrapolate_tile_count,
)
from dotseg.postprocess.nuclei.counts import WHOLE_TISSUE

AUDIT_FILE = "audit.csv"
ALL_CLASSES = "all"
AUDIT_COLUMNS = (
    *("image", "region", "class", "count", "count_low", "count_high"),
    *("area_mm2", "per_mm2", "per_mm2_low", "per_mm2_high", "percent", "percent_low", "percent_high"),
    *("tiles", "status", "model"),
)
Part = tuple[str, str | None]  # an image's name, and a region's name or None for the whole image


class Estimate(NamedTuple):
    """A value with its 95% confidence limits. None stands for one that the sample cannot support."""

    value: float | None
    low: float | None
    high: float | None


class Audit:
    """The estimates from the first `tile_count` tiles of a sample. Later answers do not change them."""

    def __init__(self, sample: AuditSample, tile_count: int) -> None:
        self.sample = sample
        self.tile_count = tile_count
        self.classes = sample.settings.classes
        self._fit = sample.fit_tiles(tile_count)
        self.nucleus_count = int(self._fit.counts.sum())
        self._domains_by_part: dict[Part, list[int]] = defaultdict(list)
        for domain_index, (image_index, region_names) in enumerate(sample.domains):
            for region_name in (None, *region_names):
                self._domains_by_part[sample.images[image_index].record.name, region_name].append(domain_index)

    def estimate_count(self, parts: Iterable[Part], classes: Collection[str]) -> Estimate | None:
        """Estimate the nuclei of `classes` in `parts` together. None if the audit does not cover one of them."""
        domain_mask = self._select_domains(parts)
        if domain_mask is None or not set(classes) <= set(self.classes):
            return None
        return _split_estimates(estimate_counts(self._fit, domain_mask, self._select_classes(classes)[None]))[0]

    def estimate_share(
        self, parts: Iterable[Part], numerator_classes: Collection[str], denominator_classes: Collection[str]
    ) -> Estimate | None:
        """Estimate a percentage as `estimate_count` does. The denominator includes the numerator's classes."""
        domain_mask = self._select_domains(parts)
        if domain_mask is None or not {*numerator_classes, *denominator_classes} <= set(self.classes):
            return None
        numerator = self._select_classes(numerator_classes)
        denominator = numerator | self._select_classes(denominator_classes)
        return _split_estimates(estimate_shares(self._fit, domain_mask, numerator[None], denominator), 100)[0]

    def count_tiles(self, parts: Iterable[Part]) -> int:
        """Count the audited tiles in `parts`."""
        domain_mask = self._select_domains(parts)
        return 0 if domain_mask is None else int(domain_mask[self._fit.domain_indices].sum())

    def _select_domains(self, parts: Iterable[Part]) -> np.ndarray | None:
        domain_mask = np.zeros(len(self.sample.domains), bool)
        for part in parts:
            if part not in self._domains_by_part:
                return None
            domain_mask[self._domains_by_part[part]] = True
        return domain_mask

    def _select_classes(self, classes: Collection[str]) -> np.ndarray:
        return np.array([name in classes for name in self.classes])

    def compute_rows(self) -> list[dict[str, Any]]:
        """Return the rows of audit.csv, with None for an empty cell."""
        image_rows = [row for image in self.sample.images for row in self.compute_image_rows(image)]
        return self.compute_total_rows() + image_rows

    def compute_total_rows(self) -> list[dict[str, Any]]:
        """Return the rows of audit.csv for all images together."""
        images = self.sample.images
        areas_mm2 = [image.description.areas_mm2.get("") for image in images]
        area_mm2 = None if None in areas_mm2 else sum(filter(None, areas_mm2))
        models = "; ".join(dict.fromkeys(image.record.model for image in images))
        domain_mask = np.ones(len(self.sample.domains), bool)
        return self._compute_rows(domain_mask, area_mm2, {"image": "", "region": "", "model": models})

    def compute_image_rows(self, image: ImageSample) -> list[dict[str, Any]]:
        """Return an image's rows of audit.csv: of all that was analysed, and then of each drawn region."""
        region_names = dict.fromkeys(name for names in image.description.zone_regions for name in names)
        rows = []
        for region_name in [None] if list(region_names) == [WHOLE_TISSUE] else [None, *region_names]:
            domain_mask = self._select_domains([(image.record.name, region_name)])
            if domain_mask is not None:
                cells = {"image": image.record.label, "region": region_name or "", "model": image.record.model}
                rows += self._compute_rows(domain_mask, image.description.areas_mm2.get(region_name or ""), cells)
        return rows

    def _compute_rows(
        self, domain_mask: np.ndarray, area_mm2: float | None, cells: dict[str, str]
    ) -> list[dict[str, Any]]:
        settings = self.sample.settings
        all_classes = np.ones(len(self.classes), bool)
        class_sets = np.vstack([np.diag(all_classes), all_classes])
        counts = _split_estimates(estimate_counts(self._fit, domain_mask, class_sets))
        shares = _split_estimates(estimate_shares(self._fit, domain_mask, class_sets[:-1], all_classes), 100)
        missing = Estimate(None, None, None)
        class_estimates = [(self.classes[0], counts[0], missing)]
        if len(self.classes) > 1:
            class_estimates = list(zip([*self.classes, settings.total_class], counts, [*shares, missing], strict=True))

        rows = []
        for name, count, share in class_estimates:
            row: dict[str, Any] = dict.fromkeys(AUDIT_COLUMNS) | cells | {"class": name, "area_mm2": area_mm2}
            row["tiles"] = int(domain_mask[self._fit.domain_indices].sum())
            row["status"] = "simulated" if settings.is_simulated else "audited"
            for suffix, nucleus_count, percent in zip(("", "_low", "_high"), count, share, strict=True):
                row[f"percent{suffix}"] = percent
                if nucleus_count is not None:
                    row[f"count{suffix}"] = round(nucleus_count)
                    row[f"per_mm2{suffix}"] = nucleus_count / area_mm2 if area_mm2 else None
            rows.append(row)
        return rows

    def estimate_required_tiles(self, row: dict[str, Any], precision_percent: float) -> int | None:
        """Estimate the sample size at which the count of a total row is known to ± `precision_percent`.

        Returns:
            None while the row has no interval, or no nucleus.
        """
        if row["count_low"] is None or not row["count"]:
            return None
        relative_margin = (row["count_high"] - row["count_low"]) / 2 / row["count"]
        max_count = len(self.sample.order)
        return extrapolate_tile_count(relative_margin, precision_percent / 100, self.tile_count, max_count)

    def describe_method(self) -> str:
        """Return a paragraph for a paper's methods."""
        settings = self.sample.settings
        corrector = "from reference clicks (a simulation)" if settings.is_simulated else "by an annotator"
        sentences = [
            f"Counts were audited on {self.tile_count} of {len(self.sample.order):,} tiles of the analysed tissue "
            f"({settings.planned_tile_count} planned), drawn at random without replacement and with known "
            f"probabilities (priority sampling, seed {settings.seed}).",
            f"The model's nuclei in them were corrected {corrector}, to {self.nucleus_count:,} nuclei.",
            "Totals were estimated with a design-unbiased, leave-one-out regression estimator, and shares as their "
            "ratios, with 95% score intervals for the sampling error.",
        ]
        if settings.previous_seeds:
            seeds = ", ".join(map(str, settings.previous_seeds))
            sentences.append(f"Samples had been drawn before with the seeds {seeds}, and were discarded.")
        return " ".join(sentences)


def _split_estimates(estimates: Estimates, factor: float = 1) -> list[Estimate]:
    rows = (factor * np.transpose(estimates)).tolist()
    return [Estimate(*(None if math.isnan(value) else value for value in row)) for row in rows]


def compute_audit(sample: AuditSample) -> Audit | None:
    """Return the estimates from the answers so far, or None if the first tile is unfinished."""
    tile_count = sample.count_leading_finished_tiles()
    return Audit(sample, tile_count) if tile_count else None


def read_audit(results_directory: Path, records: Sequence[ResultRecord]) -> Audit | None:
    """Read the audit of those of `records` whose present prediction it has sampled. None if it has no estimate."""
    settings = AuditSettings.read(results_directory)
    if settings is None:
        return None
    paths = [(settings.get_sample_path(results_directory, record), record) for record in records if not record.error]
    images = [ImageSample.read(path, record) for path, record in paths if path.exists()]
    return compute_audit(AuditSample(results_directory, settings, images)) if images else None


def update_audit_table(results_directory: Path, audit: Audit | None) -> None:
    """Write audit.csv. Without an audit, an annotator's out-of-date table is set aside."""
    if audit is None:
        remove_derived_file(results_directory, AUDIT_FILE, owner="")
        return
    owner = "" if audit.sample.settings.is_simulated else "annotator"
    with write_derived_file(results_directory, AUDIT_FILE, owner) as path:
        write_rows(path, AUDIT_COLUMNS, map(format_row, audit.compute_rows()))
