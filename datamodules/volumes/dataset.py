"""The training set of scans. It is validated in full before training, so that bad input fails early."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import scipy

from dotseg.core.errors import DotsegError
from dotseg.core.files import PathLike, to_optional_path
from dotseg.core.progress import iterate_with_progress
from dotseg.core.volumes.modality import infer_modality
from dotseg.core.volumes.organs import OrganNames, merge_organ_names, parse_organ_names
from dotseg.core.volumes.plan import ScanStatistics
from dotseg.datamodules.groups import assign_groups
from dotseg.datamodules.pseudonyms import PatientIdentifiers
from dotseg.datamodules.volumes.cases import (
    FIRST_CLASS,
    MAX_CLASSES,
    Case,
    build_grid_target,
    encode_target,
    find_cases,
)
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.datamodules.volumes.dicom import DicomSeries
from dotseg.datamodules.volumes.label_volumes import check_foreground_values, match_class_names
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sources import get_former_name, get_identifiers, list_source_files

log = logging.getLogger("dotseg")
Modality = Literal["auto", "ct", "mri"]
_MAX_HELD_OUT_CASES = 30
_MAX_ORGAN_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class ScanSet:
    """Validated training cases, with the statistics that planning needs.

    Attributes:
        volumes_ml_by_case: The annotated volume of each class that occurs in a case, by class number.
        groups: One key per case. A group is never divided between the training and validation sets. A key may
            identify a patient, and must not be shown.
        classes: All class numbers, sorted.
        names: The names of the classes that have one.
        sequence_count: The number of sequences in each scan.
        from_masks: Whether the annotations are label volumes. Training from grids never opens a mask.
        merge_labels: Whether all classes are read as class 1.
        model_assisted_cases: Cases that cannot validate a model: their labels began as suggestions, or are clicks only.
        mask_class_names: The class numbers of all names in the label volumes, including classes without a voxel.
    """

    cases: Sequence[Case]
    statistics: dict[Case, ScanStatistics]
    volumes_ml_by_case: dict[Case, dict[int, float]]
    groups: Sequence[str]
    classes: tuple[int, ...]
    names: OrganNames
    sequence_count: int
    is_ct: bool
    from_masks: bool
    merge_labels: bool
    model_assisted_cases: Collection[Case] = ()
    mask_class_names: OrganNames | None = None

    def read_target(self, case: Case) -> np.ndarray:
        """Return the (X, Y, Z) uint8 target codes of `case`, in RAS order."""
        if self.from_masks:
            return encode_target(case.read_labels(self.merge_labels, self.mask_class_names), self.classes)
        return build_grid_target(case.read_grid(), self.classes, self.merge_labels)

    def list_volumes_ml(self, class_number: int) -> list[float]:
        """Return the annotated volume of a class in each case in which it occurs."""
        return [volumes[class_number] for volumes in self.volumes_ml_by_case.values() if class_number in volumes]

    def split_cases(
        self, validation_fraction: float, seed: int, pretraining_cases: Collection[Case] = ()
    ) -> tuple[list[Case], list[Case]]:
        """Return the training cases and at most about 30 validation cases.

        The validation groups are consecutive in name order, since one person's scans tend to have similar names.

        Args:
            pretraining_cases: Cases that a pretrained model was trained on. Their groups are never held out.
        """
        eligible_groups = self.get_eligible_validation_groups(pretraining_cases)
        group_count = len(set(self.groups))
        case_count = min(int(validation_fraction * len(self.cases) + 0.5), _MAX_HELD_OUT_CASES)
        count = min(math.ceil(case_count * group_count / len(self.cases)), group_count - 1, len(eligible_groups))
        start = int(np.random.default_rng(seed).integers(len(eligible_groups) - count + 1))
        candidate_groups = eligible_groups[start : start + count]
        remaining_cases = self.get_training_cases(self._get_group_cases(candidate_groups))
        trained_classes = set().union(*(self.volumes_ml_by_case[case] for case in remaining_cases))
        # The only scans of a class must stay in the training set.
        validation_groups = [
            group
            for group in candidate_groups
            if all(self.volumes_ml_by_case[case].keys() <= trained_classes for case in self._get_group_cases([group]))
        ]
        validation_cases = self._get_group_cases(validation_groups)
        return self.get_training_cases(validation_cases), validation_cases

    def make_folds(self, fold_count: int, pretraining_cases: Collection[Case] = ()) -> list[list[Case]]:
        """Return the validation cases of each cross-validation fold, as whole and consecutive groups."""
        groups = self.get_eligible_validation_groups(pretraining_cases)
        if len(groups) < fold_count:
            condition = " that the pretrained model was not trained on" if pretraining_cases else ""
            condition += " with unaided labels" if self.model_assisted_cases else ""
            raise DotsegError(f"--folds {fold_count} needs as many patients{condition}, and there are {len(groups)}")
        return [self._get_group_cases(fold.tolist()) for fold in np.array_split(np.array(groups, object), fold_count)]

    def get_training_cases(self, held_out: Collection[Case]) -> list[Case]:
        """Return the cases that are not in `held_out`."""
        return [case for case in self.cases if case not in held_out]

    def get_eligible_validation_groups(self, pretraining_cases: Collection[Case]) -> list[str]:
        """Return the groups with neither a pretraining case nor a model-assisted one, in order."""
        excluded_cases = {*pretraining_cases, *self.model_assisted_cases}
        excluded_groups = {group for case, group in zip(self.cases, self.groups, strict=True) if case in excluded_cases}
        return [group for group in dict.fromkeys(self.groups) if group not in excluded_groups]

    def _get_group_cases(self, groups: Collection[str]) -> list[Case]:
        return [case for case, group in zip(self.cases, self.groups, strict=True) if group in groups]


def assign_case_groups(cases: Sequence[Case], table_path: Path | None) -> list[str]:
    """Return each case's group key: from the user's table, or else from its DICOM patient id or its name.

    Patient ids are ignored if an anonymiser has made them all equal. The table may use either the pseudonyms or the
    names that they replace.
    """
    former_names = [get_former_name(case.scan) or case.name for case in cases]
    if table_path is not None:
        with suppress(DotsegError):  # its message would show the former names
            return assign_groups(former_names, table_path)
        return assign_groups([case.name for case in cases], table_path)
    name_groups = assign_groups(former_names, None)
    patient_groups = [
        case.scan.patient_digest if isinstance(case.scan, DicomSeries) else group
        for case, group in zip(cases, name_groups, strict=True)
    ]
    return patient_groups if len(set(patient_groups)) > 1 else name_groups


def open_scans(
    scans: PathLike,
    grids: PathLike | None = None,
    masks: PathLike | None = None,
    *,
    groups: PathLike | None = None,
    merge_labels: bool = False,
    modality: Modality = "auto",
    classes: str | None = None,
) -> ScanSet:
    """Find, pair and validate scans and their annotations, as `dotseg volume train` does.

    Every scan is decoded once. A scan without an annotation is left out with a warning.

    Args:
        scans: A scan file, or a directory of NIfTI, NRRD, MetaImage or DICOM scans, searched at any depth.
        grids: A directory of `<scan>.grid.json` files. Give either this or `masks`.
        masks: A directory of label volumes that are named after their scans: files, 3D Slicer segmentations, or
            directories with one binary mask per organ. Classes are matched by name where the files have names.
        groups: A table with the columns `name` and `group`. A group is held out whole or not at all. By default,
            scans are grouped by DICOM patient id or BIDS subject.
        merge_labels: Whether all classes become class 1.
        modality: "ct" for one window in Hounsfield units, "mri" to standardise each scan, or "auto" to infer it.
        classes: Class names, as "liver,spleen" (numbered from 1) or "6=liver,1=spleen".

    Returns:
        The set that `VolumeDataModule` takes in place of paths.

    Raises:
        DotsegError: If a file is unreadable or misaligned, or the scans differ in modality, sequence count or class
            names.
    """
    cases = find_cases(Path(scans), to_optional_path(grids), to_optional_path(masks))
    return build_scan_set(cases, masks is not None, merge_labels, modality, to_optional_path(groups), classes)


def check_paper_network_modality(scans: ScanSet) -> None:
    """Raise a `DotsegError` unless the scans are CT, which the paper's fixed window requires."""
    if not scans.is_ct:
        raise DotsegError(
            f"{scans.cases[0].scan}: the paper's network needs CT in Hounsfield units; use the default one"
        )


def build_scan_set(
    cases: Sequence[Case],
    from_masks: bool,
    merge_labels: bool = False,
    modality: Modality = "auto",
    groups: Path | None = None,
    class_names_option: str | None = None,
) -> ScanSet:
    """Read and validate every case. See `open_scans` for the options; `class_names_option` is its `classes`."""
    option_names = parse_organ_names(class_names_option) if class_names_option else {}
    case_groups = assign_case_groups(cases, groups)
    mask_class_names = _match_mask_class_names(cases, option_names) if from_masks and not merge_labels else {}
    names_by_source: dict[object, OrganNames] = {"--classes": option_names, "the masks": mask_class_names}
    statistics = {}
    volumes_ml_by_case = {}
    modalities = {}
    scans_by_sequence_count = {}
    model_assisted_cases = []
    annotation_kind = "masks" if from_masks else "grids"
    for case in iterate_with_progress(cases, f"Checking {len(cases)} scans and their {annotation_kind}"):
        scan = open_scan(case.scan)
        for flag in scan.flags:
            log.warning("%s: %s", case.scan, flag)
        cropped_scan = case.read_cropped_scan()
        if from_masks:
            summary = _summarise_mask(case, merge_labels, mask_class_names)
        else:
            summary = _summarise_grid(case, merge_labels)
        modalities[case] = infer_modality(cropped_scan.intensities, scan.header_modality)
        statistics[case] = _compute_statistics(cropped_scan, summary, is_ct=modalities[case] != "mri")
        volumes_ml_by_case[case] = summary.volumes_ml
        names_by_source[case.annotation_label] = {} if merge_labels else summary.names
        scans_by_sequence_count[len(cropped_scan.sequences)] = case.scan
        if summary.is_model_assisted:
            model_assisted_cases.append(case)

    classes = tuple(sorted(set().union(*volumes_ml_by_case.values())))
    if not 0 < len(classes) <= MAX_CLASSES:
        raise DotsegError(
            f"{cases[0].annotation_label} and the others mark {len(classes)} classes; 1 to {MAX_CLASSES} are needed"
        )
    (sequence_count, source), *others = scans_by_sequence_count.items()
    if others:
        other_count, other_source = others[0]
        raise DotsegError(
            f"{source} has {sequence_count} sequences and {other_source} has {other_count}; all need the same"
        )
    names = merge_organ_names(names_by_source)
    check_foreground_values({case.annotation_label: volumes_ml_by_case[case] for case in cases}, names)
    return ScanSet(
        cases=cases,
        statistics=statistics,
        volumes_ml_by_case=volumes_ml_by_case,
        groups=case_groups,
        classes=classes,
        names={label: name for label, name in names.items() if label in classes},
        sequence_count=sequence_count,
        is_ct=_is_ct(modalities) if modality == "auto" else modality == "ct",
        from_masks=from_masks,
        merge_labels=merge_labels,
        model_assisted_cases=model_assisted_cases,
        mask_class_names=mask_class_names,
    )


def _match_mask_class_names(cases: Sequence[Case], option_names: OrganNames) -> OrganNames:
    identifiers = PatientIdentifiers.merge(get_identifiers(case.scan) for case in cases)
    with identifiers.redact_errors(path for case in cases for path in list_source_files(case.annotation)):
        return match_class_names([case.annotation for case in cases], option_names)


class _AnnotationSummary(NamedTuple):
    volumes_ml: dict[int, float]  # of each class that occurs
    foreground_mask: np.ndarray  # (X, Y, Z), where any class is annotated
    names: OrganNames
    is_model_assisted: bool = False


def _summarise_mask(case: Case, merge_labels: bool, class_names: OrganNames) -> _AnnotationSummary:
    labels = case.read_labels(merge_labels, class_names)
    foreground_mask = labels > 0
    classes, voxel_counts = np.unique(labels[foreground_mask], return_counts=True)
    volumes_ml = voxel_counts * open_scan(case.annotation).geometry.voxel_ml
    return _AnnotationSummary(dict(zip(classes.tolist(), volumes_ml, strict=True)), foreground_mask, names={})


def _summarise_grid(case: Case, merge_labels: bool) -> _AnnotationSummary:
    grid = case.read_grid()
    hit_counts = {1: grid.hit_count} if merge_labels else {label: grid.count_points(label) for label in grid.classes}
    volumes_ml = {label: count * grid.point_ml for label, count in hit_counts.items() if count}
    foreground_mask = build_grid_target(grid, [1], merge_labels=True) >= FIRST_CLASS
    return _AnnotationSummary(volumes_ml, foreground_mask, grid.names, grid.suggested or not grid.labelled_point_count)


def _compute_statistics(cropped_scan: CroppedScan, summary: _AnnotationSummary, is_ct: bool) -> ScanStatistics:
    organ_intensities = cropped_scan.intensities[summary.foreground_mask[cropped_scan.box]]
    boxes = scipy.ndimage.find_objects(summary.foreground_mask.view(np.uint8))
    box_voxel_count = summary.foreground_mask[boxes[0]].size if boxes else 0
    return ScanStatistics(
        ras_geometry=cropped_scan.geometry,
        is_ct=is_ct,
        organ_intensities=organ_intensities[:: 1 + len(organ_intensities) // _MAX_ORGAN_SAMPLE_SIZE].copy(),
        hit_count=len(organ_intensities),
        largest_organ_ml=max(summary.volumes_ml.values(), default=0),
        box_ml=box_voxel_count * cropped_scan.geometry.voxel_ml,
    )


def _is_ct(modalities: Mapping[Case, str | None]) -> bool:
    """Return whether a set is CT. Ambiguous scans follow the others, and count as CT if there are no others."""
    examples = {modality: case.scan for case, modality in modalities.items()}
    if "ct" in examples and "mri" in examples:
        raise DotsegError(
            f"{examples['ct']} looks like CT and {examples['mri']} does not; set `modality` if they are of one kind"
        )
    return "mri" not in examples
