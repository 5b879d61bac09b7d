"""Output directories: a record per input, and transactions that survive a kill and never destroy a user's file.

A record holds the provenance of one input's files, their SHA-256 digests, and the input's rows of the directory's
tables. A file whose digest is not the recorded one belongs to the user: a transaction sets it aside instead of
deleting it. The summary files (tables and report) are derived from the records. They are removed before any input's
files change, and written again when the command ends, so a stale table never stands beside new files.
"""

import json
import logging
import os
import shutil
import signal
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock

from dotseg.core.errors import DotsegError, format_truncated_list, wrap_read_errors
from dotseg.core.files import remove_temporary_files, set_aside_file, write_csv, write_json
from dotseg.core.fingerprints import compute_file_digest, compute_fingerprint
from dotseg.datamodules.directories import RECORDS_DIRECTORY
from dotseg.launch.runs.locks import lock_directory

log = logging.getLogger("dotseg")
FORMAT_VERSION = 2
SUMMARY_RECORD_NAME = ""  # the name of the record of the summary files
SUMMARY_FILE, RANKING_FILE = "summary.csv", "ranking.csv"  # of nuclei
OVERLAY_PATTERN = "overlays/{}.jpg"
DENSITY_PATTERN = "density/{}.png"
OVERWRITE_HINT = "choose another --out, or pass --overwrite (your own files are then moved to replaced/)"
Row = dict[str, str]

_STAGING_DIRECTORY = f"{RECORDS_DIRECTORY}/drafts"
_STAGED_FILES_DIRECTORY = "files"
_STAGED_RECORD_FILE = "record.json"
_JOURNAL_FILE = "journal.json"


@dataclass
class ResultRecord:
    """The provenance, files and table rows of one input. File paths are relative to the output directory.

    Attributes:
        name: The input's name, from which its file names are derived.
        command: The command that wrote the record, such as `nuclei predict`.
        label: The input's name in tables.
        model: The model's name in tables.
        model_fingerprint: Empty if an older release did not record it.
        input_fingerprint: Of the input's files. In a migrated record, of the model and the input together.
        annotation_fingerprint: Of the grid that a mask was filled from. A change makes the result out of date.
        options: The options that shaped the result and that all inputs of a directory share, by option name.
        input_options: Those whose value is specific to this input, such as the digest of its regions.
        source: A command-specific reference from which the input can be opened again.
        files: The digests of the files that dotseg wrote, by path.
        user_files: The digests of the user's files that `rows` were measured from, by path.
        rows: The input's rows, by table file name.
        details: Command-specific values that measuring and reporting need.
        is_corrected: Whether `rows` describe a correction instead of the model's prediction.
        version: The release of dotseg that predicted it, or empty if that is unknown.
        error: Why the input failed, if it did. Tables then show it in place of `rows`.
    """

    name: str
    command: str
    label: str = ""
    model: str = ""
    model_fingerprint: str = ""
    input_fingerprint: str = ""
    annotation_fingerprint: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    input_options: dict[str, str] = field(default_factory=dict)
    source: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    user_files: dict[str, str] = field(default_factory=dict)
    rows: dict[str, list[Row]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    is_corrected: bool = False
    version: str = ""
    error: str = ""
    format: int = FORMAT_VERSION

    @property
    def digests(self) -> dict[str, str]:
        """The digests of `files` and `user_files`, without the hidden files that only dotseg reads."""
        return {file: digest for file, digest in (self.files | self.user_files).items() if not file.startswith(".")}


@dataclass(frozen=True)
class OutputDirectory:
    """A locked output directory. It can be pickled, and threads and ranks may commit to it concurrently.

    Attributes:
        command: The command that writes to it.
        summary_files: The files that are derived from all records.
    """

    path: Path
    command: str
    summary_files: Sequence[str] = ()

    def read_record(self, name: str) -> ResultRecord | None:
        """Return the record of an input, or None if it has none."""
        path = get_record_path(self.path, name)
        return _read_record_file(path) if path.exists() else None

    def read_records(self) -> dict[str, ResultRecord]:
        """Return the records of all inputs, sorted by name, except those whose files the user has deleted."""
        records = {}
        for record in map(_read_record_file, list_record_paths(self.path)):
            is_deleted = record.digests and not any((self.path / file).exists() for file in record.digests)
            if record.name == SUMMARY_RECORD_NAME or is_deleted:
                continue
            if record.command == self.command:
                records[record.name] = record
            elif record.digests:
                raise DotsegError(
                    f"{self.path}: holds the output of `dotseg {record.command}`, so `dotseg {self.command}` "
                    "cannot use it; choose another directory"
                )
        return dict(sorted(records.items()))

    def find_changed_files(self, record: ResultRecord, other_files: Iterable[str] = ()) -> list[str]:
        """Return the record's files, and those of `other_files`, that exist with content that it does not record."""
        digests = dict.fromkeys(other_files, "") | record.digests
        return [
            file
            for file, digest in digests.items()
            if (self.path / file).is_file() and compute_file_digest(self.path / file) != digest
        ]

    def find_missing_files(self, record: ResultRecord) -> list[str]:
        """Return the record's files that no longer exist."""
        return [file for file in record.files | record.user_files if not (self.path / file).exists()]

    def check_file_names(
        self, names: Iterable[str], file_patterns: Sequence[str], input_paths: Iterable[Path], overwrite: bool
    ) -> None:
        """Check that the files of the inputs `names` can be written.

        Args:
            file_patterns: The files that one input may have, such as `{}.tif`.
            input_paths: The files that the command reads, which are never replaced or moved.
            overwrite: Whether files that dotseg has no record of may be set aside.

        Raises:
            DotsegError: If two files would have one path, or if a path is taken by an input or an unrecorded file.
        """
        owners = dict.fromkeys(self.summary_files, SUMMARY_RECORD_NAME)
        for name in names:
            for file in (pattern.format(name) for pattern in file_patterns):
                if owners.setdefault(file, name) != name:
                    raise DotsegError(f"{name}: its results would take the name of {self.path / file}; rename it")
        existing_files = [file for file in owners if (self.path / file).exists()]
        resolved_inputs = set(map(os.path.realpath, input_paths))
        clashes = [self.path / file for file in existing_files if os.path.realpath(self.path / file) in resolved_inputs]
        if clashes:
            raise DotsegError(
                f"{format_truncated_list(clashes)}: the result would replace its own input; choose another --out"
            )
        unrecorded = [
            self.path / file for file in existing_files if not get_record_path(self.path, owners[file]).exists()
        ]
        if unrecorded and not overwrite:
            raise DotsegError(f"{format_truncated_list(unrecorded)}: not from this model and input; {OVERWRITE_HINT}")

    @contextmanager
    def open_transaction(
        self, record: ResultRecord, obsolete_files: Iterable[str] = (), keep_previous: bool = False
    ) -> Iterator[Path]:
        """Yield a staging directory, whose files replace the input's previous ones when the block succeeds.

        Args:
            record: The input's new record, which the block may modify. The staged files are added to its `files`.
                Files that it lists and that are not staged stay in place.
            obsolete_files: Unrecorded files that belong to the previous result, and are set aside with it.
            keep_previous: Whether to set aside dotseg's own previous files too, instead of deleting them.
        """
        with self._lock_commits():
            staging_directory = self._create_staging_directory(record.name)
        try:
            yield staging_directory / _STAGED_FILES_DIRECTORY
            journal = self._prepare_commit(staging_directory, record, obsolete_files, keep_previous)
        except BaseException:
            shutil.rmtree(staging_directory)
            raise
        with self._lock_commits():
            self._remove_summary_files()
            self._commit(staging_directory, journal)

    def save_record(self, record: ResultRecord) -> None:
        """Replace an input's record in a transaction that stages no file."""
        with self.open_transaction(record):
            pass

    def rename_scan(self, old_name: str, new_name: str, file_patterns: Sequence[str]) -> None:
        """Give a scan's files and record a new name, unless a file exists under both names.

        The old record is deleted last, so repeating the call completes it after a kill.
        """
        new_files = {pattern.format(old_name): pattern.format(new_name) for pattern in file_patterns}
        moves = {self.path / old: self.path / new for old, new in new_files.items() if (self.path / old).exists()}
        record = self.read_record(old_name)
        if not (moves or record) or any(path.exists() for path in moves.values()):
            return
        self._remove_summary_files()
        for old_path, new_path in moves.items():
            new_path.parent.mkdir(parents=True, exist_ok=True)
            old_path.rename(new_path)
            log.info("%s: is the new name of an existing file", new_path)
        if record:
            record.name = record.label = new_name
            record.files = {new_files.get(file, file): digest for file, digest in record.files.items()}
            record.user_files = {new_files.get(file, file): digest for file, digest in record.user_files.items()}
            for row in chain.from_iterable(record.rows.values()):
                row["scan"] = new_name
            write_json(get_record_path(self.path, new_name), asdict(record), indent=None)
            get_record_path(self.path, old_name).unlink()

    @contextmanager
    def open_summary_transaction(self, details: Mapping[str, Any] | None = None) -> Iterator[Path]:
        """Yield a staging directory for the summary files. No record changes while the block runs.

        Args:
            details: Values to store in the summary record.
        """
        record = ResultRecord(SUMMARY_RECORD_NAME, self.command, details=dict(details or {}))
        with self._lock_commits():
            self.recover_transactions()  # a signal may have interrupted one
            staging_directory = self._create_staging_directory(record.name)
            try:
                yield staging_directory / _STAGED_FILES_DIRECTORY
                self._commit(staging_directory, self._prepare_commit(staging_directory, record))
            finally:
                self.recover_transactions()

    def recover_transactions(self) -> None:
        """Complete the interrupted transactions that have a journal, and discard the others."""
        for staging_directory in sorted((self.path / _STAGING_DIRECTORY).glob("*")):
            self._finish_transaction(staging_directory)

    def _lock_commits(self) -> FileLock:
        (self.path / RECORDS_DIRECTORY).mkdir(exist_ok=True)
        return FileLock(self.path / RECORDS_DIRECTORY / ".lock")

    def _create_staging_directory(self, name: str) -> Path:
        staging_directory = self.path / _STAGING_DIRECTORY / compute_fingerprint(name)
        if staging_directory.exists():
            self._finish_transaction(staging_directory)
        (staging_directory / _STAGED_FILES_DIRECTORY).mkdir(parents=True)
        return staging_directory

    def _prepare_commit(
        self,
        staging_directory: Path,
        record: ResultRecord,
        obsolete_files: Iterable[str] = (),
        keep_previous: bool = False,
    ) -> dict[str, Any]:
        """Stage the record, and return the journal: the staged files, and each old file's disposable digests."""
        files_directory = staging_directory / _STAGED_FILES_DIRECTORY
        staged_digests = {
            path.relative_to(files_directory).as_posix(): compute_file_digest(path)
            for path in sorted(files_directory.rglob("*"))
            if path.is_file()
        }
        retained_files = (record.files.keys() | record.user_files.keys()) - staged_digests.keys()
        previous = self.read_record(record.name) or ResultRecord(record.name, self.command)
        disposable_digests = {}
        for file in sorted({*previous.files, *previous.user_files, *obsolete_files, *staged_digests} - retained_files):
            is_kept = keep_previous and file in previous.digests
            disposable_digests[file] = [] if is_kept else [previous.files.get(file), staged_digests.get(file)]
        record.files = record.files | staged_digests
        write_json(staging_directory / _STAGED_RECORD_FILE, asdict(record), indent=None)
        return {"name": record.name, "staged": list(staged_digests), "disposable": disposable_digests}

    def _commit(self, staging_directory: Path, journal: Mapping[str, Any]) -> None:
        write_json(staging_directory / _JOURNAL_FILE, journal, indent=None)
        self._finish_transaction(staging_directory)

    def _finish_transaction(self, staging_directory: Path) -> None:
        """Apply the journal if there is one, and delete the staging directory. Repeating this after a kill is safe."""
        record_path = staging_directory / _STAGED_RECORD_FILE
        if (staging_directory / _JOURNAL_FILE).exists() and record_path.exists():
            journal = json.loads((staging_directory / _JOURNAL_FILE).read_bytes())
            files_directory = staging_directory / _STAGED_FILES_DIRECTORY
            moved_files = {file for file in journal["staged"] if not (files_directory / file).exists()}
            # All old files go before the first new one arrives, so the two versions never stand side by side.
            for file, digests in journal["disposable"].items():
                if file not in moved_files:
                    self._remove_file(file, digests)
            for file in journal["staged"]:
                if file not in moved_files:
                    (self.path / file).parent.mkdir(parents=True, exist_ok=True)
                    (files_directory / file).replace(self.path / file)
            record_path.replace(get_record_path(self.path, journal["name"]))
        shutil.rmtree(staging_directory)

    def _remove_summary_files(self) -> None:
        existing_files = [file for file in self.summary_files if os.path.lexists(self.path / file)]
        if existing_files:
            summary_record = self.read_record(SUMMARY_RECORD_NAME)
            for file in existing_files:
                self._remove_file(file, [summary_record.files.get(file)] if summary_record else [])

    def _remove_file(self, file: str, disposable_digests: Collection[str | None]) -> None:
        """Delete a file if it has one of `disposable_digests`, and set it aside otherwise."""
        path = self.path / file
        if path.is_file() and compute_file_digest(path) in disposable_digests:
            path.unlink()
        elif os.path.lexists(path):
            set_aside_file(self.path, file)


@contextmanager
def open_output_directory(path: Path, command: str, summary_files: Sequence[str] = ()) -> Iterator[OutputDirectory]:
    """Lock an output directory, and complete the transactions of a killed command.

    Inside the block SIGTERM raises `SystemExit`, so that `finally` clauses can write the summary files.
    """
    with lock_directory(path), _exit_on_sigterm():
        results = OutputDirectory(path, command, summary_files)
        remove_temporary_files(path / RECORDS_DIRECTORY, glob_prefix="**/")
        results.recover_transactions()
        yield results


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Install the handler unless the host program has its own, or this is not the main thread."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def raise_system_exit(signal_number: int, _frame: object) -> None:
        raise SystemExit(128 + signal_number)

    signal.signal(signal.SIGTERM, raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def get_record_path(output_directory: Path, name: str) -> Path:
    """Return the path of the record of the input `name`."""
    return output_directory / RECORDS_DIRECTORY / f"{compute_fingerprint(name)}.json"


def get_attachment_file(name: str, suffix: str = ".json") -> str:
    """Return the relative path of a hidden file for an input's data that is too large for its record."""
    return f"{RECORDS_DIRECTORY}/attachments/{compute_fingerprint(name)}{suffix}"


def list_record_paths(output_directory: Path) -> list[Path]:
    """Return the paths of all records, including the summary record."""
    return list((output_directory / RECORDS_DIRECTORY).glob("[!.]*.json"))


def read_record_content(path: Path) -> dict[str, Any]:
    """Return the JSON content of a record of this or an older format."""
    with wrap_read_errors(path, "a result record"):
        content = dict(json.loads(path.read_bytes()))
        if content["format"] > FORMAT_VERSION:
            raise DotsegError(f"{path.parents[1]}: was written by a newer dotseg; upgrade to add to it")
        return content


def _read_record_file(path: Path) -> ResultRecord:
    with wrap_read_errors(path, "a result record"):
        return ResultRecord(**read_record_content(path))


def format_row(values: Mapping[str, object]) -> Row:
    """Convert values to table cells: None to an empty cell, and floats to six significant digits."""
    return {column: _format_cell(value) for column, value in values.items()}


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def write_rows(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write `rows` as a CSV file, with an empty cell for each column that a row lacks."""
    write_csv(path, columns, ([row.get(column, "") for column in columns] for row in rows))
