"""Names of the files and stages in run directories and model files. They are part of the released formats."""

MANIFEST_FILE = "run.json"
CONFIG_FILE = "config.yaml"
REPORT_FILE = "report.html"
COCO_FILE = "coco.json"
WEIGHTS_FILE = "weights.safetensors"
CLASSIFIER_STAGE = "classifier"
VALIDATION_STAGE = "validation"

DENSE_FILE = "model.json"
MMDET_FILE = "mmdet_config.json"
CLASSIFIER_FILE = "classifier.json"
TRACER_FILE = "tracer.safetensors"
HISTORY_FILE = "history.json"
LABELLER_SETTINGS_FILE = "settings.json"

PLAN_FILE = "plan.json"
VOLUME_CALIBRATION_FILE = "experience.json"
