"""The file formats of nuclei results."""
