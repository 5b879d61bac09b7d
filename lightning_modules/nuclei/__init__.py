"""The two labellers and the detectors."""
