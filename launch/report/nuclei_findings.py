"""The verdict, findings and methods of a nuclei run's report, from its validation set.

A confusion matrix here has shape (C + 1, C + 1), by clicked and predicted class. Its last row counts false positives,
and its last column false negatives.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dotseg.core.colours import assign_class_colours
from dotseg.launch.report.nuclei_methods import assess_counts, convert_verdict
from dotseg.launch.report.page import Assessment, ReportPage, ResultTable, build_tables, format_count
from dotseg.launch.report.wording import format_sentence, join_words
from dotseg.postprocess.nuclei.verdicts import NOT_VALIDATED, CountError, read_count_errors

_EXAMPLE_COUNT = 100
_MAX_WARNING_COUNT = 10
_PREDICT_COMMAND = "`dotseg nuclei predict RUN IMAGES --out RESULTS`"


def add_findings(page: ReportPage, results: Mapping[str, Any]) -> None:
    """Add all but the figures and the settings, given the stages' results by name."""
    detector = results.get("classifier") or results.get("detector", {})
    instances = results.get("instances", {})
    validation = results.get("validation", {})
    classes = detector.get("classes") or instances.get("classes", [])
    page.colours = assign_class_colours(classes)
    warnings = [("", text) for text in _format_data_warnings(instances.get("warnings", []))]
    if instances:
        page.methods.append(_describe_training_data(instances, detector))
    if label_counts := detector.get("classifier", {}).get("label_counts"):
        labels = join_words(f"{count:,} {name}" for name, count in label_counts.items())
        page.methods.append(f"A linear classifier on frozen features was fitted to clicked nuclei: {labels}.")
    if not detector:
        page.verdict = Assessment("unsure", "This run has outlines, and no model yet", " ".join(page.methods))
        page.next_steps.append("Look at instances/overlays, and then train a detector on instances/coco.json.")
        page.findings += warnings
        return

    count_errors = read_count_errors(validation, detector)
    for name in classes:
        page.class_verdicts[name] = convert_verdict(
            count_errors[name].verdict if name in count_errors else NOT_VALIDATED
        )
    split = _describe_split(detector)
    page.verdict = assess_counts(page.class_verdicts, Assessment("yes", "The model is fit to count", split))
    page.next_steps += _recommend_next_steps(page.class_verdicts)
    comparison = _describe_comparison(detector)
    page.findings += [("", text) for text in [" ".join([*page.methods, *comparison])] if text] + warnings
    page.methods += [split, *comparison]
    page.methods += [f"Validation of {name}: {error.verdict.reason}." for name, error in count_errors.items()]
    page.tables += build_tables("Scores by class", [format_class_row(*item) for item in count_errors.items()])
    if "confusion" in validation:
        page.tables.append(_build_confusion_table(np.array(validation["confusion"]), classes))


def _format_inputs(tile_count: int, slide_count: int | None) -> str:
    """Tell tiles from the slides that they are cut from. Release 0.2 did not record the slides."""
    if slide_count is None:
        return "1 image or tile" if tile_count == 1 else f"{tile_count:,} images or tiles"
    if slide_count == tile_count:
        return format_count(tile_count, "image")
    return f"{format_count(tile_count, 'tile')} of {format_count(slide_count, 'slide')}"


def _describe_split(detector: Mapping[str, Any]) -> str:
    if not detector.get("held_out_images"):
        if slide_count := detector.get("classifier", {}).get("slides"):
            return (
                f"No image was held out, and the classes were cross-validated in {format_count(slide_count, 'slide')}."
            )
        return "No image could be held out."
    training = _format_inputs(detector["images"], detector.get("slides"))
    validation = _format_inputs(detector["held_out_images"], detector.get("held_out_slides"))
    text = f"It was trained on {training}, and validated on {validation} that it did not learn from."
    if shared_count := detector.get("shared_slides"):
        text += f" {format_count(shared_count, 'slide')} gave different tiles to both, so new slides may score lower."
    return text


def _describe_training_data(instances: Mapping[str, Any], detector: Mapping[str, Any]) -> str:
    if instances["clicks"]:
        annotations = format_count(instances["clicks"], "click") + ", one per nucleus"
    else:
        annotations = format_count(instances["instances"], "outline")
    warm_start = f", starting from {detector['started_from']}" if "started_from" in detector else ""
    return f"A model of nuclei was trained with dotseg from {annotations}{warm_start}."


def _describe_comparison(detector: Mapping[str, Any]) -> list[str]:
    if not (comparison := detector.get("comparison")):
        return []
    scores = comparison.get("validation") or comparison.get("training")
    sentences = [format_sentence(comparison["reason"])]
    if scores:
        clicks = format_count(scores["clicks"], "held-out click" if comparison.get("validation") else "training click")
        sentences.insert(
            0,
            f"Detection F1, ignoring classes, on {clicks} was {scores['starting_f1']:.3f} for the starting model "
            f"and {scores['fine_tuned_f1']:.3f} for the fine-tuned one.",
        )
    return sentences


def _format_data_warnings(warnings: Sequence[str]) -> list[str]:
    paragraphs = [f"Warning: {warning}" for warning in warnings[:_MAX_WARNING_COUNT]]
    if len(warnings) > _MAX_WARNING_COUNT:
        paragraphs.append(f"All {len(warnings):,} warnings are listed in instances/stage.json.")
    return paragraphs


def _build_confusion_table(confusion_matrix: np.ndarray, classes: Sequence[str]) -> ResultTable:
    header = ["clicked as", *(f"called {name}" for name in classes), "missed"]
    rows = [
        [name, *(f"{count:,}" for count in counts)]
        for name, counts in zip([*classes, "no click"], confusion_matrix, strict=True)
    ]
    rows[-1][-1] = ""  # true negatives are undefined
    return ResultTable("confusion", "Held-out clicks, and what the model called them", header, rows)


def format_class_row(name: str, error: CountError) -> dict[str, str]:
    """Format a class's scores as a row of a table."""
    click_count, prediction_count, matched_count = (
        int(part.sum()) for part in (error.clicked, error.predicted, error.matched)
    )
    interval = error.compute_interval(_EXAMPLE_COUNT)
    return {
        "class": name if error.is_held_out else f"{name} (cross-validated)",
        "true": f"{click_count:,}",
        "predicted": f"{prediction_count:,}",
        "recall": f"{matched_count / click_count:.2f}" if click_count else "",
        "precision": f"{matched_count / prediction_count:.2f}" if prediction_count else "",
        "F1": f"{error.f1:.2f}" if click_count + prediction_count else "",
        "count bias": "" if error.bias_percent is None else f"{error.bias_percent:+.0f}%",
        f"true count where it counts {_EXAMPLE_COUNT}": "{:,} to {:,}".format(*interval) if interval else "",
    }


def _recommend_next_steps(class_verdicts: Mapping[str, Assessment]) -> list[str]:
    weak_classes = [name for name, verdict in class_verdicts.items() if verdict.level != "yes"]
    if not weak_classes:
        return [f"Run {_PREDICT_COMMAND} on your study, and review the images that it flags."]
    return [
        f"Run {_PREDICT_COMMAND}, and then `dotseg nuclei audit RESULTS`. A few random tiles give counts of "
        f"{join_words(weak_classes).replace('`', '')} with 95% confidence intervals, however biased the model is.",
        "To improve the model itself, correct the tiles that the report on those results names: "
        "`dotseg nuclei annotate IMAGES CLICKS --from RUN --places RESULTS` opens them. Then train with `--from RUN`.",
    ]
