"""What `predict` and `measure` share for nuclei and volumes: bringing a results directory up to date.

Each input is either finished, to be predicted, or to be measured from the user's corrections. The summary files are
written from the records when the command ends, whether it succeeds, fails or is interrupted.
"""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from dotseg import __version__
from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.fingerprints import compute_file_digest, compute_fingerprint, fingerprint_files
from dotseg.datamodules.directories import RECORDS_DIRECTORY, V1_RECORDS_FILE
from dotseg.launch.commands.batches import (
    capture_input_error,
    collect_input_errors,
    raise_for_failures,
    remove_directory_names,
)
from dotseg.launch.runs.migrations import migrate_output_directory
from dotseg.launch.runs.results import (
    OVERWRITE_HINT,
    SUMMARY_RECORD_NAME,
    OutputDirectory,
    ResultRecord,
    Row,
    open_output_directory,
)

log = logging.getLogger("dotseg")
PROVENANCE_COLUMNS = ("status", "model")


@dataclass(frozen=True)
class CohortKind:
    """The files and functions that distinguish nuclei results from volume results.

    Attributes:
        command: The command that predicts, such as `nuclei predict`.
        file_patterns: Every file that one input may have, such as `{}.tif`.
        correction_patterns: Those that are measured when the user changes or adds them.
        resolve_source: Returns the image or scan of a record in a directory. It raises `DotsegError` if that is gone.
        list_source_files: Returns the files of an image or scan.
        measure_result: Commits a record's rows and derived files anew, given the image or scan and the newly changed
            correction files.
        write_summary_files: Takes the staging directory, the output directory, the included records and the names
            of the excluded inputs.
    """

    command: str
    summary_files: Sequence[str]
    file_patterns: Sequence[str]
    correction_patterns: Sequence[str]
    resolve_source: Callable[[Path, ResultRecord], Any]
    list_source_files: Callable[[Any], Sequence[Path]]
    measure_result: Callable[[OutputDirectory, ResultRecord, Any, Sequence[str]], None]
    write_summary_files: Callable[[Path, Path, Sequence[ResultRecord], Sequence[str]], None]


@dataclass(frozen=True)
class Selection:
    """The inputs to leave out of a directory's tables (`--exclude`), and those to take back (`--include`)."""

    exclude: Sequence[str] = ()
    include: Sequence[str] = ()


@dataclass(frozen=True)
class PredictionRequest:
    """One input of a `predict` command.

    Attributes:
        source: The image or scan.
        record: The provenance that its result will have, without files.
        paths: The input's files and any other file that is read for it, spelt as the command was given them.
        required_files: Optional output files that the command asks for.
    """

    source: Any
    record: ResultRecord
    paths: Sequence[Path]
    required_files: Sequence[str] = ()


Predictor = Callable[[OutputDirectory, PredictionRequest], None]
TaskMapper = Callable[[Callable[[PredictionRequest], str], list[PredictionRequest]], Iterable[str]]


def create_record_template(command: str, model_path: Path, model_fingerprint: str) -> ResultRecord:
    """Return the provenance that all inputs of one `predict` command share."""
    precision = os.environ.get("DOTSEG_PRECISION") or None
    return ResultRecord(
        name="",
        command=command,
        model=f"{Path(os.path.abspath(model_path)).name} ({model_fingerprint[:8]})",  # noqa: PTH100  (keeps links)
        model_fingerprint=model_fingerprint,
        options={"DOTSEG_PRECISION": precision},
    )


def fingerprint_input_files(paths: Iterable[Path]) -> str:
    """Return the fingerprint of an input, or an empty string if it is unreadable. It then fails when it is opened."""
    try:
        return fingerprint_files(paths)
    except DotsegError:
        return ""


def make_path_reference(path: Path, output_directory: Path) -> dict[str, str]:
    """Return the recorded location of an input file. It stays valid if the results move alone or with the file."""
    return {"absolute": str(path.absolute()), "relative": os.path.relpath(path, output_directory.resolve())}


def resolve_path_reference(reference: Mapping[str, str], output_directory: Path) -> Path:
    """Return the path that `make_path_reference` recorded, or raise `DotsegError` if nothing is there."""
    for path in (Path(reference["absolute"]), output_directory / reference["relative"]):
        if os.path.lexists(path):
            return path
    raise DotsegError(f"{reference['absolute']}: no longer exists; repeat the predict command with its new path")


def collect_rows(records: Iterable[ResultRecord], table_name: str, columns: Sequence[str]) -> list[Row]:
    """Return the records' rows of a table, with `PROVENANCE_COLUMNS`. A failed input has one row, with the cause."""
    table = []
    for record in records:
        rows = record.rows.get(table_name, [])
        status = "corrected" if record.is_corrected else "predicted"
        if record.error:
            rows = [{columns[0]: record.label, "flags": f"failed: {record.error}"}]
            status = "failed"
        table += [dict.fromkeys(columns, "") | row | {"status": status, "model": record.model} for row in rows]
    return table


@dataclass
class Cohort:
    """A locked results directory, with the records that it had when it was opened."""

    kind: CohortKind
    results: OutputDirectory
    records: dict[str, ResultRecord]
    excluded_names: set[str]
    included_records: list[ResultRecord] = field(default_factory=list)  # as the summary files list them

    def select_inputs(self, selection: Selection, requests: Iterable[PredictionRequest] = ()) -> None:
        """Apply `selection`, whose entries are input names with or without the suffix that the tables show."""
        records = [*self.records.values(), *(request.record for request in requests)]
        names = {record.label: record.name for record in records} | {record.name: record.name for record in records}
        names |= {name: name for name in self.excluded_names}
        for option, entries in (("--exclude", selection.exclude), ("--include", selection.include)):
            if unknown := [entry for entry in entries if entry not in names]:
                raise DotsegError(
                    f"{option} {format_truncated_list(unknown)}: {self.results.path} has no input of that name; "
                    "give it as the table's first column shows it"
                )
        self.excluded_names |= {names[entry] for entry in selection.exclude}
        self.excluded_names -= {names[entry] for entry in selection.include}

    def predict(
        self, requests: Sequence[PredictionRequest], predict_input: Predictor, map_tasks: TaskMapper, overwrite: bool
    ) -> None:
        """Predict the unfinished inputs, measure all corrections, and write the summary files.

        Args:
            predict_input: Commits the result of one request. It must be picklable.
            map_tasks: Applies a function to each request, in order, such as on several ranks.
            overwrite: Whether to replace corrected results, and those of another model, input or options.

        Raises:
            DotsegError: If there is a conflict and `overwrite` is False, or, at the end, if an input failed.
        """
        input_paths = [path for request in requests for path in request.paths]
        requests = [request for request in requests if request.record.name not in self.excluded_names]
        names = [request.record.name for request in requests]
        self.results.check_file_names(names, self.kind.file_patterns, input_paths, overwrite)
        changed_files = self._find_changed_files()
        pending = [request for request in requests if self._needs_prediction(request, changed_files, overwrite)]
        if not overwrite:
            self._check_provenance(pending)
        if len(pending) < len(requests):
            log.info("%d of %d inputs are finished already", len(requests) - len(pending), len(requests))

        pending_names = {request.record.name for request in pending}
        kept_requests = {
            request.record.name: request for request in requests if request.record.name not in pending_names
        }
        with self._write_summary_files_on_exit(changed_files, pending_names):
            failed_labels = self._measure_corrections(changed_files, kept_requests, pending_names)
            if pending:
                task = partial(_predict_or_record_failure, self.results, self.kind.file_patterns, predict_input)
                errors = list(map_tasks(task, pending))
                failed_labels += [request.record.label for request, error in zip(pending, errors, strict=True) if error]
        raise_for_failures(failed_labels, len({*failed_labels, *(request.record.label for request in requests)}))

    def measure(self) -> None:
        """Measure all corrections, and write the summary files."""
        changed_files = self._find_changed_files()
        with self._write_summary_files_on_exit(changed_files, ()):
            failed_labels = self._measure_corrections(changed_files, {}, ())
        raise_for_failures(failed_labels, len(self.records))

    def list_included_records(
        self, records: Mapping[str, ResultRecord], pending_names: Collection[str] = ()
    ) -> list[ResultRecord]:
        """Return `records` without the excluded inputs, and without failed inputs that the user has deleted."""
        return [
            record
            for name, record in records.items()
            if name not in self.excluded_names and (record.digests or name in pending_names or self._has_source(record))
        ]

    def has_unmeasured_correction(self, record: ResultRecord) -> bool:
        """Return whether a correction file has changed since the rows of a successful `record` were derived."""
        paths = {file: self.results.path / file for file in self._list_correction_files(record.name)}
        digests = record.digests
        return not record.error and any(
            path.is_file() and compute_file_digest(path) != digests.get(file) for file, path in paths.items()
        )

    def _find_changed_files(self) -> dict[str, list[str]]:
        return {
            name: self.results.find_changed_files(record, self._list_correction_files(name))
            for name, record in self.records.items()
            if record.digests and name not in self.excluded_names
        }

    def _list_correction_files(self, name: str) -> list[str]:
        return [pattern.format(name) for pattern in self.kind.correction_patterns]

    def _needs_prediction(
        self, request: PredictionRequest, changed_files: Mapping[str, list[str]], overwrite: bool
    ) -> bool:
        record = self.records.get(request.record.name)
        if record is None or not record.digests:
            return True
        if not _has_same_input(record, request.record) or _describe_conflict(record, request.record):
            return True
        if record.annotation_fingerprint != request.record.annotation_fingerprint:
            return True
        changed = changed_files[record.name]
        if overwrite and (changed or record.user_files):
            return True
        if changed or any((self.results.path / file).exists() for file in record.user_files):
            return False
        lacks_files = self.results.find_missing_files(record) or set(request.required_files) - record.files.keys()
        return bool(lacks_files) or not record.model_fingerprint

    def _check_provenance(self, pending: Sequence[PredictionRequest]) -> None:
        """Refuse to mix models or options in the directory, or to replace the result of a different input."""
        if not pending:
            return
        requested_records = {request.record.name: request.record for request in pending}
        shared_provenance = replace(pending[0].record, name=SUMMARY_RECORD_NAME)
        for name, record in self.records.items():
            conflict = _describe_conflict(record, requested_records.get(name, shared_provenance))
            if conflict and record.digests and name not in self.excluded_names:
                raise DotsegError(f"{self.results.path}: the result of {record.label} {conflict}; {OVERWRITE_HINT}")

    def _measure_corrections(
        self,
        changed_files: Mapping[str, list[str]],
        kept_requests: Mapping[str, PredictionRequest],
        skipped_names: Collection[str],
    ) -> list[str]:
        """Measure the results whose correction files have changed, and return the labels of those that failed."""
        corrections = {}
        for name, changed in changed_files.items():
            if name in skipped_names:
                continue
            record = previous_record = self.records[name]
            corrected = [file for file in self._list_correction_files(name) if file in changed]
            if ignored := [self.results.path / file for file in changed if file not in corrected]:
                log.warning("%s: has changed and is kept, but is not measured", format_truncated_list(ignored))
            if name in kept_requests:
                record = self.records[name] = _update_provenance(record, kept_requests[name].record)
            is_incomplete = record.model_fingerprint and self.results.find_missing_files(record)
            if corrected or record.error or (record.user_files and (is_incomplete or record != previous_record)):
                corrections[name] = corrected
            elif record != previous_record:
                self.results.save_record(record)
        if not corrections:
            return []

        def measure_input(name: str, _label: str) -> None:
            record = replace(self.records[name], error="")
            source = kept_requests[name].source if name in kept_requests else self._locate_source(record)
            paths[name] += self.kind.list_source_files(source)
            self.kind.measure_result(self.results, record, source, corrections[name])
            for file in corrections[name]:
                log.info("%s: your correction is measured", self.results.path / file)

        paths = {name: [self.results.path / name] for name in corrections}  # that an error message may mention
        labels = {name: self.records[name].label for name in corrections}
        errors = collect_input_errors(labels, f"Measuring {len(labels)} corrected results", measure_input)
        for name, message in errors.items():
            error = remove_directory_names(message, labels[name], labels[name], paths[name])
            self.results.save_record(replace(self.records[name], error=error))
        return [labels[name] for name in errors]

    def _locate_source(self, record: ResultRecord) -> Any:
        """Return the image or scan that `record` was predicted from, after checking that it has not changed."""
        with suppress(DotsegError):
            if record.model_fingerprint:
                source = self.kind.resolve_source(self.results.path, record)
                if fingerprint_files(self.kind.list_source_files(source)) == record.input_fingerprint:
                    return source
        raise DotsegError(
            f"{record.label}: its correction cannot be measured, because the input's file is missing or changed; "
            f"repeat `dotseg {record.command}` with that input"
        )

    def _has_source(self, record: ResultRecord) -> bool:
        """Return whether a failed input still exists. Deleting it also removes its row."""
        try:
            self.kind.resolve_source(self.results.path, record)
        except DotsegError:
            return False
        return True

    def _withhold_unmeasured_rows(self, record: ResultRecord) -> ResultRecord:
        """Withhold the rows of a result whose correction an interrupted command did not reach."""
        if not self.has_unmeasured_correction(record):
            return record
        return replace(record, error="the command was interrupted before it measured this correction; repeat it")

    @contextmanager
    def _write_summary_files_on_exit(
        self, changed_files: Mapping[str, list[str]], pending_names: Collection[str]
    ) -> Iterator[None]:
        details = {"excluded": sorted(self.excluded_names)}
        try:
            yield
        finally:
            with self.results.open_summary_transaction(details) as staging_directory:
                self.included_records = [
                    self._withhold_unmeasured_rows(record) if changed_files.get(record.name) else record
                    for record in self.list_included_records(self.results.read_records(), pending_names)
                ]
                self.kind.write_summary_files(
                    staging_directory, self.results.path, self.included_records, details["excluded"]
                )
        models = {record.model_fingerprint: record.model for record in self.included_records if not record.error}
        if len(models) > 1:
            log.warning(
                "%s: holds results of several models, which the column `model` tells apart: %s",
                self.results.path,
                ", ".join(models.values()),
            )


@contextmanager
def open_cohort(
    kind: CohortKind, output_directory: Path, former_names: Mapping[str, str] | None = None
) -> Iterator[Cohort]:
    """Lock a results directory, migrate it, and read its records.

    Args:
        former_names: The current name of each scan that an older release named differently, by that former name.
    """
    with open_output_directory(output_directory, kind.command, kind.summary_files) as results:
        migrate_output_directory(output_directory)
        for former_name, name in (former_names or {}).items():
            if results.read_record(former_name):
                results.rename_scan(former_name, name, kind.file_patterns)
        yield Cohort(kind, results, results.read_records(), set(read_excluded_names(output_directory)))


def read_excluded_names(output_directory: Path) -> list[str]:
    """Return the names of the inputs that `--exclude` has left out of a directory's tables."""
    summary_record = OutputDirectory(output_directory, "").read_record(SUMMARY_RECORD_NAME)
    return list(summary_record.details.get("excluded", [])) if summary_record else []


def measure_cohort(kind: CohortKind, output_directory: Path, selection: Selection) -> list[ResultRecord]:
    """Measure the corrections in a results directory, and return the records that its tables list."""
    with _open_existing_cohort(kind, output_directory) as cohort:
        cohort.select_inputs(selection)
        cohort.measure()
        return cohort.included_records


def read_cohort(kind: CohortKind, output_directory: Path) -> list[ResultRecord]:
    """Return the records that the tables of a results directory list. It is changed only if it has new corrections."""
    with _open_existing_cohort(kind, output_directory) as cohort:
        records = cohort.list_included_records(cohort.records)
        if not any(map(cohort.has_unmeasured_correction, records)):
            return records
        cohort.measure()
        return cohort.included_records


@contextmanager
def _open_existing_cohort(kind: CohortKind, output_directory: Path) -> Iterator[Cohort]:
    if any((output_directory / marker).exists() for marker in (RECORDS_DIRECTORY, V1_RECORDS_FILE)):
        with open_cohort(kind, output_directory) as cohort:
            if cohort.records:
                yield cohort
                return
    raise DotsegError(f"{output_directory}: holds no results; give a directory that `dotseg {kind.command}` wrote")


def _predict_or_record_failure(
    results: OutputDirectory, file_patterns: Sequence[str], predict_input: Predictor, request: PredictionRequest
) -> str:
    """Return an error message if the input fails. Its previous result is then set aside, since it is out of date."""
    request = replace(request, record=replace(request.record, version=__version__))
    message = capture_input_error(partial(predict_input, results, request), request.source)
    if message:
        name = request.record.name
        error = remove_directory_names(
            message, request.source, request.record.label, [*request.paths, results.path / name]
        )
        files = [pattern.format(name) for pattern in file_patterns]
        with results.open_transaction(replace(request.record, error=error), files, keep_previous=True):
            pass
    return message


def _has_same_input(record: ResultRecord, requested: ResultRecord) -> bool:
    if record.model_fingerprint:
        return record.input_fingerprint == requested.input_fingerprint
    return record.input_fingerprint == compute_fingerprint(requested.model_fingerprint, requested.input_fingerprint)


def _describe_conflict(record: ResultRecord, requested: ResultRecord) -> str:
    """Return why `record` may not stand beside `requested`, or be replaced by it, or else an empty string.

    An input that was edited in place is no conflict: it is predicted again.
    """
    is_same_name = record.name == requested.name
    if not record.model_fingerprint:  # a migrated record can only be compared with its own input
        return "is not from this model and input" if is_same_name and not _has_same_input(record, requested) else ""
    if record.model_fingerprint != requested.model_fingerprint:
        return f"is not from this model but from {record.model}"
    for option, value in record.options.items():
        if value != requested.options.get(option):
            requested_text = _format_option(option, requested.options.get(option))
            return f"was made {_format_option(option, value)}, not {requested_text}"
    if is_same_name:
        for option, digest in record.input_options.items():
            if digest != requested.input_options.get(option):
                return f"was made with other {option}"
        if not _has_same_input(record, requested) and record.source != requested.source:
            return "is of another input with the same name"
    return ""


def _format_option(option: str, value: object) -> str:
    if value is None:
        return f"without {option}"
    return f"with {option}" if value is True else f"with {option} {value}"


def _update_provenance(record: ResultRecord, requested: ResultRecord) -> ResultRecord:
    """Return `record` with the input's current location, and with the provenance that a migrated record lacks."""
    details = record.details | requested.details
    rows = record.rows | requested.rows
    if not record.model_fingerprint:
        return replace(requested, files=record.files, user_files=record.user_files, rows=rows, details=details)
    return replace(record, source=requested.source, rows=rows, details=details)
