"""Settings of the nucleus classifier. This module imports no torch."""

from dotseg.core.settings import Settings


class ClassifierSettings(Settings):
    """The `classifier` group."""

    enabled: bool = True  # false keeps the network's class head
    encoder: str | None = None  # a frozen timm or Hugging Face model, whose features are added to the detector's
