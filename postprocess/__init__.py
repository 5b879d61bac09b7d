"""Post-processing: instancing, stitching, calibration, metrics, file formats and figures. It never imports torch."""
