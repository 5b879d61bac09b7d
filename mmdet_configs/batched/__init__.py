"""Mask R-CNN's loss for a whole batch. MMDetection loops over images and instances, and synchronises at each."""
