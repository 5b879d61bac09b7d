"""The reports on an evaluation, from the scores that `nuclei evaluate` and `volume evaluate` print."""

from collections.abc import Mapping
from typing import Any

from dotseg import __version__
from dotseg.launch.report.artifacts import flatten_numeric_values
from dotseg.launch.report.cohort import create_results_page
from dotseg.launch.report.nuclei_findings import format_class_row
from dotseg.launch.report.nuclei_methods import AUDIT_STEP, assess_counts, convert_verdict
from dotseg.launch.report.organ_agreement import add_volume_agreement, assess_agreement, assess_organs
from dotseg.launch.report.page import Assessment, ReportPage, build_tables, format_count
from dotseg.launch.report.wording import format_settings
from dotseg.postprocess.nuclei.verdicts import read_count_errors

TITLE = "Evaluation"
_ALL_NUCLEI = "all nuclei"


def build_nuclei_evaluation(scores: Mapping[str, Any], settings: Mapping[str, object]) -> ReportPage:
    """Build the report on nuclei. Each image counts as a slide of its own.

    Args:
        settings: The command's options, by name.
    """
    page = _create_page(scores)
    instance_scores = scores.get("pseudo_instances", scores)
    per_image = instance_scores.get("per_image", {})
    has_clicks = "clicks" in instance_scores
    counts = {_ALL_NUCLEI: [_read_image_counts(row) for row in per_image.values()]} if per_image else {}
    counts |= instance_scores.get("per_class_counts", {})
    errors = read_count_errors({"counts": counts, "count_groups": range(len(per_image))}, {})
    page.class_verdicts = {name: convert_verdict(error.verdict) for name, error in errors.items()}
    if not has_clicks:
        page.class_verdicts = {
            name: verdict._replace(reason=verdict.reason.replace("clicks", "outlines"))
            for name, verdict in page.class_verdicts.items()
        }

    reference = "clicks" if has_clicks else "label images"
    comparison = f"{format_count(len(per_image), 'image')} with their {reference}"
    page.verdict = assess_counts(
        page.class_verdicts, Assessment("yes", "The counts agree with the truth", f"It compares {comparison}.")
    )
    if not per_image:
        page.verdict = Assessment("unsure", "Only entropy maps were scored", "They give no count to judge.")
        page.next_steps.append("Pass `--clicks` too, to score the outlines that the maps lead to.")
    elif instance_scores is not scores:
        page.next_steps.append("These are the training outlines. To judge the model, evaluate what `predict` writes.")
    elif page.verdict.level == "yes":
        page.next_steps.append("Use the model on images like these, provided that it was not trained on these.")
    else:
        page.next_steps += [AUDIT_STEP, "To improve the model, begin with the tiles that the results' report names."]
    page.tables += build_tables("Scores by class", [format_class_row(name, error) for name, error in errors.items()])
    page.tables += build_tables("Images, the most errors first", _format_image_rows(per_image, counts))

    if per_image:
        matching = "a click on it" if has_clicks else "a true outline with an intersection over union above 0.5"
        matching = "a click near its centroid" if settings.get("--within-px") is not None else matching
        page.methods.append(f"Nuclei were compared in {comparison}. Each matched at most one: {matching}.")
    page.methods += [f"{name.capitalize()}: {verdict.reason}" for name, verdict in page.class_verdicts.items()]
    page.methods.append(format_settings("Settings", {"dotseg": __version__, **settings}))
    return page


def _read_image_counts(row: Mapping[str, float]) -> tuple[int, int, int]:
    """Return the numbers of true, predicted and matched nuclei."""
    true_count = row["clicks"] if "clicks" in row else row["true"]
    return int(true_count), int(row["predicted"]), round(row["f1"] * (true_count + row["predicted"]) / 2)


def _format_image_rows(per_image: Mapping[str, Any], counts: Mapping[str, Any]) -> list[dict[str, str]]:
    rows = []
    for index, (image, scores) in enumerate(per_image.items()):
        image_counts = {name: class_counts[index] for name, class_counts in counts.items()}
        error_count = sum(true + predicted - 2 * matched for true, predicted, matched in image_counts.values())
        row = {
            "image": image,
            "detection F1": f"{scores['f1']:.2f}",
            "PQ": f"{scores['pq']:.2f}" if "pq" in scores else "",
        }
        row |= {
            f"{name}: predicted (true)": f"{predicted:,} ({true:,})"
            for name, (true, predicted, _) in image_counts.items()
        }
        rows.append((error_count, row))
    return [row for _, row in sorted(rows, key=lambda item: -item[0])]


def build_volume_evaluation(scores: Mapping[str, Any], settings: Mapping[str, object]) -> ReportPage:
    """Build the report on organs. See `build_nuclei_evaluation` for the parameters."""
    page = _create_page(scores)
    has_masks = "tolerance_mm" in scores
    comparison = f"{format_count(scores['scans'], 'scan')} with their {'true masks' if has_masks else 'labelled grids'}"
    page.class_verdicts = assess_agreement(scores)
    page.verdict = assess_organs(
        page.class_verdicts, Assessment("yes", "The volumes agree with the truth", f"It compares {comparison}.")
    )
    steps = {
        "yes": "Use the model on scans like these, provided that it was not trained on these.",
        "unsure": "Look at the scans with the largest differences, and evaluate on more scans if these are few.",
        "no": "Label grids on scans like those with the largest differences, and train again with `--from`.",
    }
    page.next_steps.append(steps[page.verdict.level])
    page.methods.append(
        f"Predicted masks were compared in {comparison}: by Dice{'' if has_masks else ' on the grid points'}, and by "
        "Bland and Altman's 95% limits of agreement and the intraclass correlation ICC(A,1) of the volumes."
    )
    page.methods += [f"{name}: {verdict.reason}" for name, verdict in page.class_verdicts.items()]
    page.methods.append(format_settings("Settings", {"dotseg": __version__, **settings}))
    return page


def add_volume_tables(page: ReportPage, scores: Mapping[str, Any]) -> None:
    """Add the tables and the plot of agreement, which take a second to draw, to a report on organs."""
    add_volume_agreement(page, scores, "the masks" if "tolerance_mm" in scores else "Cavalieri")


def _create_page(scores: Mapping[str, Any]) -> ReportPage:
    page = create_results_page(TITLE)
    page.details["Scores"] = flatten_numeric_values(scores)
    return page
