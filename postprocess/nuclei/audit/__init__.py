"""Auditing a model's counts: a random sample of corrected tiles gives unbiased counts with confidence intervals.

design:    counting_area.py (where a nucleus counts), frame.py (tiles, features and sampling weights)
answers:   truth.py (a simulated annotator)
inference: estimator.py (the sample and the totals), intervals.py
"""
