"""The files that summarise a directory of nuclei results: two tables, the COCO file and the report."""

import logging
from collections.abc import Sequence
from pathlib import Path

from dotseg.core.file_names import COCO_FILE, REPORT_FILE
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.launch.commands.cohorts import PROVENANCE_COLUMNS, collect_rows
from dotseg.launch.report.nuclei_results import write_images_report
from dotseg.launch.report.review_order import rank_for_review
from dotseg.launch.runs.audits import Audit, read_audit, update_audit_table
from dotseg.launch.runs.results import (
    RANKING_FILE,
    SUMMARY_FILE,
    SUMMARY_RECORD_NAME,
    OutputDirectory,
    ResultRecord,
    Row,
    get_attachment_file,
    open_output_directory,
    write_rows,
)
from dotseg.postprocess.nuclei.counts import SUMMARY_COLUMNS
from dotseg.postprocess.nuclei.formats.coco import merge_coco_files

log = logging.getLogger("dotseg")
SUMMARY_FILES = (COCO_FILE, RANKING_FILE, SUMMARY_FILE, REPORT_FILE)
STUDY_DIRECTORY, STUDY_COMMAND = "study", "nuclei summarize"
_SUMMARY_COLUMNS = (*SUMMARY_COLUMNS, *PROVENANCE_COLUMNS)
_RANKING_COLUMNS = ("image", "nuclei", "expected_mistakes", "doubt", "flags")


def collect_summary_rows(records: Sequence[ResultRecord]) -> list[Row]:
    """Return the rows of summary.csv."""
    return collect_rows(records, SUMMARY_FILE, _SUMMARY_COLUMNS)


def write_summary_files(
    staging_directory: Path, output_directory: Path, records: Sequence[ResultRecord], excluded_names: Sequence[str]
) -> None:
    """Write `SUMMARY_FILES` into `staging_directory`, from the records of `output_directory`."""
    write_rows(staging_directory / SUMMARY_FILE, _SUMMARY_COLUMNS, collect_summary_rows(records))

    successful_records = [record for record in records if not record.error]
    reviews = rank_for_review(successful_records)
    ranking = [row | {"flags": review.flags} for review in reviews for row in review.record.rows.get(RANKING_FILE, ())]
    write_rows(staging_directory / RANKING_FILE, _RANKING_COLUMNS, ranking)

    classes = [name for record in successful_records for name in record.details["classes"]]
    coco_paths = [output_directory / get_attachment_file(record.name) for record in successful_records]
    merge_coco_files(staging_directory / COCO_FILE, filter(Path.exists, coco_paths), classes)
    audit = read_audit(output_directory, records)
    update_audit_table(output_directory, audit)
    write_images_report(staging_directory / REPORT_FILE, output_directory, records, reviews, excluded_names, audit)
    _set_aside_outdated_study(output_directory / STUDY_DIRECTORY, fingerprint_results(records, audit))


def fingerprint_results(records: Sequence[ResultRecord], audit: Audit | None) -> str:
    """Hash what a study's tables are derived from."""
    audit_state = audit and (audit.sample.settings.seed, audit.classes, audit.tile_count, audit.nucleus_count)
    return compute_fingerprint([(record.name, record.error, record.digests) for record in records], audit_state)


def _set_aside_outdated_study(directory: Path, fingerprint: str) -> None:
    summary_record = OutputDirectory(directory, STUDY_COMMAND).read_record(SUMMARY_RECORD_NAME)
    if summary_record and summary_record.details.get("results") not in (None, fingerprint):
        empty_record = ResultRecord(SUMMARY_RECORD_NAME, STUDY_COMMAND)
        with (
            open_output_directory(directory, STUDY_COMMAND) as study,
            study.open_transaction(empty_record, keep_previous=True),
        ):
            log.warning(
                "%s: is out of date, since the results have changed; repeat `dotseg %s`", directory, STUDY_COMMAND
            )
