"""The privacy policy for Weights & Biases: which parts of a payload may leave the machine.

Every rule is an allowlist, so that a new source of user-defined names is withheld by default. Images and files need
`tracking.share_images` and `tracking.share_files`. Metrics need a name of a known structure. Text must consist of
dotseg's own vocabulary, except that `tracking.share_names` allows the names of a user's methods.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from numbers import Real
from pathlib import PureWindowsPath
from typing import Any, Literal, assert_never, get_origin

from dotseg.core.plugins import is_import_path
from dotseg.core.settings import Settings
from dotseg.launch.config.base import TrackingSettings
from dotseg.launch.report.payloads import (
    CurvePayload,
    DashboardPayload,
    FilePayload,
    ImagePayload,
    MetricsPayload,
    Payload,
    RunPayload,
    TablePayload,
)

REDACTED_TEXT = "custom"
VARIANT_SEPARATOR = " + "  # in a table, between a baseline and the name of its variant
_METHOD_NAME_KEYS = ("variant", "labels", "labeller", "detector", "compared_detectors", "loss", "architecture")
_ENCODER_KEYS = ("encoder", "backbone")

# The keys of these groups are defined in code. Other mappings may be keyed by file, class or tissue names.
_METRIC_NAME_PATTERN = re.compile(
    r"((round\d{1,2}|test)/)?((validation|entropy|pseudo_instances)/)?([\w.]+|classes/\d{1,4}(/\w+)?)", re.ASCII
)
_KEY_PATTERN = re.compile(r"[\w.]+", re.ASCII)
_WORD_PATTERN = re.compile(r"[^\W\d_]+")
_IDENTIFIER_PATTERN = re.compile(r"\d{5}|[/\\]")  # a record number, or a path
_VOCABULARY_BY_TOPIC = {
    "stages": "ablations detector instances labeller maps model pipeline starter sweep tables test trial validation",
    "methods": "cross custom default dense entropy fixed fixp fvi light local mask masks padding paper points r random "
    "none outside rcnn rp s swin t tracer",
    "ablations": "clicked error jitter objective plain px radius share",
    "scores": "aji ap auroc box bpq detection dice mpq peak pq rate score surface",
    "tables": "at baseline density differences effort equal fewer fill filled from full gain hits labels more panoptic "
    "per scan scans stages stride supervision table to volume",
    "figures": "against and backbone by clicks curves dataset figure figures of prediction predictions scores "
    "training truth",
}
_VOCABULARY = frozenset(word for words in _VOCABULARY_BY_TOPIC.values() for word in words.split())


def redact_payload(payload: Payload, settings: TrackingSettings) -> Payload | None:
    """Return the part of `payload` that may be sent, or None if all of it must be withheld."""
    match payload:
        case RunPayload():
            tags = {key: _redact_value(key, value, settings) for key, value in payload.tags.items()}
            config = _flatten_settings(payload.config, settings) if isinstance(payload.config, Settings) else {}
            return replace(payload, stage=redact_text(payload.stage), tags=tags, config=config)
        case MetricsPayload():
            values = _select_metrics(payload.values)
            return replace(payload, values=values) if values else None
        case CurvePayload():
            names = [payload.name, *payload.axes]
            return payload if all(map(_METRIC_NAME_PATTERN.fullmatch, names)) else None
        case TablePayload():
            header, *rows = (
                [_redact_cell(cell, payload.method_names, settings) for cell in row]
                for row in (payload.header, *payload.rows)
            )
            return TablePayload(redact_text(payload.name), header, rows)
        case ImagePayload():
            masks = {redact_text(name): mask for name, mask in payload.masks.items()}
            return ImagePayload(redact_text(payload.name), payload.image, masks) if settings.share_images else None
        case FilePayload():
            return payload if settings.share_files else None
        case DashboardPayload():
            sections = {redact_text(title): panels for title, panels in payload.sections.items()}
            return replace(payload, title=redact_text(payload.title), sections=sections)
        case _:
            assert_never(payload)


def redact_text(text: str) -> str:
    """Return `text` if it has only dotseg's own words and short numbers, and otherwise `REDACTED_TEXT`."""
    has_known_words = _VOCABULARY.issuperset(_WORD_PATTERN.findall(text.lower()))
    return text if has_known_words and not _IDENTIFIER_PATTERN.search(text) else REDACTED_TEXT


def _redact_method_name(name: str, settings: TrackingSettings) -> str:
    """Return the name of a variant, a detector config or an import path, or else an alias that tells it apart."""
    name = PureWindowsPath(name).name  # which splits at both kinds of separator
    if settings.share_names or redact_text(name) == name:
        return name
    return f"{REDACTED_TEXT}-{zlib.crc32(name.encode(errors='replace')) % 10_000:04d}"


def _redact_cell(cell: str, method_names: Sequence[str], settings: TrackingSettings) -> str:
    parts = cell.split(VARIANT_SEPARATOR)
    redacted = [_redact_method_name(part, settings) if part in method_names else redact_text(part) for part in parts]
    return VARIANT_SEPARATOR.join(redacted)


def _redact_value(key: str, value: Any, settings: TrackingSettings) -> Any:
    """Return what may be sent of the tag or setting `key`."""
    if value is None or isinstance(value, Real):
        return value
    if isinstance(value, list | tuple):
        return [_redact_value(key, item, settings) for item in value]
    if isinstance(value, dict) and (settings.share_names or not value):
        return {
            name: _redact_value("", item, settings) for name, item in value.items() if _KEY_PATTERN.fullmatch(str(name))
        }
    if not isinstance(value, str):
        return REDACTED_TEXT
    if key in _METHOD_NAME_KEYS or (key in _ENCODER_KEYS and is_import_path(value)):
        return _redact_method_name(value, settings)
    return value if key in _ENCODER_KEYS and _is_timm_model(value) else redact_text(value)


@cache
def _is_timm_model(name: str) -> bool:
    import timm  # slow to import

    return name in timm.list_models() or name in timm.list_pretrained()


def _flatten_settings(config: Settings, settings: TrackingSettings, prefix: str = "") -> dict[str, object]:
    """Return every setting by `/`-separated key. Free text and free-form mappings can hold names and paths."""
    values: dict[str, object] = {}
    for name, field in type(config).model_fields.items():
        value = getattr(config, name)
        if isinstance(value, Settings):
            values |= _flatten_settings(value, settings, f"{prefix}{name}/")
        elif isinstance(value, str) and name not in (*_METHOD_NAME_KEYS, *_ENCODER_KEYS):
            values[prefix + name] = value if get_origin(field.annotation) is Literal else REDACTED_TEXT
        else:
            values[prefix + name] = _redact_value(name, value, settings)
    return values


def _select_metrics(values: Mapping[str, object]) -> dict[str, object]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) and _METRIC_NAME_PATTERN.fullmatch(name)
    }
