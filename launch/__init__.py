"""The command line, stages, run folders, experiments, ranks, tracking and reports."""
