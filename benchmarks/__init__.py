"""The benchmarks whose results the manual quotes. Run each with `python -m`."""
