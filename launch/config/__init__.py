"""Run configuration: schemas, YAML files and presets."""
