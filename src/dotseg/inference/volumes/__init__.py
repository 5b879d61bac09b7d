"""Inference on CT and MRI scans."""
