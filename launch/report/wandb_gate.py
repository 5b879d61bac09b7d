"""The only module that imports wandb. All data reaches Weights & Biases (W&B) through `WandbGate.send`."""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import wandb

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_atomically, write_text
from dotseg.core.fingerprints import compute_file_digest
from dotseg.launch.config.base import TrackingSettings
from dotseg.launch.report.payloads import (
    CurvePayload,
    DashboardPayload,
    FilePayload,
    ImagePayload,
    MetricsPayload,
    Panel,
    Payload,
    RunPayload,
    TablePayload,
)
from dotseg.launch.report.provenance import get_versions, read_commit
from dotseg.launch.report.redaction import redact_payload

log = logging.getLogger("dotseg")
_STEP_METRIC = "trainer/global_step"
_UPLOAD_TIMEOUT_S = 300  # at the end of a run; `wandb sync` sends what an outage has left
_DEFAULT_CONFIG_FILE = Path("config-defaults.yaml")  # W&B adds this file of the working directory to every run

# Variables that select the account, the connection or a local directory. The others can add content to a run.
_ALLOWED_ENVIRONMENT_VARIABLES = frozenset(
    f"WANDB_{name}"
    for names in (
        ("API_KEY", "IDENTITY_TOKEN_FILE", "CREDENTIALS_FILE", "ENTITY", "ORGANIZATION"),
        ("MODE", "BASE_URL", "APP_URL", "HTTP_PROXY", "HTTPS_PROXY", "INSECURE_DISABLE_SSL", "_EXTRA_HTTP_HEADERS"),
        ("INIT_TIMEOUT", "HTTP_TIMEOUT", "FILE_PUSHER_TIMEOUT", "_SERVICE_WAIT", "SERVICE", "SERVICE_TRANSPORT"),
        ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "SILENT", "QUIET", "ERROR_REPORTING"),
    )
    for name in names
)

# By default W&B records the command line, paths, host, user, git state and console output, any of which can hold a
# patient's or a file's name. These values also override W&B's settings files and a caller's own W&B session.
_NO_METADATA_SETTINGS: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "docker": "",
    "git_commit": "",
    "git_remote_url": "",
    "host": "",
    "launch": False,
    "program": "dotseg",
    "run_notes": "",
    "run_tags": (),
    "sagemaker_disable": True,
    "save_code": False,
    "symlink": False,
    "x_disable_meta": True,
    "x_disable_machine_info": False,  # without the metadata, this leaves the numeric system metrics
    "x_save_requirements": False,
}


class WandbGate:
    """A connection to W&B that redacts every payload. It holds at most one run, which a `RunPayload` starts."""

    _run: wandb.Run
    _wandb_directory: Path

    def __init__(self, settings: TrackingSettings) -> None:
        self._settings = settings

    def send(self, payload: Payload) -> str | None:
        """Send the part of `payload` that `redact_payload` allows.

        Returns:
            The URL of a new online run or dashboard, and otherwise None.
        """
        match redact_payload(payload, self._settings):
            case RunPayload() as run:
                return self._start_run(run)
            case DashboardPayload() as dashboard:
                return self._save_dashboard(dashboard)
            case MetricsPayload(values, step):
                self._run.log(dict(values) if step is None else {**values, _STEP_METRIC: step})
            case CurvePayload(name, axes):
                x_name, y_name = axes
                table = wandb.Table(columns=[x_name, y_name], data=list(zip(*axes.values(), strict=True)))
                self._run.log({f"curves/{name}": wandb.plot.line(table, x_name, y_name, title=name)})
            case TablePayload(name, header, rows):
                self._run.log({name: wandb.Table(columns=list(header), data=[list(row) for row in rows])})
            case ImagePayload(name, image, masks):
                layers = {key: {"mask_data": mask.astype(np.uint8)} for key, mask in masks.items()}
                self._run.log({name: wandb.Image(image, masks=layers or None)})
            case FilePayload() as file:
                self._log_artifact(file)
        return None

    def plot_against_training_step(self) -> None:
        """Use the training step as the x axis of the run's charts."""
        self._run.define_metric("*", step_metric=_STEP_METRIC)

    def finish_run(self, exit_code: int) -> None:
        """End the run, and delete its debug logs, which hold local paths."""
        run_id = self._run.id
        self._run.finish(exit_code=exit_code)
        for log_directory in self._wandb_directory.glob(f"*run-*-{run_id}*/logs"):
            shutil.rmtree(log_directory, ignore_errors=True)

    def get_default_entity(self) -> str:
        """Return the entity of the account that is logged in.

        Raises:
            DotsegError: If no account is logged in.
        """
        with _wrap_api_errors():
            if not wandb.login(prompt=False, verify=False):
                raise DotsegError("nobody is logged in to Weights & Biases; run `wandb login` first")
            return wandb.Api().default_entity or ""

    def list_groups(self, entity: str, experiment: str) -> list[str]:
        """Return the project's groups that have a run of `experiment`."""
        filters = {"config.experiment": experiment}
        with _wrap_api_errors():
            runs = wandb.Api().runs(f"{entity}/{self._settings.project}", filters)
            return sorted({run.group for run in runs})

    def _start_run(self, payload: RunPayload) -> str | None:
        directory = payload.directory.absolute()
        self._wandb_directory = directory / "wandb"
        name_parts = [payload.stage, *(str(tag) for key, tag in payload.tags.items() if tag and key != "experiment")]
        name = re.sub(r"[^\w.]+", "-", "-".join(name_parts), flags=re.ASCII).strip("-")  # valid in artifact names
        provenance = {"commit": read_commit(), "versions": get_versions()}
        start_run = partial(
            _initialise_run,
            directory,
            entity=self._settings.entity,
            project=self._settings.project,
            group=self._settings.group,
            job_type=payload.stage,
            name=name,
            id=_get_or_create_run_id(self._wandb_directory / "run.id"),
            config={**dict(payload.config), "stage": payload.stage, **payload.tags, **provenance},
        )
        with _restrict_environment():
            try:
                self._run = start_run(mode=_resolve_mode(self._settings))
            except wandb.errors.CommError:
                log.warning("Weights & Biases cannot be reached, so the logs stay offline")
                wandb.teardown()  # the service process still holds the run's id
                wandb.setup().settings.mode = "offline"  # later stages skip the timeout
                self._run = start_run(mode="offline")
        return None if self._run.offline or self._run.disabled else self._run.url

    def _log_artifact(self, payload: FilePayload) -> None:
        """Log a content-addressed copy: W&B reads the file at upload, when its path may hold another run's data."""
        if self._run.disabled:
            return
        copy_path = self._wandb_directory / "artifacts" / compute_file_digest(payload.path)[:16]
        with write_atomically(copy_path) as temporary_path:
            shutil.copyfile(payload.path, temporary_path)
        artifact = wandb.Artifact(f"{self._run.name}-{payload.path.stem}", payload.artifact_type)
        # These options prevent two more copies in the home directory.
        artifact.add_file(str(copy_path), name=payload.path.name, skip_cache=True, policy="immutable")
        self._run.log_artifact(artifact)

    def _save_dashboard(self, payload: DashboardPayload) -> str:
        from wandb_workspaces import workspaces  # slow to import
        from wandb_workspaces.reports import v2 as reports

        panel_builders: dict[str, Callable[[Panel], Any]] = {
            "bar": lambda panel: reports.BarPlot(title=panel.key, metrics=[panel.key], range_x=(0, 1)),
            "scatter": lambda panel: reports.ScatterPlot(
                title=panel.key, x=reports.Config(panel.x), y=reports.SummaryMetric(panel.key)
            ),
            "line": lambda panel: reports.LinePlot(title=panel.key, x=_STEP_METRIC, y=[panel.key]),
            "table": lambda panel: reports.WeavePanelSummaryTable(table_name=panel.key),
            "image": lambda panel: reports.MediaBrowser(title=panel.key, media_keys=[panel.key]),
        }
        sections = [
            workspaces.Section(name=title, panels=[panel_builders[panel.kind](panel) for panel in panels], is_open=True)
            for title, panels in payload.sections.items()
        ]
        filters = [
            workspaces.Metric("Group") == payload.group,
            workspaces.Config("stage").isin(list(payload.job_types)),
        ]
        group_by: list[Any] = [workspaces.Config(key) for key in payload.group_by]
        name = f"{payload.title}: {payload.group}"
        with _wrap_api_errors():
            workspace = workspaces.Workspace(
                payload.entity,
                self._settings.project,
                name=name,
                sections=sections,
                settings=workspaces.WorkspaceSettings(max_runs=100),
                runset_settings=workspaces.RunsetSettings(filters=filters, groupby=group_by),
            )
            return str(workspace.save().url)


def _initialise_run(directory: Path, **options: Any) -> wandb.Run:
    settings = wandb.Settings(finish_timeout=_UPLOAD_TIMEOUT_S, **_NO_METADATA_SETTINGS)
    wandb.setup()  # reads the working directory's W&B settings before `chdir`
    with chdir(directory / "wandb") if _DEFAULT_CONFIG_FILE.exists() else nullcontext():
        # With `create_new`, a run that the calling program has open is neither reused nor finished.
        return wandb.init(dir=directory, resume="allow", reinit="create_new", settings=settings, **options)


def _resolve_mode(settings: TrackingSettings) -> str:
    if settings.mode != "auto":
        return settings.mode
    configured_mode = wandb.setup().settings.mode  # from WANDB_MODE or `wandb offline`
    if configured_mode != "online":
        return configured_mode
    return "online" if wandb.login(prompt=False, verify=False) else "offline"


def _get_or_create_run_id(path: Path) -> str:
    """Return a random id that is stored at `path`, so that a resumed model continues its own run."""
    if not path.exists():
        write_text(path, secrets.token_hex(6))
    return path.read_text("ascii")


@contextmanager
def _restrict_environment() -> Iterator[None]:
    """Hide the `WANDB_*` variables that are not allowed, and disable crash reports, whose tracebacks hold paths."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_INIT_TIMEOUT", "20")
    names = [name for name in os.environ if name.startswith("WANDB_") and name not in _ALLOWED_ENVIRONMENT_VARIABLES]
    hidden_variables = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden_variables)


@contextmanager
def _wrap_api_errors() -> Iterator[None]:
    try:
        with _restrict_environment():
            yield
    except (wandb.Error, ValueError) as error:  # ValueError: the project does not exist
        raise DotsegError(f"Weights & Biases did not create the dashboards: {error}") from None
