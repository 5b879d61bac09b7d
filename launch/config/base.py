"""Settings common to all runs, and loading them from a preset, a YAML file and command-line options."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware
from dotseg.core.plugins import fingerprint_plugins, resolve_import_paths
from dotseg.core.settings import Settings
from dotseg.launch.config.yaml_files import expand_dotted_keys, read_yaml

S = TypeVar("S", bound=Settings)
_SHARING_KEYS = ("share_images", "share_files", "share_names")


class TrackingSettings(Settings):
    """Where Weights & Biases runs go, and what they may contain.

    A `share_*` value of None means false, unless `RunConfig.enable_public_data_sharing` resolves it.
    """

    mode: Literal["auto", "offline", "disabled"] = "auto"  # auto is online if an account is logged in
    entity: str | None = None  # a team; None selects the account's default
    project: str = "dotseg"
    group: str | None = None
    share_images: bool | None = None
    share_files: bool | None = None  # weights, and COCO files with their outlines and file names
    share_names: bool | None = None  # of variants, detector configs and import paths, without directories


class SlurmSettings(Settings):
    """The resources that each SLURM job requests."""

    partition: str | None = None
    account: str | None = None
    gpus: NonNegativeInt = 1
    cpus: PositiveInt = 8
    memory_gb: PositiveInt = 64
    minutes: Annotated[int, Field(ge=4)] = 720  # a job that needs longer is requeued, and resumes
    at_once: PositiveInt = 64  # the maximum number of concurrent jobs
    options: dict[str, str | int | bool] = Field(default_factory=dict)  # further long options of sbatch


class RunConfig(Settings):
    """The settings of any training run."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    minutes: PositiveFloat | None = None  # a wall-clock budget, which replaces the step counts
    hardware: Hardware = Hardware()
    tracking: TrackingSettings = TrackingSettings()

    @property
    def may_load_private_weights(self) -> bool:
        """Whether a model may be initialised from weights that are not public."""
        return False

    def get_fingerprint_settings(self, *excluded_keys: str) -> dict[str, Any]:
        """Return the settings that affect results, without `excluded_keys`. A user's code counts by its content."""
        return fingerprint_plugins(self.model_dump(exclude={"hardware", "tracking", *excluded_keys}))

    def enable_public_data_sharing(self) -> Self:
        """Return a copy that shares images, files and names, except where the user has set `share_*` explicitly.

        Call this only for data whose content has been verified as generated or publicly available.
        """
        defaults = {"share_images": True, "share_files": not self.may_load_private_weights, "share_names": True}
        unset_values = {key: value for key, value in defaults.items() if getattr(self.tracking, key) is None}
        return self.model_copy(update={"tracking": self.tracking.model_copy(update=unset_values)})

    def dump_reusable_settings(self) -> dict[str, Any]:
        """Return JSON-compatible settings for a file that may later configure a run on other data.

        A `share_*` value is kept only if it is false: permission to share applies to one data set.
        """
        omitted_keys = {key for key in _SHARING_KEYS if getattr(self.tracking, key) is not False}
        return self.model_dump(mode="json", exclude={"tracking": omitted_keys})


class ExperimentConfig(RunConfig):
    """The settings of an experiment, which consists of independent runs."""

    seeds: Annotated[int, Field(ge=1, le=100)] = 1  # the number of seeds, counted from `seed`
    slurm: SlurmSettings | None = None

    def get_seed_independent_settings(self) -> dict[str, Any]:
        """Return the settings that must be equal for the results of several seeds to be averaged."""
        return self.get_fingerprint_settings("seed", "seeds", "slurm")


R = TypeVar("R", bound=RunConfig)


def get_preset_path(name: str) -> Path:
    """Return the path of the packaged preset `name`, such as `pannuke-small`."""
    return Path(str(files("dotseg.launch.config") / "presets" / f"{name}.yaml"))


def load_config(schema: type[S], *paths: Path | None, **options: Any) -> S:
    """Load and validate settings.

    Args:
        paths: YAML files, of which later ones override earlier ones. None is skipped.
        options: Values that override all files. None is skipped.

    Raises:
        DotsegError: If a key is unknown or a value is invalid.
    """
    config = schema()
    for path in filter(None, paths):
        config = merge_config(config, read_overrides(path, schema), source=str(path))
    given_options = {key: value for key, value in options.items() if value is not None}
    return merge_config(config, expand_dotted_keys(given_options, schema, "option"), source="option")


def read_overrides(path: Path, schema: type[Settings]) -> dict[str, Any]:
    """Read a YAML file's settings as nested values, without validating them. Its modules may lie beside it."""
    return resolve_import_paths(expand_dotted_keys(read_yaml(path), schema, str(path)), path.parent)


def merge_config(config: S, overrides: dict[str, Any], source: str = "config") -> S:
    """Return a validated copy of `config` with `overrides` merged in recursively.

    Args:
        source: The origin of `overrides`, for the error message.

    Raises:
        DotsegError: If a key is unknown or a value is invalid.
    """
    try:
        return config.model_validate(_merge_recursively(config.model_dump(), overrides))
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        if first_error["type"] == "extra_forbidden":
            raise DotsegError(f"{source}: {key} is not a setting") from None
        raise DotsegError(f"{source}: {key} is {first_error['input']!r}: {first_error['msg']}") from None


def assign_tracking_group(config: R, prefix: str, input_fingerprint: str) -> R:
    """Return `config` with a tracking group derived from `input_fingerprint`, unless the user has named one."""
    group = config.tracking.group or f"{prefix}-{input_fingerprint[:6]}"
    return merge_config(config, {"tracking": {"group": group}})


def extract_run_config(schema: type[S], config: Settings, overrides: dict[str, Any]) -> S:
    """Return the fields of an experiment's `config` that `schema` defines, with `overrides` merged in."""
    run_config = schema(**config.model_dump(include=set(schema.model_fields)))
    return merge_config(run_config, overrides)


def _merge_recursively(base: Any, overrides: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: _merge_recursively(base.get(key), value) for key, value in overrides.items()}
