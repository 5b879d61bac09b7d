"""Distributing work over processes, devices, nodes and SLURM jobs."""
