"""Building the quality classifier, which finds pen, debris, folds, blood and blur."""
