"""Stain vectors, and the threshold between brightfield and fluorescence."""

import numpy as np

# The optical density of each stain in red, green and blue (Ruifrok and Johnston, 2001).
HAEMATOXYLIN, EOSIN, DAB = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
# An 8-bit image has a dark background if the median of its brightest channel is below this.
DARK_BACKGROUND_THRESHOLD = 100
