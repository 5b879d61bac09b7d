"""The modules that a config names in `custom_imports`. A run stores a copy, so that it predicts anywhere."""

import sys
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

_ADAPTER_MODULE = "mmdet_configs.adapter"  # imported already; a stored config names it with or without `dotseg.`


def import_custom_modules(config: dict[str, Any]) -> None:
    """Import them from the installed packages, the config's directory or the working directory."""
    if not (names := _get_custom_module_names(config)):
        return
    sys.path += [directory for directory in config["dotseg"]["code_folders"] if directory not in sys.path]
    invalidate_caches()
    for name in names:
        import_module(name)


def find_custom_module_files(config: dict[str, Any]) -> dict[str, Path]:
    """Return, by relative path, the custom modules' files and those of the sibling modules that they imported."""
    directories = [Path(directory) for directory in config["dotseg"]["code_folders"]]
    used_directories = {
        directory
        for directory in directories
        for name in _get_custom_module_names(config)
        if _find_module_file(directory, name)
    }
    files = {}
    for name in sorted(sys.modules):
        for directory in used_directories if name.partition(".")[0] not in ("__main__", "dotseg") else ():
            if path := _find_module_file(directory, name):
                files[path.relative_to(directory).as_posix()] = path
    return files


def _find_module_file(directory: Path, module_name: str) -> Path | None:
    """Return the module's file, if it was imported from `directory`."""
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    stem = directory.joinpath(*module_name.split("."))
    return next((path for path in (stem.with_suffix(".py"), stem / "__init__.py") if str(path) == file), None)


def _get_custom_module_names(config: dict[str, Any]) -> list[str]:
    imports = (config.get("custom_imports") or {}).get("imports") or []
    names = [imports] if isinstance(imports, str) else imports
    return [name for name in names if name.removeprefix("dotseg.") != _ADAPTER_MODULE]
