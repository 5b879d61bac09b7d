"""Inference: from a stored model and an input to a prediction. It imports nothing from `dotseg.launch`."""
