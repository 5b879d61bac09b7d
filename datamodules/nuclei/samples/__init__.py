"""Random training samples for the nuclei networks."""
