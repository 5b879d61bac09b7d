"""Nuclei data: images with clicks, label images or COCO instances."""
