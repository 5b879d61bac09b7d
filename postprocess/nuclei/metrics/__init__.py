"""Evaluation metrics of entropy maps, instance masks and scored detections against ground truth."""
