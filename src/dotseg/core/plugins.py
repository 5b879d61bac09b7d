"""A user's labeller, loss or network, which a setting names as `module:name` or `file.py:name`."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from dotseg.core.errors import DotsegError, wrap_library_errors
from dotseg.core.fingerprints import compute_file_digest, compute_fingerprint

_PLUGIN_KEYS = ("labeller", "loss", "encoder", "architecture")
_IMPORT_PATH_PATTERN = re.compile(r"(?!(hf_hub|timm):)([\w.]+|.+\.py):\w+")  # those two prefixes name timm's sources


def is_import_path(value: object) -> bool:
    """Return whether `value` has the form of an import path. Nothing is imported."""
    return isinstance(value, str) and bool(_IMPORT_PATH_PATTERN.fullmatch(value))


def accept_import_path(*builtin_names: str) -> AfterValidator:
    """Return a pydantic validator that accepts one of `builtin_names`, or an import path."""

    def validate_name(name: str) -> str:
        if name not in builtin_names and not is_import_path(name):
            raise ValueError(
                f"expected {' or '.join([*builtin_names, 'an import path such as my_module:my_function'])}"
            )
        return name

    return AfterValidator(validate_name)


# None is not serialised, so that adding such a field changes no stored file or fingerprint.
OptionalImportPath = Annotated[Annotated[str, accept_import_path()] | None, Field(exclude_if=lambda path: path is None)]


def resolve_import_paths(settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return nested `settings` in which each module that is a file in `directory` has its absolute file name."""

    def resolve_import_path(import_path: str) -> str:
        module_name, _, name = import_path.rpartition(":")
        path = directory / f"{module_name.removesuffix('.py')}.py"
        return f"{path.absolute()}:{name}" if path.is_file() else import_path

    return _map_import_paths(resolve_import_path, settings)


def import_plugin(import_path: str) -> Callable[..., Any]:
    """Import the function or class at `import_path`. A module is also searched for in the working directory.

    Raises:
        DotsegError: If the import fails, or the object is not callable.
    """
    module_name, _, name = import_path.rpartition(":")
    with wrap_library_errors(f"the import path {import_path}"):
        plugin: Callable[..., Any] = getattr(_import_module(module_name), name)
    if not callable(plugin):
        raise DotsegError(f"the import path {import_path} names a {type(plugin).__name__}, not a function or a class")
    return plugin


def fingerprint_plugin(import_path: str) -> str:
    """Hash the plugin's name and the content of its source file, so that editing it counts and moving it does not."""
    source_file = getattr(inspect.getmodule(import_plugin(import_path)), "__file__", None)
    return compute_fingerprint(import_path.rpartition(":")[2], source_file and compute_file_digest(Path(source_file)))


def fingerprint_plugins(settings: dict[str, Any]) -> dict[str, Any]:
    """Return nested `settings` with each import path replaced by its `fingerprint_plugin`."""
    return _map_import_paths(fingerprint_plugin, settings)


def _map_import_paths(function: Callable[[str], str], settings: dict[str, Any]) -> dict[str, Any]:
    mapped = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict):
            mapped[key] = _map_import_paths(function, value)
        elif key in _PLUGIN_KEYS and is_import_path(value):
            mapped[key] = function(value)
    return mapped


def _import_module(module_name: str) -> ModuleType:
    path = Path(module_name)
    is_file_name = module_name.endswith(".py")
    directory = str(path.absolute().parent if is_file_name else Path.cwd())
    if directory not in sys.path:
        sys.path.append(directory)
    importlib.invalidate_caches()
    if not (is_file_name and path.exists()):  # the file may have moved since a run stored its path
        return importlib.import_module(path.stem if is_file_name else module_name)
    unique_name = f"{path.stem}_{compute_file_digest(path)[:8]}"  # two directories may each have a file of this name
    if unique_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(unique_name, path)
        assert spec
        assert spec.loader
        module = sys.modules[unique_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[unique_name]
            raise
    return sys.modules[unique_name]
