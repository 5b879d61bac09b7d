"""The verdicts and the methods paragraph that the reports on nuclei results and on a study share."""

from collections.abc import Iterable, Mapping, Sequence

from dotseg.launch.report.cohort import describe_provenance
from dotseg.launch.report.page import Assessment, Level, format_count
from dotseg.launch.report.wording import format_range, format_sentence, join_words
from dotseg.launch.runs.audits import Audit
from dotseg.launch.runs.results import SUMMARY_FILE, ResultRecord
from dotseg.postprocess.nuclei.counts import WHOLE_TISSUE
from dotseg.postprocess.nuclei.tissue_map import EXCLUSION_CAUSES
from dotseg.postprocess.nuclei.verdicts import FIT, NOT_FIT, NOT_VALIDATED, TOO_FEW, Verdict

CORRECTED = Verdict("corrected", "measured from your correction")
AUDIT_STEP = (
    "Run `dotseg nuclei audit RESULTS`. You correct a few random tiles, and get counts with 95% confidence intervals "
    "that hold however biased the model is."
)
_LEVELS: dict[str, Level] = {NOT_FIT: "no", TOO_FEW: "unsure", FIT: "yes", CORRECTED.label: "yes"}  # the worst first


def find_worst_verdict(records: Iterable[ResultRecord], class_name: str) -> Verdict | None:
    """Return the worst verdict on a class in the summary rows of `records`, or None if they lack the class."""
    verdicts = [
        Verdict(row["verdict"], row["verdict_reason"].partition("; `")[0]) if row.get("verdict") else NOT_VALIDATED
        for record in records
        for row in record.rows[SUMMARY_FILE]
        if row["class"] == class_name
    ]
    return min(verdicts, key=lambda verdict: list(_LEVELS).index(verdict.label), default=None)


def convert_verdict(verdict: Verdict) -> Assessment:
    """Return a class's verdict as a report shows it."""
    return Assessment(_LEVELS[verdict.label], verdict.label, format_sentence(verdict.reason))


def assess_counts(class_verdicts: Mapping[str, Assessment], otherwise: Assessment) -> Assessment:
    """Return the verdict on the worst classes, with the reason of `otherwise`, or that itself if all are fit."""
    if names := [name for name, verdict in class_verdicts.items() if verdict.level == "no"]:
        return Assessment(
            "no", f"Do not report the model's counts of {join_words(names)} as they are", otherwise.reason
        )
    if names := [name for name, verdict in class_verdicts.items() if verdict.level == "unsure"]:
        subject = "the counts" if len(names) == len(class_verdicts) else f"the counts of {join_words(names)}"
        return Assessment("unsure", f"It is not yet known how accurate {subject} are", otherwise.reason)
    return otherwise


def describe_counting(records: Sequence[ResultRecord], dab_threshold: float | None) -> list[str]:
    """Return the sentences on how the nuclei of successful `records` were found, counted and validated."""
    classes = list(dict.fromkeys(name for record in records for name in record.details["classes"]))
    models = join_words(dict.fromkeys(record.model for record in records))
    classification = f" and classified as {join_words(classes)}" if len(classes) > 1 else ""
    images = format_count(len(records), "image")
    sentences = [f"Nuclei in {images} were segmented{classification} with dotseg, using the model {models}."]
    if pixel_sizes := [size for record in records if (size := record.details.get("um_per_px"))]:
        subset = f" in the {len(pixel_sizes):,} where it was known" if len(pixel_sizes) < len(records) else ""
        sentences.append(f"The pixel size was {format_range(pixel_sizes, ' µm')}{subset}.")
    has_regions = any(record.rows[SUMMARY_FILE][0]["region"] != WHOLE_TISSUE for record in records)
    area = "drawn regions" if has_regions else "automatically detected tissue"
    sentences.append(f"Nuclei were counted by their centroids in {area}.")
    excluded_fractions = [record.details.get("excluded_fractions", {}) for record in records]
    if causes := dict.fromkeys(EXCLUSION_CAUSES[cause] for fractions in excluded_fractions for cause in fractions):
        percents = format_range([100 * sum(fractions.values()) for fractions in excluded_fractions], "%")
        sentences.append(f"Artefacts ({'; '.join(causes)}) were excluded from counts and areas: {percents} per image.")
    if dab_threshold:
        sentences.append(
            f"A nucleus was positive if its mean DAB optical density, by colour deconvolution with Ruifrok and "
            f"Johnston's vectors, was at least {dab_threshold:g}."
        )
    for name in classes:
        verdict = find_worst_verdict(records, name)
        if verdict and verdict not in (NOT_VALIDATED, CORRECTED):
            sentences.append(f"Validation of {name}: {verdict.reason}.")
    return sentences


def describe_results(records: Sequence[ResultRecord], excluded_names: Sequence[str], audit: Audit | None) -> list[str]:
    """Return the methods paragraph of a results directory. `records` include the failed inputs."""
    results = [record for record in records if not record.error]
    thresholds = {record.options.get("--dab-threshold") for record in results}
    counting = describe_counting(results, thresholds.pop() if len(thresholds) == 1 else None) if results else []
    return (
        counting + ([audit.describe_method()] if audit else []) + describe_provenance("image", records, excluded_names)
    )
