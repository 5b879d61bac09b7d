"""The nuclei commands: check, predict and evaluate."""
