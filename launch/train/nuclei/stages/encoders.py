"""The fingerprint of an encoder's settings."""

from pathlib import Path

from dotseg.core.fingerprints import compute_fingerprint, fingerprint_files
from dotseg.core.plugins import fingerprint_plugins
from dotseg.lightning_modules.nuclei.settings import EncoderSettings


def compute_encoder_fingerprint(settings: EncoderSettings) -> str:
    """Compute a fingerprint of `settings`, which covers a local weights file by name and content, not by path."""
    weight_files = [Path(settings.encoder_weights)] if settings.encoder_weights else []
    values = fingerprint_plugins(settings.model_dump(exclude={"encoder_weights"}))
    return compute_fingerprint(values, fingerprint_files(weight_files))
