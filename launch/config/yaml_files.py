"""Reading YAML settings, with the dotted keys that docs/settings.md uses."""

import re
from pathlib import Path
from typing import Any, TypeGuard, get_args

import yaml

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.settings import Settings


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject duplicate keys, of which PyYAML would silently keep the last."""
        seen_keys = set()
        for key, _ in node.value:
            if key.value in seen_keys:
                raise ValueError(
                    f"the key '{key.value}' is given twice, the second time on line {key.start_mark.line + 1}"
                )
            seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML parses 1e-4 as a string.
_UniqueKeyLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping. An empty file gives an empty mapping.

    Raises:
        DotsegError: If the file is unreadable, is not a mapping, or has a duplicate key.
    """
    with wrap_read_errors(path, "YAML"):
        values = yaml.load(path.read_bytes(), _UniqueKeyLoader) or {}
    if not isinstance(values, dict):
        raise DotsegError(f"{path}: should hold `key: value` lines")
    return values


def expand_dotted_keys(values: dict[str, Any], schema: type[Settings], source: str) -> dict[str, Any]:
    """Nest dotted keys such as `dense.steps`, and convert the string `none` to None for optional fields.

    Args:
        source: The origin of `values`, for the error message.

    Raises:
        DotsegError: If a key is given in both its dotted and its nested form.
    """
    result: dict[str, Any] = {}
    for key, value in values.items():
        name, separator, inner_key = str(key).partition(".")
        field = schema.model_fields.get(name)
        field_types = (field.annotation, *get_args(field.annotation)) if field else ()
        inner_schema = next(filter(_is_settings_class, field_types), None)
        if separator:
            value = {inner_key: value}
        if inner_schema and isinstance(value, dict):
            value = expand_dotted_keys(value, inner_schema, source)
        elif type(None) in field_types and isinstance(value, str) and value.casefold() == "none":
            value = None
        _insert_unique_key(result, name, value, f"{source}: {key}")
    return result


def _is_settings_class(annotation: object) -> TypeGuard[type[Settings]]:
    return isinstance(annotation, type) and issubclass(annotation, Settings)


def _insert_unique_key(values: dict[str, Any], key: str, value: Any, location: str) -> None:
    if key not in values:
        values[key] = value
    elif isinstance(values[key], dict) and isinstance(value, dict):
        for inner_key, inner_value in value.items():
            _insert_unique_key(values[key], inner_key, inner_value, location)
    else:
        raise DotsegError(f"{location} is given twice")
