"""Post-processing for nuclei: instances from network outputs, and their measurements, metrics and file formats."""
