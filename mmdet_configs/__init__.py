"""Complete MMDetection configs, and the adapter that makes MMDetection run from wheels alone."""

import os

# albumentations otherwise asks PyPI for a newer release each time it is imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
